"""Reading the rows of a file, whatever holds them, each with its place in the file."""

import functools
import lzma
import re
from collections.abc import Callable
from pathlib import Path

import pyarrow as pa

from fms_fsdp.data.read.arrow import arrow_rows, parquet_rows
from fms_fsdp.data.read.csv import csv_rows
from fms_fsdp.data.read.json import json_file, json_lines
from fms_fsdp.data.read.text import Rows, each_line, running_text
from fms_fsdp.data.rows.columns import PROMPTS, named_columns
from fms_fsdp.data.stream.shards import DamagedFile

COMPRESSIONS = (".gz", ".bz2", ".zst", ".lz4", ".xz")
TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst")
_PROMPT_LIST = re.compile(r"((.*[^a-z])?prompts|questions)\.te?xt(\.\w+)?", re.IGNORECASE)


def container(path: Path) -> str:
    """The suffix that tells a file's format."""
    return (Path(path.stem) if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def read_rows(path: Path, col_name: str | None = None) -> Rows:
    try:
        yield from READERS[container(path)](path, col_name)
    except (OSError, EOFError, ValueError, OverflowError, lzma.LZMAError, pa.ArrowException) as error:
        raise DamagedFile(path, error) from None


def is_running_text(path: Path, col_name: str | None) -> bool:
    """A text file has no columns. Its lines are prompts if --col_name says so, or it is named like prompts.txt."""
    named = named_columns(col_name)
    return container(path) in TEXT_SUFFIXES and not (
        named[0] in PROMPTS if named else _PROMPT_LIST.fullmatch(path.name)
    )


def _text_rows(path: Path, col_name: str | None) -> Rows:
    return running_text(path, col_name or "text") if is_running_text(path, col_name) else each_line(path, str.strip)


READERS: dict[str, Callable[[Path, str | None], Rows]] = {
    ".jsonl": json_lines,
    ".ndjson": json_lines,
    ".json": json_file,
    ".parquet": parquet_rows,
    ".csv": csv_rows,
    ".tsv": functools.partial(csv_rows, tsv=True),
    ".arrow": arrow_rows,
    ".feather": arrow_rows,
    **dict.fromkeys(TEXT_SUFFIXES, _text_rows),
}
