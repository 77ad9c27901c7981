"""From what the user names (a file, a folder, a glob, a hub data set) to its data files."""

import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fms_fsdp.data.paths import find_files
from fms_fsdp.errors import UserError, suggest

JSON_LINES = (".jsonl", ".ndjson")
TABLES = (".csv", ".tsv")
ARROW = (".parquet", ".arrow", ".feather")
TEXT = (".txt", ".text", ".md", ".rst")
FORMATS = (*JSON_LINES, ".json", *TABLES, *ARROW, *TEXT)
_COMPRESSIONS = (".gz", ".bz2", ".zst", ".lz4", ".xz")
_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]*))?(?::([\w.-]*)(?:\[:([1-9]\d*)\])?)?")
_NOT_DATA = re.compile(r"(?i)(readme|licen[cs]e)(\..*)?|(dataset_(infos?|dict)|state|prepared)\.json|cache-\w+\.arrow")
# The words by which the `datasets` library knows a split in the name of a file or a folder.
_TRAINING = {"train", "training"}
_HELD_OUT = {"validation", "valid", "val", "dev", "test", "testing", "eval", "evaluation"}


def format_of(path: Path) -> str:
    return (Path(path.stem) if path.suffix.lower() in _COMPRESSIONS else path).suffix.lower()


def source_files(source: str) -> list[Path]:
    """There is at least one."""
    if is_hub_name(source):
        return _hub_files(source)
    path = Path(os.path.expanduser(source))
    files = find_files(source)
    if not files and not os.path.exists(path):
        near = suggest(path.name, os.listdir(path.parent)) if os.path.isdir(path.parent) else ""
        raise UserError(f"{source} does not exist. Name a file, a folder, a glob or a hub data set.{near}")
    if not (data := [file for file in files if is_data(file, path)]):
        raise UserError(
            f"{source} holds no data in a format that can be read: {', '.join(FORMATS)}. Save or rename it as one "
            "of those, or, if a `speculator prepare` into it was interrupted, run that again. Run folders and "
            "models that lie within it are passed over."
        )
    return data


def is_data(file: Path, source: Path) -> bool:
    """What describes a data set, and a saved DatasetDict's other splits, count only if the user names them."""
    describes = _NOT_DATA.fullmatch(file.name) or (file.parent.name == "meta" and file.suffix == ".csv")
    splits = file.parent.parent
    has_splits = splits.is_relative_to(source) and (splits / "dataset_dict.json").exists()
    other_split = has_splits and (splits / "train").is_dir() and file.parent.name != "train"
    return format_of(file) in FORMATS and (file == source or not (describes or other_split))


def training_split(files: list[Path], source: str) -> list[Path]:
    """A folder's files, less those of other splits if it has one for training. A glob means all that it matches."""
    folder = Path(os.path.expanduser(source))
    if not all(file.is_relative_to(folder) for file in files):
        return files
    words = [set(re.findall("[a-z]+", str(file.relative_to(folder)).lower())) for file in files]
    if not any(own & _TRAINING for own in words):
        return files
    return [file for file, own in zip(files, words) if own & _TRAINING or not own & _HELD_OUT]


def is_hub_name(source: str) -> bool:
    """`owner/name[:config[:split]]`, unless it looks like a mistyped path."""
    looks_local = os.path.exists(source.split("/")[0]) or format_of(Path(source)) in FORMATS
    return bool(_HUB_NAME.fullmatch(source)) and not looks_local


def _hub_files(source: str) -> list[Path]:
    """Arrow files in the cache of `datasets`. No other split is downloaded, nor rows past those asked for."""
    try:
        import datasets
    except ImportError:
        raise UserError(f"{source} is no file or folder. For the hub, `pip install 'speculator[datasets]'`.") from None

    # The arguments are the cache's key.
    def first_rows(name: str, config: str, split: str, rows: int, revision: str) -> Iterator[dict[str, Any]]:
        # The library's `take` reads ahead, into the next file.
        yield from itertools.islice(datasets.load_dataset(name, config or None, split=split, streaming=True), rows)

    name, config, split, rows = _HUB_NAME.findall(source)[0]
    try:
        builder = datasets.load_dataset_builder(name, config or None)
        # Offline, the cache knows the splits and not their files.
        splits = list(builder.config.data_files or builder.info.splits)
        split = split or (splits[0] if len(splits) == 1 else "train")
        if split not in splits:
            raise ValueError(f"it has the splits {', '.join(splits)}")
        if rows:
            wanted = {"name": name, "config": config, "split": split, "rows": int(rows), "revision": builder.cache_dir}
            loaded = datasets.Dataset.from_generator(first_rows, builder.info.features, gen_kwargs=wanted)
        elif os.path.exists(builder.cache_dir) or len(splits) == 1:
            loaded = datasets.load_dataset(name, config or None, split=split)
        else:
            # Asked for one split, the library would still download and convert them all.
            only = {"data_files": {split: list(builder.config.data_files[split])}, "verification_mode": "no_checks"}
            loaded = datasets.load_dataset(name, builder.config.name, split=split, **only)
    except Exception as error:  # The library passes on the errors of every reader and HTTP client under it.
        raise UserError(
            f"{source} is no file or folder, and the hub did not give it ({error.__cause__ or error}). "
            "Check the name; its full form is owner/name:config:split."
        ) from None
    return [Path(file["filename"]) for file in loaded.cache_files]
