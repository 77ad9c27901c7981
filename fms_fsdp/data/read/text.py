"""Reading a text file by lines or in pieces, so that memory is bounded and a fault is named by its line."""

import io
import lzma
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from fms_fsdp.data.read.bad_rows import BadRow
from fms_fsdp.errors import UserError

# A place such as "line 3", and the row there or a BadRow.
Rows = Iterator[tuple[str, Any]]

LONGEST_LINE = 64 << 20
TEXT_PIECE = 1 << 18
NOT_UTF8 = "holds a NUL or bytes that are not UTF-8: save the file as UTF-8"
# Bytes that are not UTF-8 arrive as surrogates, and UTF-16 as NULs, so that they spoil one row and not the file.
_UNDECODED = re.compile("[\0\udc80-\udcff]")
_UNDECODED_LINE = re.compile(f"(^(?=.*{_UNDECODED.pattern}).*\n?)", re.MULTILINE)
# Around what was copied from a chat or a README.
CODE_FENCE = re.compile(r"```\w*\s*")


def open_text(path: Path) -> IO[str]:
    suffix = path.suffix.lower()
    stream: Any = lzma.open(path) if suffix == ".xz" else pa.input_stream(str(path), buffer_size=1 << 16)  # noqa: SIM115
    return io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape")


def undecoded(text: str) -> bool:
    return "\0" in text if text.isascii() else bool(_UNDECODED.search(text))


def check_decoded(path: Path, text: str) -> None:
    """Refuses a file whose start, `text`, is not UTF-8."""
    if found := undecoded(text) and _UNDECODED.search(text):
        line = text.count("\n", 0, found.start()) + 1
        raise UserError(f"{path}, line {line}, {NOT_UTF8}.")


def read_lines(path: Path) -> Iterator[str]:
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE + 1), ""), 1):
            if len(line) > LONGEST_LINE:
                raise UserError(f"{path}, line {number}, has over {LONGEST_LINE:,} characters. Put each row on a line.")
            # Joining files leaves their byte-order marks in the middle.
            yield line.removeprefix("\ufeff")


def each_line(path: Path, parse: Callable[[str], Any]) -> Rows:
    for number, line in enumerate(read_lines(path), 1):
        if line and not (line.isspace() or CODE_FENCE.fullmatch(line)):
            try:
                row = BadRow(NOT_UTF8) if undecoded(line) else parse(line)
            except BadRow as error:
                row = error
            yield f"line {number}", row


def running_text(path: Path, column: str) -> Rows:
    """The file in pieces of text. A line that is not UTF-8 is a bad row between two of them."""
    line = 1
    with open_text(path) as file:
        while piece := file.read(TEXT_PIECE) + file.readline(TEXT_PIECE):
            for text in filter(None, _UNDECODED_LINE.split(piece) if undecoded(piece) else [piece]):
                yield f"line {line}", BadRow(NOT_UTF8) if undecoded(text) else {column: text}
                line += text.count("\n")


def pieces(text: str) -> Iterator[str]:
    """A text cut as a file of it would be. The tokenizer takes 200 bytes for each character that it gets at once."""
    start = 0
    while start < len(text):
        stop = text.find("\n", start + TEXT_PIECE, start + 2 * TEXT_PIECE) + 1 or start + 2 * TEXT_PIECE
        yield text[start:stop]
        start = stop
