"""A checkpoint on disk: whole tensors in safetensors parts, a JSON state, and a manifest of their checksums."""

import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor

from fms_fsdp.errors import UserError
from fms_fsdp.folders import check_version, checksum, flush, read_json, write_json

FORMAT_VERSION = 1
MANIFEST, STATE = "manifest.json", "state.json"
log = logging.getLogger(__name__)


class Damaged(UserError):
    """A checkpoint whose files are not those that were written."""


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    state: dict[str, Any]
    tensors: dict[str, Tensor]


def step_of(path: Path) -> int | None:
    match = re.fullmatch(r"step_(\d+)_ckp", path.name)
    return int(match[1]) if match else None


def newest_first(folders: Iterable[Path]) -> list[Path]:
    """The checkpoints in these folders. At an equal step, an earlier folder's comes first."""
    paths = [path for folder in folders for path in folder.glob("step_*_ckp") if step_of(path) is not None]
    return sorted(paths, key=lambda path: -(step_of(path) or 0))


def is_checkpoint_file(path: Path) -> bool:
    return path.name in (MANIFEST, STATE) or path.match("part_*.safetensors")


def write_part(folder: Path, number: int, tensors: dict[str, Tensor]) -> dict[str, str]:
    """Returns the part's entry in the manifest."""
    path = folder / f"part_{number:05d}.safetensors"
    save_file(tensors, path)
    flush(path)
    return {path.name: checksum(path)}


def seal(folder: Path, parts: dict[str, str], state: dict[str, Any]) -> None:
    write_json(folder / STATE, state)
    write_json(
        folder / MANIFEST, {"format_version": FORMAT_VERSION, "sha256": parts | {STATE: checksum(folder / STATE)}}
    )


def read_checkpoint(path: Path) -> Checkpoint:
    try:
        manifest = read_json(path / MANIFEST)
    except UserError:
        manifest = {}
    if not isinstance(manifest.get("sha256"), dict) or "format_version" not in manifest:
        raise Damaged(f"Checkpoint {path} is damaged, or is not one of ours: it has no readable {MANIFEST}.")
    check_version(manifest, FORMAT_VERSION, path)
    for name, expected in manifest["sha256"].items():
        if not (path / name).is_file() or checksum(path / name) != expected:
            raise Damaged(f"Checkpoint {path} is damaged: {name} is missing or fails its checksum.")
    parts = (load_file(path / name) for name in manifest["sha256"] if name != STATE)
    return Checkpoint(path, read_json(path / STATE), {name: tensor for part in parts for name, tensor in part.items()})


def read_newest(paths: list[Path]) -> Checkpoint | None:
    """The first of these that is whole. Damaged ones are named and passed over."""
    for path in paths:
        try:
            return read_checkpoint(path)
        except Damaged as error:
            log.warning("%s Passing over it.", error)
    return None
