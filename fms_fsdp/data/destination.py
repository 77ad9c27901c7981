"""The folder that `prepare` fills. Work goes on under a hidden name, and one rename makes it the `shards` folder."""

import dataclasses
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from fms_fsdp.data.shards import Document, write_shard
from fms_fsdp.data.sources import MANIFEST
from fms_fsdp.data.summary import Summary
from fms_fsdp.errors import UserError
from fms_fsdp.folders import flush, read_json, write_json

FORMAT_VERSION = 1


class Destination:
    def __init__(self, folder: Path):
        self._folder, self._shards = folder, folder / "shards"
        self._work, self._discarded = folder / ".unfinished", folder / ".discarded"
        self._lock = FileLock(folder / ".prepare.lock")

    def claim(self) -> None:
        """Waits for any other `prepare` into this folder."""
        own = {self._work.name, self._discarded.name, Path(self._lock.lock_file).name}
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            if {path.name for path in self._folder.iterdir()} - own and not (self._shards / MANIFEST).exists():
                raise UserError(f"{self._folder} holds files that `prepare` did not make. Name a new or empty folder.")
            self._lock.acquire()
        except OSError as error:
            raise UserError(f"{self._folder} cannot be written to ({error.strerror}). Name another folder.") from None

    def release(self) -> None:
        self._lock.release()

    def finished(self, recipe: dict[str, Any]) -> Summary | None:
        """The summary of shards already made by this recipe, if they are all still there."""
        stored = _read(self._shards / MANIFEST)
        if not stored or stored.get("shards") != _sizes(self._shards):
            return None
        summary = Summary.from_json(stored["summary"] | {"reused": True})
        # Which model would answer does not matter to data that needed no answers.
        ignored = {} if summary.answered else {"answerer": None}
        return summary if stored["recipe"] | ignored == recipe | ignored else None

    def resume(self, recipe: dict[str, Any]) -> dict[int, Summary]:
        """The chunks that an interrupted run of this recipe finished."""
        if _read(self._work / "recipe.json").get("recipe") != recipe:
            self._discard(self._work)
            self._work.mkdir()
            _write(self._work / "recipe.json", recipe=recipe)
        stored = {int(path.stem): _read(path) for path in self._work.glob("[0-9]*.json")}
        return {number: Summary.from_json(chunk["summary"]) for number, chunk in stored.items() if chunk}

    def store(self, number: int, documents: Sequence[Document], identity: dict[str, str], summary: Summary) -> None:
        if documents:
            first = documents[0]
            if any("mask" in document for document in documents):
                first = {"mask": np.ones(len(first["tokens"]), bool)} | first
            write_shard(self._work / f"{number:07}.arrow", [first, *documents[1:]], identity)
        _write(self._work / f"{number:07}.json", summary=dataclasses.asdict(summary))

    def publish(self, recipe: dict[str, Any], summary: Summary) -> None:
        _write(self._work / MANIFEST, recipe=recipe, summary=dataclasses.asdict(summary), shards=_sizes(self._work))
        self._discard(self._shards)
        self._work.rename(self._shards)
        flush(self._folder)
        for path in self._shards.iterdir():
            if path.suffix != ".arrow" and path.name != MANIFEST:
                path.unlink()

    def _discard(self, folder: Path) -> None:
        # Renamed first, so that a kill cannot leave some of the shards looking like all of them.
        shutil.rmtree(self._discarded, ignore_errors=True)
        with suppress(FileNotFoundError):
            folder.rename(self._discarded)
        shutil.rmtree(self._discarded, ignore_errors=True)


def _sizes(folder: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in sorted(folder.glob("*.arrow"))}


def _write(path: Path, **content: Any) -> None:
    write_json(path, {"format_version": FORMAT_VERSION, **content})


def _read(path: Path) -> dict[str, Any]:
    """Nothing for a record that is missing, damaged or of another version: its work is then done again."""
    try:
        stored = read_json(path)
    except UserError:
        return {}
    return stored if stored.get("format_version") == FORMAT_VERSION else {}
