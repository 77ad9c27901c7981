"""Writing files and folders. We delete or replace only what we wrote, and a kill leaves the old or the new."""

import ctypes
import hashlib
import json
import logging
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from fms_fsdp.errors import UserError

FORMAT_VERSION = 1
# In each folder that `replacing_folder` fills: the checksum of every file that we wrote there.
CHECKSUMS = ".checksums.json"
AT_FDCWD, RENAME_EXCHANGE = -100, 2  # Linux's
log = logging.getLogger(__name__)


def check_replaceable(path: Path, is_ours: Callable[[Path], bool], cure: str = "choose another --output") -> None:
    """Refuse, before any work, a file or folder that holds something and that `is_ours` does not recognise."""
    if not _replaceable(path, is_ours):
        raise UserError(f"{path} is not an earlier output of this command, and would be replaced. Move it, or {cure}.")


def keep_if_changed(path: Path, is_ours: Callable[[Path], bool], shown: Path | None = None) -> None:
    """For a name that we chose, where a refusal would only block the job: what is not ours gets another name."""
    if not _replaceable(path, is_ours):
        kept = path.rename(_unused_name(path))
        log.warning("%s may hold your changes, and is kept as %s.", shown or path, kept.name)


def _replaceable(path: Path, is_ours: Callable[[Path], bool]) -> bool:
    if not path.exists() or (not any(path.iterdir()) if path.is_dir() else path.is_file() and not path.stat().st_size):
        return True
    with suppress(UserError, OSError, ValueError, SafetensorError):  # what cannot be read as ours is not ours
        return (path.is_file() or path.is_dir()) and is_ours(path)
    return False


def partial_path(path: Path) -> Path:
    """Where `path` is written. A path has one writer at a time, who clears what a killed one left here."""
    return path.with_name(f".{path.name}.partial")


def publish(partial: Path, path: Path) -> None:
    """Put a finished file, or a folder of flushed files, in its place."""
    flush(partial)
    partial.replace(path)
    flush(path.parent)


def remove_partials(folder: Path) -> None:
    """What killed writers left in a folder of ours, while nothing writes there."""
    for leftover in folder.glob(".*.partial"):
        _delete(leftover)


@contextmanager
def _scratch(path: Path) -> Iterator[Path]:
    _delete(path)
    try:
        yield path
    finally:
        _delete(path)


