"""From what the user names (a file, a folder, a glob, a hub data set) to its examples."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from fms_fsdp.data.containers import READERS, container, read_rows
from fms_fsdp.data.examples import BadRow, Example
from fms_fsdp.data.files import find_files
from fms_fsdp.data.shapes import read_examples
from fms_fsdp.data.values import as_fields
from fms_fsdp.errors import UserError, suggest

MANIFEST = "prepared.json"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[\w.-]*){0,2}")
# What lies beside data in a folder without being data.
_DESCRIPTIONS = re.compile(
    rf"(readme|licen[cs]e)(\..*)?|dataset_(infos?|dict)\.json|state\.json|cache-\w+\.arrow|{MANIFEST}", re.IGNORECASE
)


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
    return bool(_HUB_NAME.fullmatch(source)) and not (
        os.path.exists(source.split("/")[0]) or container(Path(source)) in READERS
    )


def source_files(source: str) -> list[Path]:
    """The data files of a source. There is at least one."""
    if is_hub_name(source):
        return _hub_files(source)
    path = Path(os.path.expanduser(source))
    files = find_files(source)
    if not files and not os.path.exists(path):
        near = suggest(path.name, os.listdir(path.parent)) if os.path.isdir(path.parent) else ""
        raise UserError(f"{source} does not exist. Name a file, a folder, a glob or a hub data set.{near}")
    data = [file for file in files if container(file) in READERS and (file == path or _is_data(file, path))]
    if not data:
        raise UserError(
            f"{source} holds no data in a format that can be read: {', '.join(READERS)}. Save or rename it as one "
            "of those, or, if a `speculator prepare` into it was interrupted, run that again."
        )
    return data


def _is_data(file: Path, source: Path) -> bool:
    if _DESCRIPTIONS.fullmatch(file.name) or (file.parent.name == "meta" and file.suffix == ".csv"):
        return False
    # Of a saved DatasetDict, the test splits must not be trained on unless they are asked for by name.
    splits = file.parent.parent
    other_split = (
        (splits / "dataset_dict.json").exists() and (splits / "train").is_dir() and file.parent.name != "train"
    )
    return not (other_split and splits.is_relative_to(source))


def _hub_files(source: str) -> list[Path]:
    try:
        import datasets
    except ImportError:
        raise UserError(
            f"{source} is no file or folder. To read it as a hub data set, `pip install 'speculator[datasets]'`."
        ) from None
    name, config, split = [*source.split(":"), "", ""][:3]
    try:
        splits = datasets.load_dataset(name, config or None)
    except Exception as error:  # The library passes on the errors of every reader and HTTP client under it.
        raise UserError(
            f"{source} is no file or folder, and the hub did not give it ({error}). "
            "Check the name; its full form is owner/name:config:split."
        ) from None
    split = split or (next(iter(splits)) if len(splits) == 1 else "train")
    if split not in splits:
        raise UserError(f"{name} has the splits {', '.join(splits)}. Choose one as {name}:{config}:SPLIT.")
    return [Path(file["filename"]) for file in splits[split].cache_files]


def read_records(path: Path, col_name: str | None = None, text_is_prompt: bool = False) -> Iterator[Record]:
    for place, row in read_rows(path, col_name):
        try:
            if isinstance(row, BadRow):
                raise row
            examples = read_examples(row, col_name, text_is_prompt)
        except BadRow as fault:
            yield Record(path, place, fault=fault.with_traceback(None))
        else:
            category = str(as_fields(row).get("category", "")).strip() if isinstance(row, dict) else ""
            yield Record(path, place, examples, category=category or None)
