"""Measuring work on a device: its time, its memory and its share of the rated speed."""

import re
import resource
import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from fms_fsdp.mesh import World

# Dense 16-bit peaks from the makers' data sheets, by the whole name but for maker, memory and socket: an H100 PCIe,
# or a MIG slice, is slower than an H100.
PEAK_FLOPS = {
    "B200": 2250e12,
    "H200": 989e12,
    "H100": 989e12,
    "A100": 312e12,
    "A100 PCIe": 312e12,
    "A100-PCIE": 312e12,
    "L40S": 362e12,
    "L4": 121e12,
}


class Stopwatch:
    """Seconds spent in each named part of the work. On a GPU they are measured by events, with no host sync."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._seconds: dict[str, float] = defaultdict(float)
        self._pending: deque[tuple[str, Any, Any]] = deque()

    @contextmanager
    def __call__(self, part: str) -> Iterator[None]:
        if self.device.type == "cuda":
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            yield
            end.record()
            self._pending.append((part, start, end))
            self._collect(wait=False)
        else:
            began = time.perf_counter()
            yield
            self._seconds[part] += time.perf_counter() - began

    @property
    def seconds(self) -> dict[str, float]:
        self._collect(wait=True)
        return self._seconds

    def _collect(self, wait: bool) -> None:
        while self._pending and (wait or self._pending[0][2].query()):
            part, start, end = self._pending.popleft()
            end.synchronize()
            self._seconds[part] += start.elapsed_time(end) / 1000


def now(device: torch.device) -> float:
    """The time once the device has caught up."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def seconds_for(action: Callable[[], Any], world: World, repeats: int = 3) -> float:
    """The median time of an action on the slowest rank, after one run that warms it up."""
    times = []
    for _ in range(repeats + 1):
        start = now(world.device)
        action()
        times.append(now(world.device) - start)
    return max(world.gather(sorted(times[1:])[repeats // 2]))


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The device's rated speed, or for an unlisted one the speed of a large matmul."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    if rated := PEAK_FLOPS.get(re.sub(r"^[A-Za-z]+ |[ -](\d+GB|HBM\w+|SXM\d*)\b", "", name)):
        return rated
    size = 8192 if device.type == "cuda" else 768
    matrix = torch.ones(size, size, device=device, dtype=dtype)
    seconds = []
    for _ in range(3):
        start = now(device)
        matrix @ matrix
        seconds.append(now(device) - start)
    return 2 * size**3 / min(seconds)
