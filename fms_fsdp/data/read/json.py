"""JSON and JSON Lines, each of which often goes by the other's name."""

import itertools
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from fms_fsdp.data.read.bad_rows import BadRow
from fms_fsdp.data.read.files import JSON_LINES, format_of
from fms_fsdp.data.read.text import LONGEST_LINE, check_decoded, open_text
from fms_fsdp.errors import UserError

LARGEST_JSON = 1 << 30


def parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise BadRow("is not valid JSON", error) from None
    except RecursionError:
        raise BadRow("is nested too deeply") from None


def is_json_lines(path: Path) -> bool:
    """As the file's name says, unless its first two lines show otherwise."""
    with open_text(path) as file:
        lines = filter(str.strip, iter(lambda: file.readline(LONGEST_LINE), ""))
        line, following = next(lines, ""), next(lines, "").strip()
    if format_of(path) in JSON_LINES:
        opens_array = line.lstrip().startswith("[") and (line.rstrip()[-1] in "[{," or following[:1] in ("", ",", "]"))
        return not opens_array and line.strip() != "{"
    if following and line.endswith("\n"):
        with suppress(BadRow):
            parse_json(line)
            return True
    return False


def json_value(path: Path) -> Any:
    # Counted before it is kept, since a small compressed file can hold any amount.
    with open_text(path) as file:
        sizes = itertools.accumulate(map(len, iter(lambda: file.read(1 << 20), "")))
        if any(size > LARGEST_JSON for size in sizes):
            raise BadRow(f"has over {LARGEST_JSON:,} characters")
    with open_text(path) as file:
        text = file.read()
    check_decoded(path, text)
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        near = text[max(error.pos - 20, 0) : error.pos + 20]
        raise UserError(f"{path} is not valid JSON ({error}, near {near!r}). Correct it, or export it again.") from None
