"""The rows of a JSON file, in each layout that json, pandas, pyarrow and datasets write."""

import functools
import itertools
import json
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from fms_fsdp.data.read.bad_rows import BadRow
from fms_fsdp.data.read.text import LONGEST_LINE, Rows, check_decoded, each_line, open_text
from fms_fsdp.data.rows.columns import CHATS, IDS, INPUTS, KNOWN, PROMPTS, TEXTS, named_columns
from fms_fsdp.data.rows.messages import has_speaker
from fms_fsdp.data.rows.values import parse_json, plain_name
from fms_fsdp.errors import UserError

LARGEST_JSON = 1 << 30
_WRAPPERS = ("data", "rows", "examples", "records", "items", "train")
_CHAT_ID = re.compile("conv|chat|dialog|session|thread|tree")


def json_lines(path: Path, col_name: str | None) -> Rows:
    """Each of JSON and JSON Lines often goes by the other's name."""
    top = [line.strip() for line in _top(path)]
    is_array = top and top[0].startswith("[") and (len(top) == 1 or top[0][-1] in "[{," or top[1][0] in ",]")
    return _whole(path, col_name) if is_array or top[:1] == ["{"] else each_line(path, _line)


def json_file(path: Path, col_name: str | None) -> Rows:
    return each_line(path, _line) if _is_json_lines(path) else _whole(path, col_name)


def _line(line: str) -> Any:
    row = parse_json(line)
    if _are_rows(row, KNOWN) and not any(map(is_message, row)):
        raise BadRow("is an array of rows, or a chat without known roles: write one row on each line")
    return row


def _whole(path: Path, col_name: str | None) -> Rows:
    if _is_longer(path, LARGEST_JSON):
        raise UserError(f"{path} has over {LARGEST_JSON:,} characters. Save it as JSON Lines, with a row on each line.")
    with open_text(path) as file:
        text = file.read()
    check_decoded(path, text)
    try:
        rows = _rows(json.loads(text), named_columns(col_name))
    except BadRow as fault:
        raise UserError(f"{path} {fault}. Correct it, or save it as JSON Lines, with a row on each line.") from None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply. Save it as JSON Lines, with a row on each line.") from None
    except ValueError as error:
        at = getattr(error, "pos", None)
        near = "" if at is None else f", near {text[max(at - 20, 0) : at + 20]!r}"
        raise UserError(f"{path} is not valid JSON ({error}{near}). Correct it, or export it again.") from None
    return ((f"item {number}", row) for number, row in enumerate(rows, 1))


def _is_longer(path: Path, characters: int) -> bool:
    """Counts without keeping the text, since a small compressed file can hold any amount."""
    with open_text(path) as file:
        sizes = map(len, iter(functools.partial(file.read, 1 << 20), ""))
        return any(total > characters for total in itertools.accumulate(sizes))


def _top(path: Path) -> list[str]:
    with open_text(path) as file:
        return list(itertools.islice(filter(str.strip, iter(lambda: file.readline(LONGEST_LINE), "")), 2))


def _is_json_lines(path: Path) -> bool:
    """Whether the first line is a whole value, and another follows."""
    top = _top(path)
    if len(top) < 2 or not top[0].endswith("\n"):
        return False
    try:
        parse_json(top[0])
    except BadRow:
        return False
    return True


def _rows(value: Any, named: list[str]) -> Iterable[Any]:
    if isinstance(value, list):
        return [value] if _is_one_example(value) else value
    if not isinstance(value, dict):
        return [value]
    fields = {plain_name(name): cell for name, cell in value.items()}
    known = fields.keys() & KNOWN.union(named)
    if main := _main_columns(fields, named):
        # {"questions": [{"question": ...}]}, and not the parts of one message or the messages of one chat.
        wanted = CHATS if main[0] in CHATS else (*PROMPTS, *CHATS, *IDS, *named)
        if len(known) == 1 and _are_rows(fields[main[0]], wanted):
            return fields[main[0]]
        return _transposed(value, named) if any(_is_column(name, fields[name]) for name in main) else [value]
    if isinstance(fields.get("columns"), list) and isinstance(fields.get("data"), list):  # pandas' "split"
        names = list(map(str, fields["columns"]))
        if any(not isinstance(cells, list) or len(cells) != len(names) for cells in fields["data"]):
            raise BadRow("has rows with another number of cells than it has columns")
        return (dict(zip(names, cells)) for cells in fields["data"])
    wrapped = [cell for name, cell in fields.items() if name in _WRAPPERS and isinstance(cell, list | dict)]
    if len(wrapped) == 1:
        return _rows(wrapped[0], named)
    if _is_numbered(value) or (not known and _are_rows(list(value.values()), KNOWN.union(named))):  # pandas' "index"
        return value.values()
    if all(_is_column(name, cell) and (isinstance(cell, list) or _is_numbered(cell)) for name, cell in fields.items()):
        return _transposed(value, named)
    return [value]


def _is_numbered(labelled: dict[str, Any]) -> bool:
    return all(label.isdecimal() for label in labelled)


def _main_columns(names: Collection[str], named: list[str]) -> list[str]:
    known = [name for name in names if name in (named[:1] or IDS + CHATS + PROMPTS + TEXTS)]
    return known if known or named else [name for name in names if name in INPUTS]


def is_message(value: Any) -> bool:
    """Whether a value is one message of a chat, and not a row that happens to have a role."""
    return has_speaker(value) and not _are_rows([value], PROMPTS + CHATS)


def _is_one_example(items: list[Any]) -> bool:
    """Whether a list is the token ids of one document, or the messages of one chat."""
    if items and all(isinstance(item, int) for item in items):
        return True
    messages = [item for item in items if is_message(item)]
    chats = {str([cell for name, cell in message.items() if _CHAT_ID.search(name.lower())]) for message in messages}
    return len(chats - {"[]"}) <= 1 and bool(messages)


def _are_rows(items: Any, columns: Collection[str]) -> bool:
    """Whether a value is a list of objects that have some of these columns."""
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        return False
    return any(plain_name(name) in columns for item in items for name in item)


def _is_column(name: str, value: Any) -> bool:
    """Whether a value holds a cell for each row, in a list or by the rows' labels, and is not itself one cell."""
    if not isinstance(value, list):
        return isinstance(value, dict) and not is_message(value)
    if name in CHATS:
        return any(isinstance(item, list) or (isinstance(item, str) and item.startswith("[{")) for item in value)
    return not _is_one_example(value)


def _transposed(table: dict[str, Any], named: list[str]) -> Iterable[dict[str, Any]]:
    """Rows from columns. A single value beside them, such as a system message, goes into every row."""
    columns = {
        name: dict(enumerate(cell)) if isinstance(cell, list) else cell
        for name, cell in table.items()
        if isinstance(cell, list | dict)
    }
    data = {name: cells for name, cells in columns.items() if plain_name(name) in KNOWN.union(named)} or columns
    labels = next(iter(data.values())).keys()
    if any(cells.keys() != labels for cells in data.values()):
        sizes = ", ".join(f"{name}: {len(cells)}" for name, cells in data.items())
        raise BadRow("has columns that do not hold the same rows", sizes)
    columns = {name: cells for name, cells in columns.items() if cells.keys() == labels}
    return (table | {name: cells[label] for name, cells in columns.items()} for label in labels)
