"""Which files the data options select, and whether they are shards already."""

import logging
import math
from pathlib import Path

from fms_fsdp.data.options import FILE_TYPES, DataOptions
from fms_fsdp.data.paths import dataset_sources, find_files
from fms_fsdp.data.read.sources import data_files, is_hub_name, source_files, training_split
from fms_fsdp.data.stream.shards import Shard, is_shard
from fms_fsdp.errors import UserError

log = logging.getLogger(__name__)
_SUFFIXES = {"arrow": (".arrow",), "hf_parquet": (".parquet",)}


def check_source(options: DataOptions) -> None:
    """Refuses what can be seen to be wrong without reading any data."""
    if options.file_type not in FILE_TYPES:
        raise UserError(f"--file_type={options.file_type} is not known. Choose from {', '.join(FILE_TYPES)}.")
    if not 0 <= (options.validation_share or 0) < 1:
        raise UserError(f"--validation_share={options.validation_share} must be at least 0 and below 1.")
    sources, weights = dataset_sources(options), options.weights
    if weights and len(weights) != len(sources):
        raise UserError(f"--weights has {len(weights)} values for {len(sources)} in --datasets. Give one for each.")
    if weights and not (min(weights) >= 0 and 0 < sum(weights) < math.inf):
        raise UserError(f"--weights={','.join(map(str, weights))} must be finite, not negative, and not all zero.")
    for source in sources:
        if not is_hub_name(source):
            _files(source, options.file_type)


def holds_shards(source: str, options: DataOptions) -> bool:
    """As in fms-fsdp, files that are neither Arrow nor Parquet do not count when they lie beside shards."""
    shards = _shards(source, options)
    if shards and options.file_type == "auto":
        others = [path for path in data_files(find_files(source), Path(source)) if path.suffix != ".arrow"]
        if others:
            log.warning(
                "%s holds both shards (%s) and other data (%s). Only the shards are read. To train on the other data, "
                "name it in --data_path.",
                *(source, listing(shards), listing(others)),
            )
    return bool(shards)


def selected_files(source: str, options: DataOptions) -> list[Path]:
    """The files that training on a source reads."""
    return _shards(source, options) or training_split(_files(source, options.file_type), source)


def listing(files: list[Path], shown: int = 5) -> str:
    return ", ".join(map(str, files[:shown])) + f" and {len(files) - shown:,} more" * (len(files) > shown)


def _shards(source: str, options: DataOptions) -> list[Path]:
    suffixes = _SUFFIXES.get(options.file_type, (".arrow", ".parquet"))
    tables = [path for path in find_files(source) if path.suffix in suffixes]
    return tables if all(is_shard(path, options.col_name) for path in tables) else []


def input_files(options: DataOptions, output: Path, identity: dict[str, str]) -> list[Path]:
    files = [
        path
        for path in _files(options.data_path, options.file_type)
        if not path.resolve().is_relative_to(output.resolve())
    ]
    if not files:
        raise UserError(f"{options.data_path} lies in the output folder {output}. Name a new or empty folder.")
    for path in files:
        if is_shard(path, options.col_name):
            Shard(path, options.col_name).check_made_with(identity)
    return files


def _files(source: str, file_type: str) -> list[Path]:
    files = [path for path in source_files(source) if file_type == "auto" or path.suffix in _SUFFIXES[file_type]]
    if not files:
        raise UserError(f"{source} holds no file of --file_type={file_type}. Use --file_type=auto.")
    return files
