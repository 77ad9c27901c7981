"""The folder that `prepare` fills. Work goes on under a hidden name, and one rename makes it the `shards` folder."""

import filecmp
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from pydantic import BaseModel, ValidationError

from fms_fsdp.data.prepare.growth import Reading
from fms_fsdp.data.prepare.summary import Summary
from fms_fsdp.data.rows.records import Record
from fms_fsdp.data.stream.shards import digest, is_intact, write_shard
from fms_fsdp.errors import UserError
from fms_fsdp.folders import check_version, discard, publish, read_json, remove_partials, write_json

log = logging.getLogger(__name__)
MANIFEST = "prepared.json"
FORMAT_VERSION = 1
# Raised when the same files come to give other tokens.
READER_VERSION = 4


class Manifest(BaseModel, extra="forbid"):
    reader_version: int = 1
    recipe: dict[str, str]  # all that the shards were made from
    stamp: str = ""  # changes whenever the source's files do
    summary: Summary
    shards: dict[str, int]  # their sizes
    reading: Reading = Reading()


def read_manifest(folder: Path) -> Manifest | None:
    """Of a prepared folder, if it is finished and whole."""
    with suppress(ValidationError):
        return Manifest(**_read(folder / "shards" / MANIFEST))
    return None


class Destination:
    def __init__(self, folder: Path, of_a_run: bool = False, may_grow: bool = False):
        """A run's own folder keeps the shards of an earlier reader, since the run can resume on no others. So it does
        if its source is a log that `may_grow`."""
        self.folder, self._of_a_run, self.may_grow = folder, of_a_run, may_grow
        self.lock = FileLock(folder / ".prepare.lock")
        self._shards, self._work = folder / "shards", folder / ".unfinished"
        self._made = self._work / "shards"
        self._stored: Manifest | None = None

    def claim(self, recipe: dict[str, str], stamp: str) -> None:
        """Waits for any other `prepare` into this folder."""
        self._recipe, self._stamp, manifest = recipe, stamp, self._shards / MANIFEST
        own = {*self.folder.glob(".*.partial"), self.folder / ".prepare.lock"}
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            if set(self.folder.iterdir()) - own and not (manifest.exists() or self._work.exists()):
                raise UserError(f"{self.folder} holds files that `prepare` did not make. Name a new or empty folder.")
            self.lock.acquire()
            self._stored = _migrated(Manifest(**_read(manifest))) if manifest.exists() else None
        except OSError as error:
            raise UserError(f"{self.folder} cannot be written to ({error.strerror}). Name another folder.") from None
        except ValidationError:
            raise UserError(f"{manifest} is damaged. Move {self._shards} away, and repeat the command.") from None

    def finished(self, reading: Reading | None = None, has_grown: bool = False) -> Summary | None:
        """The summary of shards that can be reused. Without a `reading` of the source, its stamp must be the same.

        Those of a source that `has_grown` are taken as they are.
        """
        stored, self._reading = self._stored, reading or Reading()
        checksum = digest([*reading.files.values()]) if reading else ""
        self._recipe["source"] = checksum or (stored.recipe["source"] if stored and stored.stamp == self._stamp else "")
        if not stored or (stored.reader_version != READER_VERSION and not self._of_a_run):
            return None
        # Which model would answer does not matter to data that needed no answers.
        changed = {name for name, value in stored.recipe.items() if self._recipe.get(name) != value}
        if changed - (set() if stored.summary.answered else {"answerer"}) - ({"source"} if has_grown else set()):
            return None
        if not all(self._is_as_written(self._shards / name, size) for name, size in stored.shards.items()):
            return None
        if stored.reader_version != READER_VERSION:
            log.warning("%s is from an earlier release, which read some data differently. It is kept.", self._shards)
        if stored.stamp != self._stamp and not has_grown:
            _write(
                self._shards / MANIFEST,
                **stored.model_dump() | {"stamp": self._stamp, "reading": self._reading.model_dump()},
            )
        return stored.summary.model_copy(update={"reused": True})

    def _is_as_written(self, path: Path, size: int) -> bool:
        """Reads only a shard that was touched after the manifest. Training finds other damage as it reads."""
        if not path.is_file() or path.stat().st_size != size:
            return False
        return path.stat().st_mtime_ns < (self._shards / MANIFEST).stat().st_mtime_ns or is_intact(path)

    def _check_replaceable(self) -> None:
        sizes = self._stored.shards if self._stored else {}
        for path in [self._shards] if self._shards.is_symlink() else sorted(self._shards.glob("*")):
            # A shard of ours may have been damaged. A sound one of another size was put in its place.
            ours = path.name in sizes and (path.stat().st_size == sizes[path.name] or not is_intact(path))
            if not (ours or path.name == MANIFEST or path.name.startswith(f".{MANIFEST}.")):
                raise UserError(
                    f"The shards in {self._shards} must be made again, and `prepare` did not write {path}. "
                    "Move it out of that folder, or prepare into another."
                )

    def resume(self) -> dict[int, Summary]:
        """The chunks that an interrupted run of this recipe finished."""
        self._check_replaceable()
        started = {"recipe": self._recipe, "reader_version": READER_VERSION}
        if _read(self._work / "recipe.json") != started:
            discard(self._work)
            self._work.mkdir()
            _write(self._work / "recipe.json", **started)
        self._made.mkdir(exist_ok=True)
        stored = {int(path.stem): _read(path) for path in sorted(self._work.glob("[0-9]*.json"))}
        done = {number: Summary(**chunk["summary"]) for number, chunk in stored.items() if chunk}
        return {number: own for number, own in done.items() if not own.documents or is_intact(self._shard(number))}

    def store(self, number: int, records: list[Record], identity: dict[str, str], summary: Summary) -> None:
        documents = [document for record in records for document in record.documents]
        if any("mask" in document for document in documents):  # a shard's first document decides its columns
            documents[0].setdefault("mask", np.ones(len(documents[0]["tokens"]), bool))
        if documents:
            write_shard(
                self._shard(number), documents, identity, origins=[r.origin for r in records for _ in r.documents]
            )
        _write(self._work / f"{number:07}.json", summary=summary.model_dump())

    def publish(self, summary: Summary) -> None:
        self._check_replaceable()
        remove_partials(self._made)
        sizes = {path.name: path.stat().st_size for path in sorted(self._made.glob("*.arrow"))}
        made = Manifest(
            reader_version=READER_VERSION,
            recipe=self._recipe,
            stamp=self._stamp,
            summary=summary,
            shards=sizes,
            reading=self._reading,
        )
        _write(self._made / MANIFEST, **made.model_dump())
        if self._stored and self._stored.reader_version != READER_VERSION:
            self._set_aside(self._stored.reader_version, sorted(sizes | self._stored.shards))
        discard(self._shards)
        publish(self._made, self._shards)
        discard(self._work)

    def _set_aside(self, reader_version: int, names: list[str]) -> None:
        """A run elsewhere may have begun on the shards of an earlier reader, so they stay if the new ones differ."""
        if filecmp.cmpfiles(self._shards, self._made, names, shallow=False)[0] != names:
            kept = self.folder / f".shards-{reader_version}"
            discard(kept)
            self._shards.rename(kept)
            log.warning("The shards of an earlier release differ. A run that began on them takes --data_path=%s", kept)

    def _shard(self, number: int) -> Path:
        return self._made / f"{number:07}.arrow"


def _migrated(manifest: Manifest) -> Manifest:
    """The first reader hashed its settings in another way. A resume compares them with config.yaml in any case."""
    if manifest.reader_version == 1:
        manifest.recipe.pop("settings", None)
    return manifest


def _write(path: Path, **content: Any) -> None:
    record = {"format_version": FORMAT_VERSION, **content}
    write_json(path, record | {"checksum": digest(record)})


def _read(path: Path) -> dict[str, Any]:
    """Nothing for a record that is missing or damaged. Those of the first reader have no checksum."""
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
