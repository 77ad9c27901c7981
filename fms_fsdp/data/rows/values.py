"""Checking that a cell holds the kind of value that its column promises."""

import functools
from contextlib import suppress
from typing import Any

import numpy as np

from fms_fsdp.data.read.bad_rows import BadRow
from fms_fsdp.data.read.json import parse_json

_LONGEST_NAME = 1000


def plain_name(name: object) -> str:
    """Names match in any letter case, and with spaces for underscores."""
    return _plain_name(str(name)[:_LONGEST_NAME])


@functools.lru_cache(1024)
def _plain_name(name: str) -> str:
    return "_".join(name.lower().split())


def as_fields(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise BadRow("has a value of the wrong type", f"{type(value).__name__} where an object belongs")
    return {plain_name(name): cell for name, cell in value.items() if cell is not None}


def first(fields: dict[str, Any], *names: str) -> Any:
    for name in names:
        if name in fields:
            return fields[name]
    return None


def is_set(value: Any) -> bool:
    """Logs spell out many fields that nobody set."""
    return not (value is False or (isinstance(value, str | list | dict) and value in ("", "auto", [], {})))


def is_false(value: Any) -> bool:
    """Tables hold booleans as text."""
    return str(value).lower() in ("false", "0", "0.0")


def as_text(value: Any) -> str:
    # Numbers are common answers, and spreadsheets turn digits into them.
    if isinstance(value, bool) or not isinstance(value, str | int | float) or value != value:
        raise BadRow("has a value of the wrong type", f"{type(value).__name__} where text belongs")
    text = str(value)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise BadRow("holds half of a Unicode surrogate pair") from None
    return text


def unquoted(value: Any) -> Any:
    """The object or list that a text holds as JSON, as tables and gateways store them. Any other value as it is."""
    if isinstance(value, str) and value.lstrip()[:1] in ("{", "["):
        with suppress(BadRow):
            return parse_json(value)
    return value


def as_list(value: Any) -> list[Any]:
    """Tables without list cells, such as CSV, hold lists as JSON."""
    value = parse_json(value) if isinstance(value, str) else value
    if not isinstance(value, list):
        raise BadRow("has a value of the wrong type", f"{type(value).__name__} where a list belongs")
    return value


def as_integers(value: Any) -> np.ndarray:
    with suppress(ValueError):
        array = value if isinstance(value, np.ndarray) else np.array(as_list(value))
        if array.ndim == 1 and (array.dtype.kind in "iub" or not len(array)):
            return array.astype(np.int64)
    raise BadRow("has token ids that are not a flat list of integers")
