"""The rows of a CSV or TSV file, as libraries, spreadsheets and people write them."""

import ast
import csv
import functools
import itertools
import json
import logging
import re
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

from fms_fsdp.data.read.bad_rows import BadRow
from fms_fsdp.data.read.json import is_message
from fms_fsdp.data.read.text import CODE_FENCE, LONGEST_LINE, NOT_UTF8, Rows, check_decoded, read_lines, undecoded
from fms_fsdp.data.rows.columns import CHATS, IDS, KNOWN, MASKS, named_columns
from fms_fsdp.data.rows.values import parse_json, plain_name
from fms_fsdp.errors import UserError

log = logging.getLogger(__name__)
HEADER_SEARCH = 20
# A line is searched this far for names. Splitting a huge one at every separator would take many times its size.
LONGEST_HEADER = 1 << 15
# Python's parser takes some hundred bytes for each character.
LONGEST_PRINTED_LIST = 1 << 21
_LIST_COLUMNS = frozenset(CHATS + IDS + MASKS + ("attention_mask", "labels", "tools", "instances"))
# A string, or the space that NumPy prints in place of a comma.
_STRING_OR_GAP = re.compile(r"""('(?:[^'\\]++|\\.)*+'?|"(?:[^"\\]++|\\.)*+"?)|(?<=[\w'"}\]])\s++(?![\]}:,])""")
# Above a header: a comment, a code fence, or the line that tells Excel the separator.
_REMARK = re.compile(r"# |```|sep=([,;|\t])")


def csv_rows(path: Path, col_name: str | None, tsv: bool = False) -> Rows:
    csv.field_size_limit(LONGEST_LINE)
    lines = read_lines(path)
    top = list(itertools.islice(lines, HEADER_SEARCH))
    if not "".join(top).strip():
        return
    title_lines, delimiter = _find_header(path, top, col_name, "\t,;|" if tsv else ",;\t|")
    # Spaces around a cell are part of it, unless the header shows that this file pads its cells.
    padded = any(name != name.strip() for name in _cells(top[title_lines], delimiter, padded=False))
    reader = csv.reader(
        itertools.chain(top[title_lines:], lines), delimiter=delimiter, skipinitialspace=padded, strict=True
    )
    header: list[str] = []

    @functools.cache  # once for each file
    def warn(doubt: str) -> None:
        log.warning("%s, line %d, %s", path, line, doubt)

    while True:
        line = title_lines + reader.line_num + 1
        try:
            written = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            # An open quote swallows the rows after it, so their number cannot be told.
            if not header or title_lines + reader.line_num > line:
                raise UserError(f"{path}, line {line}, has a quote that is not closed ({error}). Close it.") from None
            yield f"line {line}", BadRow("has a misplaced quote", error)
            continue
        cells = _trimmed([cell.strip() for cell in written] if padded else written)
        if not header:
            header = cells
            if twice := {name for name, count in Counter(header).items() if name and count > 1}:
                raise UserError(f"{path}, line {line}, has more than one column named {min(twice)}. Rename one.")
        elif tsv and delimiter == "\t" and _may_be_several_rows(written, len(header)):
            raise UserError(
                f"{path}, lines {line} to {title_lines + reader.line_num}, may be one row with a quoted cell, or rows "
                "whose text has quotes. If one row, name the file .csv; if several, quote those cells as in CSV."
            )
        elif cells and [cell.strip() for cell in cells] != header and not _is_fence(written):
            if len(written) < len(header):
                warn(
                    "has fewer cells than the header. In such rows the rest count as empty. If a text goes on in the "
                    "next line, put quotes around it."
                )
            elif tsv and len(header) == 1 and "\n" in cells[0]:
                warn(
                    "opens a quote that a later line closes. Such lines are read as one cell. If each is a row, save "
                    "the file as JSON Lines."
                )
            yield f"line {line}", _row(header, cells)


