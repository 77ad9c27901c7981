"""Finding the files that a path, a folder or a glob names."""

import glob
import os
from pathlib import Path

from fms_fsdp.data.options import DataOptions

# Describes the shards that `prepare` wrote beside it.
MANIFEST = "prepared.json"


def dataset_sources(options: DataOptions) -> list[str]:
    return [os.path.join(options.data_path, name) for name in options.datasets] or [options.data_path]


def find_files(source: str) -> list[Path]:
    """Every file of a source, in an order that is the same on every machine.

    Within a folder, hidden names, run folders and models are passed over: what they hold only looks like data.
    """
    source = os.path.expanduser(source)
    matches = [source] if os.path.exists(source) else glob.glob(source, recursive=True)
    return sorted({file for match in matches for file in _files_under(Path(match), frozenset())})


def _files_under(path: Path, ancestors: frozenset[Path]) -> list[Path]:
    if not path.is_dir():
        return [path]
    # Large corpora are often assembled from links, which can form a loop.
    real = path.resolve()
    if real in ancestors:
        return []
    visible = (child for child in path.iterdir() if not (child.name.startswith(".") or _is_run_or_model(child)))
    return [file for child in visible for file in _files_under(child, ancestors | {real})]


def _is_run_or_model(path: Path) -> bool:
    def holds(*patterns: str) -> bool:
        return any(any(path.glob(pattern)) for pattern in patterns)

    if not path.is_dir():
        return False
    # A run has no plan.json early in its first start, and no .lock if it was copied.
    parts = "plan.json", ".lock", "config.yaml", "metrics.jsonl", "prepared/shards", "corpus/shard_*"
    is_run = holds("plan.json", ".lock") and sum(map(holds, parts)) >= 2
    return is_run or (holds("config.json") and holds("*.safetensors"))
