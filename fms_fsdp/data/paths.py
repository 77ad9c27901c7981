"""The files that a path, a folder or a glob names."""

import glob
import os
from pathlib import Path

from fms_fsdp.data.options import DataOptions

# A run has no plan.json early in its first start, and no .lock if it was copied.
_SIGNS_OF_A_RUN = "plan.json", ".lock", "config.yaml", "metrics.jsonl", "prepared/shards", "corpus/shard_*"


def dataset_sources(options: DataOptions) -> list[str]:
    return [os.path.join(options.data_path, name) for name in options.datasets] or [options.data_path]


def find_files(source: str) -> list[Path]:
    """In the same order on every machine. Within a folder, hidden names, run folders and models are passed over."""
    source = os.path.expanduser(source)
    matches = [source] if os.path.exists(source) else glob.glob(source, recursive=True)
    return sorted({file for match in matches for file in _files_under(Path(match), frozenset())})


def _files_under(path: Path, ancestors: frozenset[Path]) -> list[Path]:
    if not path.is_dir():
        return [path]
    if path.resolve() in ancestors:  # large corpora are often assembled from links, which can form a loop
        return []
    visible = (child for child in path.iterdir() if not (child.name.startswith(".") or _is_run_or_model(child)))
    return [file for child in visible for file in _files_under(child, ancestors | {path.resolve()})]


def _is_run_or_model(path: Path) -> bool:
    if not path.is_dir():
        return False
    signs = {sign for sign in _SIGNS_OF_A_RUN if any(path.glob(sign))}
    is_run = len(signs) >= 2 and not signs.isdisjoint(("plan.json", ".lock"))
    return is_run or ((path / "config.json").exists() and any(path.glob("*.safetensors")))
