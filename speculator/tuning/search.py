"""Which setting to try next. Each trial costs a start of the engine, so there is time for a dozen or two."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from speculator.engines.interface import Knobs
from speculator.engines.served import NGRAM, Draft

GAIN = 1.01  # less is noise, and the simpler setting stays
# What better settings might add to a candidate that has had one trial. It falls with each further one. Lookup
# drafts seldom, so it starts near the plain server's speed and stays there.
PROMISE, PROMISE_OF_LOOKUP = 0.5, 0.1


@dataclass
class Climb:
    """One candidate's search: both ways along each knob in turn while that gains, and again until none does."""

    first: Draft
    knobs: Knobs
    speedups: dict[Draft, float] = field(default_factory=dict)  # the caller fills this in; 0 for a failure

    def __post_init__(self) -> None:
        self._steps = self._climb()
        self.next: Draft | None = next(self._steps)

    def record(self, speedup: float) -> None:
        assert self.next is not None
        self.speedups[self.next], self.next = speedup, None
        with suppress(StopIteration):
            self.next = next(self._steps)

    @property
    def promise(self) -> float:
        gain = PROMISE_OF_LOOKUP if self.first.method == NGRAM else PROMISE
        return max(self.speedups.values()) * (1 + gain / len(self.speedups)) if self.speedups else float("inf")

    def _climb(self) -> Iterator[Draft]:
        yield self.first
        best, earlier = self.first, None
        while self.speedups[best] and best != earlier:
            earlier = best
            for name, values in self.knobs.items():
                place = values.index(getattr(best, name))
                upward = yield from self._along(best, name, values[place + 1 :])
                # Also if that gained: a kernel's tiles make the cost of a pass rise in jumps.
                downward = yield from self._along(best, name, values[:place][::-1])
                best = max(upward, downward, key=self.speedups.__getitem__)

    def _along(self, best: Draft, name: str, values: Sequence[object]) -> Generator[Draft, None, Draft]:
        for value in values:
            draft = replace(best, **{name: value})  # type: ignore[arg-type]
            if draft not in self.speedups:
                yield draft
            if self.speedups[draft] < GAIN * self.speedups[best]:
                break
            best = draft
        return best


def most_promising(climbs: Sequence[Climb]) -> int | None:
    """Its index. Those with no trial yet come first, in their order."""
    going = [number for number, climb in enumerate(climbs) if climb.next]
    return max(going, key=lambda number: climbs[number].promise, default=None)