def _delete(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


@contextmanager
def replacing_file(path: Path) -> Iterator[Path]:
    """A file to write, which takes the place of `path` once the block ends well."""
    path = path.resolve()
    with _scratch(partial_path(path)) as partial:
        yield partial
        publish(partial, path)


@contextmanager
def replacing_folder(path: Path, amend: bool = False) -> Iterator[Path]:
    """An empty folder to fill with files, which take the place of our earlier ones in `path` once the block ends well.

    All else in `path` stays. A file that is in the way, and is not known to be ours, is kept under another name.
    With `amend`, our other files stay too.
    """
    path = path.resolve()
    try:
        if _aside(path).exists() and not path.exists():  # a kill within `_exchange`
            _aside(path).rename(path)
        with _scratch(partial_path(path)) as partial:
            partial.mkdir(parents=True)
            yield partial
            checksums = {file.name: checksum(file) for file in sorted(partial.iterdir())}
            for name in checksums:
                flush(partial / name)
            whole = (recorded_checksums(path) if amend else {}) | checksums
            write_json(partial / CHECKSUMS, {"format_version": FORMAT_VERSION, "sha256": whole})
            if path.exists():
                _update(path, partial, checksums)
            else:
                publish(partial, path)
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot write {path} ({error}). Check the free space and the permissions.") from None


def copy_folder(source: Path, path: Path) -> None:
    """The files that `replacing_folder` wrote in `source` take the place of ours in `path`."""
    with replacing_folder(path) as partial:
        for name in recorded_checksums(source) or (file.name for file in source.iterdir() if file.is_file()):
            _link_or_copy(str((source / name).resolve()), str(partial / name))


def _update(path: Path, source: Path, checksums: dict[str, str]) -> None:
    """Out of sight, while a copy stands in. The folder itself comes back, since a shell may be in it."""
    recorded = recorded_checksums(path)
    outdated = recorded.keys() - recorded_checksums(source).keys()

    def is_ours(file: Path) -> bool:
        return file.is_file() and checksum(file) in (recorded.get(file.name), checksums.get(file.name))

    with _scratch(path.with_name(f".{path.name}.copy.partial")) as hidden:
        shutil.copytree(path, hidden, symlinks=True, copy_function=_link_or_copy)
        _exchange(hidden, path)
        for file in list(hidden.iterdir()):
            if file.name in checksums:
                keep_if_changed(file, is_ours, shown=path / file.name)
            elif file.name in outdated and is_ours(file):  # it would pass for a part of the new whole
                file.unlink()
        for name in *checksums, CHECKSUMS:
            (source / name).replace(hidden / name)
        flush(hidden)
        _exchange(hidden, path)
        flush(path.parent)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # some file systems have no links
        shutil.copy2(source, target)


def _exchange(other: Path, path: Path) -> None:
    """Swap two folders. Where that takes renames, as on NFS and macOS, `path` is missing for an instant."""
    if not _exchange_at_once(other, path):
        _delete(_aside(path))
        path.rename(_aside(path))
        try:
            other.rename(path)
        finally:
            _aside(path).rename(other if path.exists() else path)


def _exchange_at_once(first: Path, second: Path) -> bool:
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return rename is not None and rename(AT_FDCWD, bytes(first), AT_FDCWD, bytes(second), RENAME_EXCHANGE) == 0


def _aside(path: Path) -> Path:
    return path.with_name(f".{path.name}.previous")


def changed_files(folder: Path) -> list[str]:
    """Which of the files that `replacing_folder` wrote are now missing, damaged or edited."""
    recorded = recorded_checksums(folder)
    return [name for name in recorded if not (folder / name).is_file() or checksum(folder / name) != recorded[name]]


def recorded_checksums(folder: Path) -> dict[str, str]:
    with suppress(UserError):
        if isinstance(recorded := read_json(folder / CHECKSUMS).get("sha256"), dict):
            return recorded
    return {}


def remove_folder(path: Path, is_ours: Callable[[Path], bool]) -> None:
    """Delete a folder that we made. Entries that are not ours are moved to a folder beside it first."""
    if not path.exists():
        return
    if added := [entry for entry in path.iterdir() if not is_ours(entry)]:
        kept = _unused_name(path)
        kept.mkdir()
        for entry in added:
            entry.rename(kept / entry.name)
        log.warning("%s is no longer needed. What had been added to it is now in %s.", path, kept)
    discard(path)


def discard(folder: Path) -> None:
    """Renamed first, so that a kill leaves no half of it in sight."""
    with _scratch(folder.with_name(f".{folder.name}.removed.partial")) as hidden, suppress(FileNotFoundError):
        folder.rename(hidden)


def _unused_name(path: Path) -> Path:
    names = (path.with_name(f"{path.name}.kept{number or ''}") for number in count())
    return next(name for name in names if not name.exists())


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def flush(path: Path) -> None:
    """Force a file, or a folder's list of names, onto the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace_text(path: Path, text: str) -> None:
    with replacing_file(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, value: Any) -> None:
    replace_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"{path} cannot be read ({error}). Restore it from a copy, or make it again.") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} does not hold a JSON object. Restore it from a copy, or make it again.")
    return value


def check_version(stored: dict[str, Any], supported: int, path: Path) -> None:
    version = stored.get("format_version")
    if version != supported:
        raise UserError(
            f"{path} has format version {version}, and this release reads version {supported}. Upgrade speculator, or "
            "if no later release wrote it, it is damaged: restore it or move it away."
        )