def _cells(line: str, delimiter: str, padded: bool = True) -> list[str]:
    return next(csv.reader([line[:LONGEST_HEADER]], delimiter=delimiter, skipinitialspace=padded), [])


def _is_fence(cells: list[str]) -> bool:
    return len(cells) == 1 and bool(CODE_FENCE.fullmatch(cells[0]))


def _trimmed(cells: list[str]) -> list[str]:
    """Spreadsheets pad every row to the width of the widest."""
    return cells[: max((count for count, cell in enumerate(cells, 1) if cell.strip()), default=0)]


def _may_be_several_rows(cells: list[str], width: int) -> bool:
    """Some writers of TSV quote cells and some never do, so a quote may be text, and the lines it joins rows."""
    if not any("\t" in cell and "\n" in cell for cell in cells):
        return False
    first, *_, last = "\t".join(cells).split("\n")
    # A line that starts with a tab is indented text.
    return all(line.count("\t") == width - 1 for line in (first, last)) and not last.startswith("\t")


def _row(header: list[str], cells: list[str]) -> dict[str, Any] | BadRow:
    if undecoded("".join(cells)):
        return BadRow(NOT_UTF8)
    if len(cells) > len(header):
        return BadRow("has more cells than the header: put quotes around text that holds the separator")
    return {name: _value(name, cell) for name, cell in itertools.zip_longest(header, cells, fillvalue="") if name}


def _value(column: str, cell: str) -> Any:
    """A cell's text, or the list that it spells if its column holds lists or its items are messages."""
    # Under such a name there may also be a count.
    if (cell.startswith("[") or cell.isdecimal()) and plain_name(column) in _LIST_COLUMNS:
        return _spelled_list(cell)
    messages = _spelled_list(cell) if cell.startswith("[{") else None
    return messages if isinstance(messages, list) and all(map(is_message, messages)) else cell


def _spelled_list(cell: str) -> Any:
    """A list in JSON, or as Python or NumPy prints it, which is how pandas and datasets write it. Else the text."""
    try:
        return parse_json(cell)
    except BadRow:
        if len(cell) > LONGEST_PRINTED_LIST:
            return cell
    try:
        with warnings.catch_warnings(action="ignore"):
            value = ast.literal_eval(_STRING_OR_GAP.sub(lambda match: match[1] or ", ", cell))
        # Python's literals include values that JSON has not, such as the ... where NumPy shortens a list.
        return json.loads(json.dumps(value))
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return cell


def _find_header(path: Path, top: list[str], col_name: str | None, delimiters: str) -> tuple[int, str]:
    """The first line that names columns we know and has only titles above it, and its separator."""
    known = KNOWN.union(named_columns(col_name))
    remarks = list(itertools.takewhile(bool, map(_REMARK.match, top)))
    delimiters = next((remark[1] for remark in remarks if remark and remark[1]), delimiters)
    filled = [{d: [plain_name(c) for c in _cells(line, d) if c.strip()] for d in delimiters} for line in top]
    for number, splits in enumerate(filled):
        delimiter = max(delimiters, key=lambda d: len(known.intersection(splits[d])))
        names, above = splits[delimiter], filled[len(remarks) : number]
        recognised = len(known.intersection(names))
        # A row of data can have one of these signs by chance, so it takes two.
        signs = (
            all(len(line[delimiter]) < len(names) for line in above),
            len(names) > 1 and all(len(cells) <= 1 for line in above for cells in line.values()),
            not above or not above[-1][delimiter],
            recognised > 1 or recognised == len(names),
        )
        if recognised and sum(signs) >= 2:
            return number, delimiter
    check_decoded(path, "".join(top))
    first = next(line.strip() for line in top if line.strip())
    raise UserError(
        f"{path} has no header with a column such as prompt, question, messages or text; it starts with "
        f"{first[:200]!r}. Put a header on the first line, or choose its columns with --col_name=COLUMN or "
        "--col_name=PROMPT,ANSWER."
    )
