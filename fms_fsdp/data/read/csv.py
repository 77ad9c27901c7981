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
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from fms_fsdp.data.read.bad_rows import BadRow
from fms_fsdp.data.read.files import format_of
from fms_fsdp.data.read.text import CODE_FENCE, LONGEST_LINE, NOT_UTF8, Rows, check_decoded, read_lines, undecoded
from fms_fsdp.errors import UserError

log = logging.getLogger(__name__)
HEADER_SEARCH = 20
# A line is searched this far for names. Splitting a huge one at every separator would take many times its size.
LONGEST_HEADER = 1 << 15
# Python's parser takes some hundred bytes for each character.
LONGEST_PRINTED_LIST = 1 << 21
# A string, or the space that NumPy prints in place of a comma.
_STRING_OR_GAP = re.compile(r"""('(?:[^'\\]++|\\.)*+'?|"(?:[^"\\]++|\\.)*+"?)|(?<=[\w'"}\]])\s++(?![\]}:,])""")
# Above a header: a comment, a code fence, or the line that tells Excel the separator.
_REMARK = re.compile(r"# |```|sep=([,;|\t])")
_FEWER_CELLS = "has fewer cells than the header, so the rest count as empty. If a text goes on below, quote it."
_JOINED_LINES = "opens a quote that a later line closes, so they are one cell. If each is a row, save it as JSON Lines."


def csv_rows(path: Path, is_column: Callable[[str], bool], value: Callable[[str, str], Any]) -> Rows:
    """`is_column` knows the names that a header may have. `value` reads a cell, given its column."""
    csv.field_size_limit(LONGEST_LINE)
    tsv, lines = format_of(path) == ".tsv", read_lines(path)
    top = list(itertools.islice(lines, HEADER_SEARCH))
    if not "".join(top).strip():
        return
    titles, delimiter = _find_header(path, top, is_column, "\t,;|" if tsv else ",;\t|")
    # Spaces around a cell are part of it, unless the header shows that this file pads its cells.
    padded = any(name != name.strip() for name in _cells(top[titles], delimiter, padded=False))
    lines = itertools.chain(top[titles:], lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=padded, strict=True)
    header: list[str] = []
    warn_once = functools.cache(lambda doubt: log.warning("%s, line %d, %s", path, line, doubt))
    while True:
        line = titles + reader.line_num + 1
        try:
            written = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            # An open quote swallows the rows after it, so their number cannot be told.
            if not header or titles + reader.line_num > line:
                raise UserError(f"{path}, line {line}, has a quote that is not closed ({error}). Close it.") from None
            yield f"line {line}", BadRow("has a misplaced quote", error)
            continue
        cells = [cell.strip() if padded else cell for cell in written]
        while cells and not cells[-1].strip():  # spreadsheets fill every row to the width of the widest
            cells.pop()
        is_fence = len(written) == 1 and CODE_FENCE.fullmatch(written[0])
        if not header:
            header = cells
            if twice := {name for name, count in Counter(header).items() if name and count > 1}:
                raise UserError(f"{path}, line {line}, has more than one column named {min(twice)}. Rename one.")
        elif tsv and delimiter == "\t" and _may_be_several_rows(written, len(header)):
            raise UserError(
                f"{path}, lines {line} to {titles + reader.line_num}, may be one row with a quoted cell, or rows "
                "whose text has quotes. If one row, name the file .csv; if several, quote those cells as in CSV."
            )
        elif cells and [cell.strip() for cell in cells] != header and not is_fence:
            if len(written) < len(header):
                warn_once(_FEWER_CELLS)
            elif tsv and len(header) == 1 and "\n" in cells[0]:
                warn_once(_JOINED_LINES)
            yield f"line {line}", _row(header, cells, value)


def _row(header: list[str], cells: list[str], value: Callable[[str, str], Any]) -> dict[str, Any] | BadRow:
    if undecoded("".join(cells)):
        return BadRow(NOT_UTF8)
    if len(cells) > len(header):
        return BadRow("has more cells than the header: put quotes around text that holds the separator")
    return {name: value(name, cell) for name, cell in itertools.zip_longest(header, cells, fillvalue="") if name}


def _may_be_several_rows(cells: list[str], width: int) -> bool:
    """Some writers of TSV quote cells and some never do, so a quote may be text, and the lines it joins rows."""
    if not any("\t" in cell and "\n" in cell for cell in cells):
        return False
    first, *_, last = "\t".join(cells).split("\n")
    # A line that starts with a tab is indented text.
    return all(line.count("\t") == width - 1 for line in (first, last)) and not last.startswith("\t")


def _find_header(path: Path, top: list[str], is_column: Callable[[str], bool], delimiters: str) -> tuple[int, str]:
    """The first line that names known columns and has only titles above it, and its separator."""
    remarks = list(itertools.takewhile(bool, map(_REMARK.match, top)))
    delimiters = next((remark[1] for remark in remarks if remark and remark[1]), delimiters)
    filled = [{d: [cell for cell in _cells(line, d) if cell.strip()] for d in delimiters} for line in top]
    for number, splits in enumerate(filled):
        known = {d: len(set(filter(is_column, names))) for d, names in splits.items()}
        delimiter = max(delimiters, key=known.__getitem__)
        width, above = len(splits[delimiter]), filled[len(remarks) : number]
        # A row of data can have one of these signs by chance, so it takes two.
        signs = (
            all(len(line[delimiter]) < width for line in above),
            width > 1 and all(len(cells) <= 1 for line in above for cells in line.values()),
            not above or not above[-1][delimiter],
            known[delimiter] > 1 or known[delimiter] == width,
        )
        if known[delimiter] and sum(signs) >= 2:
            return number, delimiter
    check_decoded(path, "".join(top))
    first = next(line.strip() for line in top if line.strip())
    raise UserError(
        f"{path} has no header with a column such as prompt, question, messages or text; it starts with "
        f"{first[:200]!r}. Add one, or name its columns with --col_name=COLUMN or --col_name=PROMPT,ANSWER."
    )


def _cells(line: str, delimiter: str, padded: bool = True) -> list[str]:
    return next(csv.reader([line[:LONGEST_HEADER]], delimiter=delimiter, skipinitialspace=padded), [])


def spelled_list(cell: str) -> Any:
    """A list in JSON, or as Python or NumPy prints it, which is how pandas and datasets write it. Else the text."""
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        if len(cell) <= LONGEST_PRINTED_LIST:
            with warnings.catch_warnings(action="ignore"):
                value = ast.literal_eval(_STRING_OR_GAP.sub(lambda match: match[1] or ", ", cell))
            # Python's literals include values that JSON has not, such as the ... where NumPy shortens a list.
            return json.loads(json.dumps(value))
    return cell
