"""From files to examples, each with its place in its file."""

import lzma
import re
import unicodedata
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa

from fms_fsdp.data.read.arrow import arrow_rows
from fms_fsdp.data.read.bad_rows import BadRow
from fms_fsdp.data.read.csv import csv_rows, spelled_list
from fms_fsdp.data.read.files import ARROW, JSON_LINES, TABLES, TEXT, format_of
from fms_fsdp.data.read.json import is_json_lines, json_value
from fms_fsdp.data.read.text import Rows, each_line, running_text
from fms_fsdp.data.rows.columns import KNOWN, LISTS, PROMPTS, filled, is_message, named_columns, read_examples
from fms_fsdp.data.rows.examples import Chat, Example
from fms_fsdp.data.rows.layouts import row_on, rows_in
from fms_fsdp.data.rows.logs import is_batch_result
from fms_fsdp.data.rows.values import plain_name
from fms_fsdp.data.stream.shards import DamagedFile, Document, Origin
from fms_fsdp.errors import UserError

_PROMPT_LIST = re.compile(r"((.*[^a-z])?prompts|questions)\.te?xt(\.\w+)?", re.IGNORECASE)


@dataclass(slots=True)
class Record:
    """An example, or the fault that its row is skipped for. An empty row has neither."""

    path: Path
    place: str
    example: Example | None = None
    fault: BadRow | None = None
    category: str | None = None
    # What `prepare` has made of it so far:
    origin: Origin | None = None
    left_out: str | None = None  # why it has lost its example, by the name of that count in the summary
    repeated: int = 0  # answers in its history that another row trains
    documents: list[Document] = field(default_factory=list)

    @property
    def where(self) -> str:
        return f"{self.path}, {self.place}"


def read_records(
    *files: Path, col_name: str | None = None, text_is_prompt: bool = False, fetch_images: bool = False
) -> Iterator[Record]:
    for path, place, row in _with_batch_results(files, col_name):
        try:
            examples = read_examples(row, col_name, text_is_prompt)
            for image in (image for chat in examples if isinstance(chat, Chat) for image in chat.images):
                image.folder, image.may_fetch = path.parent, fetch_images
            # macOS stores an accent apart from its letter, which would split a category in two.
            category = unicodedata.normalize("NFC", str(filled(row).get("category", ""))).strip() or None
            yield from [Record(path, place, one, category=category) for one in examples] or [Record(path, place)]
        except BadRow as fault:
            yield Record(path, place, fault=fault.with_traceback(None))
        except RecursionError:
            yield Record(path, place, fault=BadRow("is nested too deeply"))


def is_running_text(path: Path, col_name: str | None) -> bool:
    """A text file has no columns. Its lines are prompts if --col_name says so, or it is named like prompts.txt."""
    named = named_columns(col_name)
    return format_of(path) in TEXT and not (named[0] in PROMPTS if named else _PROMPT_LIST.fullmatch(path.name))


def _rows(path: Path, col_name: str | None = None) -> Rows:
    named = named_columns(col_name)
    try:
        if format_of(path) in ARROW:
            yield from arrow_rows(path, col_name)
        elif format_of(path) in TABLES:
            yield from csv_rows(path, lambda name: plain_name(name) in KNOWN.union(named), _table_cell)
        elif is_running_text(path, col_name):
            yield from running_text(path, col_name or "text")
        elif format_of(path) in TEXT:
            yield from each_line(path, str.strip)
        elif is_json_lines(path):
            yield from each_line(path, row_on)
        else:
            yield from ((f"item {number}", row) for number, row in enumerate(rows_in(json_value(path), named), 1))
    except (BadRow, RecursionError) as fault:
        cause = fault if isinstance(fault, BadRow) else "is nested too deeply"
        raise UserError(f"{path} {cause}. Correct it, or save it as JSON Lines, with a row on each line.") from None
    except (OSError, EOFError, ValueError, OverflowError, lzma.LZMAError, pa.ArrowException) as error:
        raise DamagedFile(path, error) from None


def _table_cell(column: str, cell: str) -> Any:
    """A cell's text, or the list that it spells if its column holds lists or its items are messages."""
    if (cell.startswith("[") or cell.isdecimal()) and plain_name(column) in LISTS:  # or a count, as `tokens` may be
        return spelled_list(cell)
    messages = spelled_list(cell) if cell.startswith("[{") else None
    return messages if isinstance(messages, list) and all(map(is_message, messages)) else cell


def _with_batch_results(files: Sequence[Path], col_name: str | None) -> Iterator[tuple[Path, str, Any]]:
    """A batch job has its results in files of their own. They join their requests, and those with none come last."""
    candidates = [path for path in files if len(files) > 1 and format_of(path) in JSON_LINES]
    result_files = [path for path in candidates if is_batch_result(next(_rows(path), ("", None))[1])]
    result_rows = [(path, place, row) for path in result_files for place, row in _rows(path)]
    results, matched = dict[str, Any](), set[str]()
    for path, place, row in result_rows:
        if is_batch_result(row):
            response = row if row.get("error") else row.get("response") or row.get("result")
            results[_new_id(row, results, f"{path}, {place}")] = response
    for path in files:
        for place, row in () if path in result_files else _rows(path, col_name):
            if results and isinstance(row, dict) and str(row.get("custom_id")) in results:
                matched.add(key := _new_id(row, matched, f"{path}, {place}"))
                row["response"] = results[key]
            yield path, place, row
    for path, place, row in result_rows:
        if not (is_batch_result(row) and str(row["custom_id"]) in matched):
            yield path, place, row


def _new_id(row: dict[str, Any], seen: Container[str], where: str) -> str:
    if (key := str(row.get("custom_id"))) in seen:
        raise UserError(
            f"{where}, repeats the custom_id {key[:100]!r}, so results cannot be matched with their requests. Put each "
            "batch in a folder of its own, and prepare them one by one or name them with --datasets."
        )
    return key
