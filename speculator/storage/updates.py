"""What a run keeps of its updates: for each, the logs that it read and how it ended."""

from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from fms_fsdp.data.prepare.destination import read_manifest
from fms_fsdp.errors import UserError
from fms_fsdp.folders import check_version, discard, read_json, write_json
from speculator.storage.run_folder import RunFolder

FORMAT_VERSION = 1
# One that has `won` is being put in place, and is then `served`.
Outcome = Literal["won", "served", "rolled back", "not better", "too little", "junk"]


class Ending(BaseModel, extra="forbid"):
    format_version: int = FORMAT_VERSION
    outcome: Outcome
    reason: str
    date: str = Field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    conversations: int  # that it read
    comparisons: list[dict[str, Any]] = []  # as in an evaluation


@dataclass(frozen=True)
class Update:
    """Number 0 stands for the run's first training."""

    run: RunFolder
    number: int

    @property
    def path(self) -> Path:
        return self.run.updates / f"{self.number:04}"

    @property
    def work(self) -> RunFolder:
        """The run that trains it."""
        return RunFolder(self.path / ".work")

    @property
    def mixture(self) -> Path:
        return self.work.path / "mixture"

    @property
    def prepared(self) -> Path:
        """The logs that it read, as shards."""
        return self.path / "prepared" if self.number else self.run.prepared

    @property
    def conversations(self) -> int:
        return manifest.summary.conversations if (manifest := read_manifest(self.prepared)) else 0

    @property
    def ending(self) -> Ending | None:
        if not self._record.exists():
            return None
        check_version(stored := read_json(self._record), FORMAT_VERSION, self._record)
        try:
            return Ending(**stored)
        except ValidationError:
            raise UserError(f"{self._record} is damaged. Restore it, or move its folder away.") from None

    def end(self, ending: Ending) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        write_json(self._record, ending.model_dump())

    def tidy(self) -> None:
        """Once it has ended. Its hidden states and checkpoints are gigabytes, and there is an update every week."""
        if self.work.metrics.exists():
            self.work.metrics.replace(self.path / self.work.metrics.name)
        discard(self.work.path)

    @property
    def _record(self) -> Path:
        return self.path / "update.json"


def updates_of(run: RunFolder) -> list[Update]:
    """In order, with the first training. The last may be unfinished."""
    numbers = {int(path.name) for path in run.updates.glob("[0-9]*") if path.name.isdecimal()}
    return [Update(run, number) for number in sorted({0, *numbers})]


def endings_of(run: RunFolder) -> dict[int, Ending]:
    return {update.number: ending for update in updates_of(run) if (ending := update.ending)}
