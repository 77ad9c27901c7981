"""Where the rows lie in a JSON value, in each layout that json, pandas, pyarrow and datasets write."""

import re
from collections.abc import Collection, Iterable
from typing import Any

from fms_fsdp.data.read.bad_rows import BadRow
from fms_fsdp.data.read.json import parse_json
from fms_fsdp.data.rows.columns import CHATS, DATA, IDS, INPUTS, KNOWN, PROMPTS, is_message
from fms_fsdp.data.rows.values import plain_name

_WRAPPERS = ("data", "rows", "examples", "records", "items", "train")
_CHAT_ID = re.compile("conv|chat|dialog|session|thread|tree")


def row_on(line: str) -> Any:
    row = parse_json(line)
    if _are_rows(row, KNOWN) and not any(map(is_message, row)):
        raise BadRow("is an array of rows, or a chat without known roles: write one row on each line")
    return row


def rows_in(value: Any, named: list[str]) -> Iterable[Any]:
    if not isinstance(value, dict):
        return value if isinstance(value, list) and not _is_one_example(value) else [value]
    fields = {plain_name(name): cell for name, cell in value.items()}
    known = fields.keys() & KNOWN.union(named)
    main = [name for name in fields if name in (named[:1] or DATA)]
    if main := main or [name for name in fields if name in INPUTS and not named]:
        # {"questions": [{"question": ...}]}, and not the parts of one message or the messages of one chat.
        wanted = CHATS if main[0] in CHATS else (*PROMPTS, *CHATS, *IDS, *named)
        if len(known) == 1 and _are_rows(fields[main[0]], wanted):
            return fields[main[0]]
        return _transposed(value, known) if any(_is_column(name, fields[name]) for name in main) else [value]
    if isinstance(fields.get("columns"), list) and isinstance(fields.get("data"), list):  # pandas' "split"
        if any(not isinstance(cells, list) or len(cells) != len(fields["columns"]) for cells in fields["data"]):
            raise BadRow("has rows with another number of cells than it has columns")
        return (dict(zip(map(str, fields["columns"]), cells)) for cells in fields["data"])
    wrapped = [cell for name, cell in fields.items() if name in _WRAPPERS and isinstance(cell, list | dict)]
    if len(wrapped) == 1:
        return rows_in(wrapped[0], named)
    if _is_numbered(value) or (not known and _are_rows(list(value.values()), KNOWN.union(named))):  # pandas' "index"
        return value.values()
    if all(_is_column(name, cell) and (isinstance(cell, list) or _is_numbered(cell)) for name, cell in fields.items()):
        return _transposed(value, known)
    return [value]


def _is_numbered(labelled: dict[str, Any]) -> bool:
    return all(label.isdecimal() for label in labelled)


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


def _transposed(table: dict[str, Any], known: Collection[str]) -> Iterable[dict[str, Any]]:
    """Rows from columns. A single value beside them, such as a system message, goes into every row."""
    columns = {
        name: dict(enumerate(cell)) if isinstance(cell, list) else cell
        for name, cell in table.items()
        if isinstance(cell, list | dict)
    }
    data = {name: cells for name, cells in columns.items() if plain_name(name) in known} or columns
    labels = next(iter(data.values())).keys()
    if any(cells.keys() != labels for cells in data.values()):
        sizes = ", ".join(f"{name}: {len(cells)}" for name, cells in data.items())
        raise BadRow("has columns that do not hold the same rows", sizes)
    columns = {name: cells for name, cells in columns.items() if cells.keys() == labels}
    return (table | {name: cells[label] for name, cells in columns.items()} for label in labels)
