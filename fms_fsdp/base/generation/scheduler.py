"""Which requests are in the batch, and which pages of the KV cache each holds. No tensor is touched here."""

import heapq
from collections import deque
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from fms_fsdp.arithmetic import ceil_div

# A request is let in if all in the batch could then grow by so many tokens, or to their limits.
GROWTH = 512


@dataclass(kw_only=True, eq=False)
class Claim:
    length: int  # in tokens, now
    most: int
    pages: list[int] = field(default_factory=list)
    is_done: bool = False


Running = TypeVar("Running", bound=Claim)


class Scheduler(Generic[Running]):
    """A row takes pages as it grows. If they run out, the latest rows give theirs back and wait to be prefilled again.

    Pages are numbered from 1, and the lowest go first, so that those in use lie close together.
    """

    def __init__(self, rows: int, pages: int, page_slots: int) -> None:
        self.rows, self.pages, self.page_slots = rows, pages, page_slots
        self.running: list[Running] = []
        self._free = list(range(1, pages + 1))

    def arrange(self, waiting: deque[Running], passes: int) -> list[Running]:
        """Make room for so many more passes. Gives the requests that have been let in."""
        for done in (claim for claim in self.running if claim.is_done):
            self._release(done)
        self.running = running = [claim for claim in self.running if not claim.is_done]
        while sum(self._needs(claim, passes) for claim in running) > self.pages:
            self._release(running[-1])
            waiting.appendleft(running.pop())
        before, spare = len(running), self.pages - sum(self._needs(claim, GROWTH) for claim in running)
        while waiting and len(running) < self.rows and (spare := spare - self._needs(waiting[0], GROWTH)) >= 0:
            running.append(waiting.popleft())
        for claim in running:
            claim.pages += [heapq.heappop(self._free) for _ in range(self._needs(claim, passes) - len(claim.pages))]
        return running[before:]

    def _needs(self, claim: Claim, growth: int) -> int:
        return ceil_div(min(claim.length + growth, claim.most), self.page_slots)

    def _release(self, claim: Claim) -> None:
        while claim.pages:
            heapq.heappush(self._free, claim.pages.pop())
