"""How many requests a server gets at once. It may have users, so we give way as TCP does: by half, under load."""

import asyncio
import re
import time
from collections import defaultdict, deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from statistics import median

from speculator.server.connection import BUSY, Connection, Transient

# The requests that wait, in the /metrics of vLLM, SGLang and llama.cpp.
QUEUE = re.compile(r"^\w+:(?:num_requests_waiting|num_queue_reqs|requests_deferred)(?:\{.*\})? ([\d.]+)", re.MULTILINE)
FIRST_LIMIT, POLL_SECONDS = 2, 0.5
# A GPU's token takes up to about so many times as long in a full batch as alone. More than that is waiting.
SLOWER, RECENT = 3, 5
# What an answer adds to the limit, once the server has shown where it ends.
GROWTH = 0.1


class Throttle:
    """Used on the connection's event loop alone."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self.limit, self._growth = connection, float(FIRST_LIMIT), 1.0
        self._in_flight, self._last_cut, self._changed = 0, float("-inf"), asyncio.Condition()
        # The seconds for a token, by the kind of request: the latest, and the least of their medians.
        self._recent: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=RECENT))
        self._best: dict[int, float] = {}
        self._queued, self._watching = False, False

    @asynccontextmanager
    async def place(self) -> AsyncIterator[float]:
        """Waits for one, and gives the time at which it came."""
        async with self._changed:
            await self._changed.wait_for(lambda: self._in_flight < int(self.limit))
            self._in_flight += 1
        if not self._watching:
            self._watching = True
            self._connection.submit(self._watch())
        start = time.monotonic()
        try:
            yield start
        except Transient as failure:
            if failure.status in BUSY:
                self._cut(start)
            raise
        finally:
            self._in_flight -= 1
            async with self._changed:
                self._changed.notify_all()

    def answered(self, start: float, read: int, generated: int) -> None:
        """Within `place`. Requests are compared with those that read about as many tokens for each that they write."""
        recent = self._recent[kind := (read // generated).bit_length() // 2]
        recent.append((time.monotonic() - start) / generated)
        best = self._best[kind] = min(self._best.get(kind, float("inf")), median(recent))
        if len(recent) == RECENT and median(recent) > SLOWER * best:
            if self.limit < 2:  # giving way has not helped, so the server has become slower for good
                self._best[kind] *= 1 + GROWTH
            self._cut(start)
        elif self._in_flight >= int(self.limit) and not self._queued:
            self.limit += self._growth

    def _cut(self, start: float) -> None:
        """Only a request that began since the last cut can show that it was not enough."""
        if start > self._last_cut:
            self.limit, self._growth, self._last_cut = max(self.limit / 2, 1), GROWTH, time.monotonic()
            self._recent.clear()

    async def _watch(self) -> None:
        """A queue that is still there at the next look is no mere burst. Runs while any request is in flight."""
        while self._in_flight:
            await asyncio.sleep(POLL_SECONDS)
            waiting = 0.0
            with suppress(Transient, TimeoutError, ValueError):  # a server need not have metrics
                response = await asyncio.wait_for(self._connection.request("/metrics"), self._connection.timeout)
                waiting = sum(map(float, QUEUE.findall(response.text)))
            if waiting and self._queued and self._in_flight <= self.limit + 1:
                self._cut(time.monotonic())
            self._queued = bool(waiting)
        self._watching = self._queued = False
