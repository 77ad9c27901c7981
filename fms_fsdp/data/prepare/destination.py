"""The folder that `prepare` fills. Work goes on under a hidden name, and one rename makes it the `shards` folder."""

import dataclasses
import filecmp
import logging
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from fms_fsdp.data.paths import MANIFEST
from fms_fsdp.data.prepare.summary import Summary
from fms_fsdp.data.stream.shards import Document, digest, is_intact, write_shard
from fms_fsdp.errors import UserError
from fms_fsdp.folders import check_version, discard, publish, read_json, remove_partials, write_json

log = logging.getLogger(__name__)
FORMAT_VERSION = 1
# Raised when the same files come to give other tokens. The first release recorded none.
READER_VERSION = 3


class Destination:
    def __init__(self, folder: Path, of_a_run: bool = False):
        """A run's own folder keeps the shards of an earlier reader, since the run can resume on no others."""
        self._of_a_run, self._outdated = of_a_run, False
        self.folder, self._shards = folder, folder / "shards"
        self._work = folder / ".unfinished"
        self._made = self._work / "shards"
        self._lock = FileLock(folder / ".prepare.lock")
        self._manifest: dict[str, Any] = {}

    def claim(self) -> None:
        """Waits for any other `prepare` into this folder."""
        own = {path.name for path in self.folder.glob(".*.partial")} | {Path(self._lock.lock_file).name}
        manifest = self._shards / MANIFEST
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            if {path.name for path in self.folder.iterdir()} - own and not (manifest.exists() or self._work.exists()):
                raise UserError(f"{self.folder} holds files that `prepare` did not make. Name a new or empty folder.")
            self._lock.acquire()
        except OSError as error:
            raise UserError(f"{self.folder} cannot be written to ({error.strerror}). Name another folder.") from None
        self._manifest = _read(manifest)
        if manifest.exists() and not _is_manifest(self._manifest):
            raise UserError(f"{manifest} is damaged. Move {self._shards} away, and the data is prepared again.")

    def release(self) -> None:
        self._lock.release()

    def source_checksum(self, stamp: str) -> str | None:
        """The checksum of the source that the shards were made from, if it had this stamp."""
        return self._manifest["recipe"]["source"] if self._manifest.get("stamp") == stamp else None

    def finished(self, recipe: dict[str, Any], stamp: str, earlier_settings: Collection[str]) -> Summary | None:
        """The summary of shards already made by this recipe, if they are all still there.

        Those of an earlier reader may have `earlier_settings`.
        """
        stored = self._manifest
        if not stored or not all(map(self._is_as_written, stored["shards"])):
            return None
        summary = Summary.from_json(stored["summary"] | {"reused": True})
        earlier = stored.get("reader_version") != READER_VERSION
        # Which model would answer does not matter to data that needed no answers.
        ignored = {} if summary.answered else {"answerer": None}
        if "vocab_size" not in stored["recipe"]:
            ignored["vocab_size"] = None
        if earlier and stored["recipe"].get("settings") in earlier_settings:
            ignored["settings"] = None
        if stored["recipe"] | ignored != recipe | ignored:
            return None
        if earlier and not self._of_a_run:
            self._outdated = True
            return None
        if earlier:
            log.warning(
                "%s is from an earlier release, which read some files and chats differently. This run goes on with it.",
                self._shards,
            )
        if stored.get("stamp") != stamp:
            _write(self._shards / MANIFEST, **stored | {"stamp": stamp})
        return summary

    def _is_as_written(self, name: str) -> bool:
        """Reads only a shard that was touched after the manifest. Training finds other damage as it reads."""
        path = self._shards / name
        if not path.is_file() or path.stat().st_size != self._manifest["shards"][name]:
            return False
        return path.stat().st_mtime_ns < (self._shards / MANIFEST).stat().st_mtime_ns or is_intact(path)

    def _check_replaceable(self) -> None:
        sizes = self._manifest.get("shards", {})
        for path in [self._shards] if self._shards.is_symlink() else sorted(self._shards.glob("*")):
            # A shard of ours may have been damaged. A sound one of another size was put in its place.
            ours = path.name in sizes and (path.stat().st_size == sizes[path.name] or not is_intact(path))
            if not (ours or path.name == MANIFEST or path.name.startswith(f".{MANIFEST}.")):
                raise UserError(
                    f"The shards in {self._shards} must be made again, and `prepare` did not write {path}. "
                    "Move it out of that folder, or prepare into another."
                )

    def resume(self, recipe: dict[str, Any]) -> dict[int, Summary]:
        """The chunks that an interrupted run of this recipe finished."""
        self._check_replaceable()
        started = {"recipe": recipe, "reader_version": READER_VERSION}
        if _read(self._work / "recipe.json") != started:
            discard(self._work)
            self._work.mkdir()
            _write(self._work / "recipe.json", **started)
        self._made.mkdir(exist_ok=True)
        stored = {int(path.stem): _read(path) for path in self._work.glob("[0-9]*.json")}
        done = {number: Summary.from_json(chunk["summary"]) for number, chunk in stored.items() if chunk}
        return {number: own for number, own in done.items() if not own.documents or is_intact(self._shard(number))}

    def store(self, number: int, documents: Sequence[Document], identity: dict[str, str], summary: Summary) -> None:
        if documents:
            first = documents[0]
            if any("mask" in document for document in documents):
                first = {"mask": np.ones(len(first["tokens"]), bool)} | first
            write_shard(self._shard(number), [first, *documents[1:]], identity)
        _write(self._work / f"{number:07}.json", summary=dataclasses.asdict(summary))

    def publish(self, recipe: dict[str, Any], stamp: str, summary: Summary) -> None:
        self._check_replaceable()
        remove_partials(self._made)
        _write(
            self._made / MANIFEST,
            reader_version=READER_VERSION,
            recipe=recipe,
            stamp=stamp,
            summary=dataclasses.asdict(summary),
            shards={path.name: path.stat().st_size for path in sorted(self._made.glob("*.arrow"))},
        )
        if self._outdated:
            self._set_aside()
        discard(self._shards)
        publish(self._made, self._shards)
        discard(self._work)

    def _set_aside(self) -> None:
        """A run elsewhere may have begun on the shards of an earlier reader, so they stay if the new ones differ."""
        names = sorted({path.name for folder in (self._shards, self._made) for path in folder.glob("*.arrow")})
        if filecmp.cmpfiles(self._shards, self._made, names, shallow=False)[0] != names:
            kept = self.folder / f".shards-{self._manifest.get('reader_version', 1)}"
            discard(kept)
            self._shards.rename(kept)
            log.warning("An earlier release read this data differently. A run on its shards takes --data_path=%s", kept)

    def _shard(self, number: int) -> Path:
        return self._made / f"{number:07}.arrow"


def _is_manifest(stored: dict[str, Any]) -> bool:
    try:
        str(Summary.from_json(stored["summary"]))
        return isinstance(stored["recipe"], dict) and isinstance(stored["shards"], dict)
    except (KeyError, TypeError, ValueError):
        return False


def _write(path: Path, **content: Any) -> None:
    record = {"format_version": FORMAT_VERSION, **content}
    write_json(path, record | {"checksum": digest(record)})


def _read(path: Path) -> dict[str, Any]:
    """Nothing for a record that is missing or damaged. Those of the first release have no checksum."""
    try:
        stored = read_json(path)
    except UserError:
        return {}
    checksum = stored.pop("checksum", None)
    if (checksum or "reader_version" in stored) and checksum != digest(stored):
        return {}
    check_version(stored, FORMAT_VERSION, path)
    del stored["format_version"]
    return stored
