"""The time that counts against a run's budget."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

from fms_fsdp.mesh import World
from speculator.storage.plan_file import PlanRecord


class Clock:
    """It stands while the model loads, and while a resume repeats what was paid for already."""

    def __init__(self, record: PlanRecord, world: World) -> None:
        self.record, self.world = record, world
        self._since: float | None = None

    @contextmanager
    def running(self, counts: bool = True) -> Iterator[None]:
        before = self._since is not None
        self._switch(counts)
        try:
            yield
        finally:
            self._switch(before)

    def spent(self) -> float:
        """By this rank's own watch."""
        self._switch(self._since is not None)
        return self.record.seconds_spent

    def left(self) -> float:
        """By the first rank's. All ranks call this together."""
        return self.record.minutes * 60 - self.world.from_leader(self.spent())

    def _switch(self, on: bool) -> None:
        moment = monotonic()
        self.record.seconds_spent += 0 if self._since is None else moment - self._since
        self._since = moment if on else None
