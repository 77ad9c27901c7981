"""From what the user names (a file, a folder, a glob, a hub data set) to its examples."""

import math
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fms_fsdp.data.paths import MANIFEST, find_files
from fms_fsdp.data.read.bad_rows import BadRow
from fms_fsdp.data.read.formats import READERS, container, read_rows
from fms_fsdp.data.read.hub import HUB_NAME, hub_files
from fms_fsdp.data.read.json import is_message
from fms_fsdp.data.read.text import Rows
from fms_fsdp.data.rows.columns import read_examples
from fms_fsdp.data.rows.examples import Chat, Example
from fms_fsdp.data.rows.values import as_fields
from fms_fsdp.errors import UserError, suggest

# A chat is tokenized whole, at 200 bytes for each character. This is about half a million tokens.
LONGEST_CHAT = 1 << 21
# Templates walk a tool's schema and a call's arguments by recursion.
DEEPEST_CHAT = 64
# What lies beside data in a folder without being data.
_DESCRIPTIONS = re.compile(
    rf"(readme|licen[cs]e)(\..*)?|dataset_(infos?|dict)\.json|state\.json|cache-\w+\.arrow|{MANIFEST}", re.IGNORECASE
)
# The words by which the `datasets` library knows a split in the name of a file or a folder.
_TRAINING = {"train", "training"}
_HELD_OUT = {"validation", "valid", "val", "dev", "test", "testing", "eval", "evaluation"}


@dataclass(frozen=True, slots=True)
class Record:
    """A row of a file: its examples, or the fault that it is skipped for."""

    path: Path
    place: str
    examples: Sequence[Example] = ()
    fault: BadRow | None = None
    category: str | None = None

    @property
    def where(self) -> str:
        return f"{self.path}, {self.place}"


def is_hub_name(source: str) -> bool:
    """`owner/name[:config[:split]]`, unless it looks like a mistyped path."""
    return bool(HUB_NAME.fullmatch(source)) and not (
        os.path.exists(source.split("/")[0]) or container(Path(source)) in READERS
    )


def source_files(source: str) -> list[Path]:
    """The data files of a source. There is at least one."""
    if is_hub_name(source):
        return hub_files(source)
    path = Path(os.path.expanduser(source))
    files = find_files(source)
    if not files and not os.path.exists(path):
        near = suggest(path.name, os.listdir(path.parent)) if os.path.isdir(path.parent) else ""
        raise UserError(f"{source} does not exist. Name a file, a folder, a glob or a hub data set.{near}")
    if not (data := data_files(files, path)):
        raise UserError(
            f"{source} holds no data in a format that can be read: {', '.join(READERS)}. Save or rename it as one "
            "of those, or, if a `speculator prepare` into it was interrupted, run that again. Run folders and "
            "models that lie within it are passed over."
        )
    return data


def data_files(files: list[Path], source: Path) -> list[Path]:
    return [file for file in files if container(file) in READERS and (file == source or _is_data(file, source))]


def training_split(files: list[Path], source: str) -> list[Path]:
    """A folder's files, less those of other splits if it has one for training. A glob means all that it matches."""
    folder = Path(os.path.expanduser(source))
    if not all(file.is_relative_to(folder) for file in files):
        return files
    words = [set(re.findall("[a-z]+", str(file.relative_to(folder)).lower())) for file in files]
    if not any(own & _TRAINING for own in words):
        return files
    return [file for file, own in zip(files, words) if own & _TRAINING or not own & _HELD_OUT]


def _is_data(file: Path, source: Path) -> bool:
    if _DESCRIPTIONS.fullmatch(file.name) or (file.parent.name == "meta" and file.suffix == ".csv"):
        return False
    # Of a saved DatasetDict, the test splits must not be trained on unless they are asked for by name.
    splits = file.parent.parent
    other_split = (
        (splits / "dataset_dict.json").exists() and (splits / "train").is_dir() and file.parent.name != "train"
    )
    return not (other_split and splits.is_relative_to(source))


def read_records(
    path: Path, col_name: str | None = None, text_is_prompt: bool = False, rows: Rows | None = None
) -> Iterator[Record]:
    """`rows` are the file's, if the caller has read them."""
    for place, row in rows or read_rows(path, col_name):
        try:
            row = _checked(row, col_name)
            examples = read_examples(row, col_name, text_is_prompt)
            for example in examples:
                if isinstance(example, Chat):
                    _check_limits(example)
            record = Record(path, place, examples, category=_category(row))
        except BadRow as fault:
            record = Record(path, place, fault=fault.with_traceback(None))
        except RecursionError:
            record = Record(path, place, fault=BadRow("is nested too deeply"))
        yield record


def _check_limits(chat: Chat) -> None:
    # Most messages are a role and a text, and need no walk.
    level: list[Any] = [nest for nest in (chat.tools, chat.kwargs) if nest]
    level += [[message] for message in chat.messages if len(message) > 2]
    size = sum(len(message) + len(message["content"] or "") for message in chat.messages if len(message) == 2)
    for _ in range(DEEPEST_CHAT):
        size += sum(len(value) for value in level if isinstance(value, str | list | dict))
        if size > LONGEST_CHAT:
            raise BadRow(f"is a chat of over {LONGEST_CHAT:,} characters")
        nests = [[*v, *v.values()] if isinstance(v, dict) else v for v in level if isinstance(v, list | dict)]
        if not (level := [value for nest in nests for value in nest]):
            return
    raise BadRow("is nested too deeply", f"over {DEEPEST_CHAT} levels")


def _category(row: Any) -> str | None:
    name = as_fields(row).get("category", "") if isinstance(row, dict) else ""
    # macOS stores an accent apart from its letter, which would split a category in two.
    return unicodedata.normalize("NFC", str(name)).strip() or None


def _checked(row: Any, col_name: str | None) -> Any:
    """A row with its empty cells as None. Refuses what only looks like a row because of the file's layout."""
    if isinstance(row, BadRow):
        raise row
    if isinstance(row, int | float):
        raise BadRow("is a bare number")
    if isinstance(row, list) and len(row) > 1 and any(isinstance(cell, str) for cell in row):
        raise BadRow("is a list of cells without column names: write an object, with several prompts under `turns`")
    if is_message(row) and not col_name:
        raise BadRow("is a single message: list each chat's under `messages`, or choose a column with --col_name")
    if isinstance(row, dict):
        # pandas writes an empty cell as NaN.
        return {name: None if isinstance(cell, float) and math.isnan(cell) else cell for name, cell in row.items()}
    return row
