"""Measuring a run, and keeping its reports."""

import json
import logging
import re
import resource
import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from fms_fsdp.folders import replace_text
from fms_fsdp.mesh import World

log = logging.getLogger(__name__)
FORMAT_VERSION = 1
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
    """Seconds spent in each named part of the work. On a GPU they are measured by events, so nothing waits for it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._seconds: dict[str, float] = defaultdict(float)
        self._pending: deque[tuple[str, Any, Any]] = deque()

    @contextmanager
    def __call__(self, part: str) -> Iterator[None]:
        start = self._moment()
        yield
        self._pending.append((part, start, self._moment()))
        self._collect(wait=False)

    @property
    def seconds(self) -> dict[str, float]:
        self._collect(wait=True)
        return self._seconds

    def _moment(self) -> Any:
        if self.device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def _collect(self, wait: bool) -> None:
        while self._pending and (wait or self.device.type != "cuda" or self._pending[0][2].query()):
            part, start, end = self._pending.popleft()
            if self.device.type == "cuda":
                end.synchronize()
            self._seconds[part] += start.elapsed_time(end) / 1000 if self.device.type == "cuda" else end - start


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
    """The device's rated speed, or for an unlisted one the speed of a large matrix product."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    if rated := PEAK_FLOPS.get(re.sub(r"^[A-Za-z]+ |[ -](\d+GB|HBM\w+|SXM\d*)\b", "", name)):
        return rated
    size = 8192 if device.type == "cuda" else 768
    matrix, seconds = torch.ones(size, size, device=device, dtype=dtype), []
    for _ in range(3):
        start = now(device)
        matrix @ matrix
        seconds.append(now(device) - start)
    return 2 * size**3 / min(seconds)


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """The sound lines of a metrics file. A kill can leave the last one unfinished."""
    *lines, _ = path.read_bytes().split(b"\n") if path.exists() else [b""]
    reports = {number: _report(line) for number, line in enumerate(lines, 1) if line.strip()}
    if damaged := [number for number, report in reports.items() if not report]:
        log.warning("Line %d of %s is damaged, and is left out. Training does not depend on it.", damaged[0], path)
    return [report for report in reports.values() if report]


def _report(line: bytes) -> dict[str, Any]:
    try:
        report = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return report if isinstance(report, dict) and isinstance(report.get("step"), int) else {}


class MetricsFile:
    """One line of JSON for a step. Opening it drops the lines of steps that a resume will take again."""

    def __init__(self, path: Path, step: int) -> None:
        self.path = path
        replace_text(path, "".join(json.dumps(line) + "\n" for line in read_metrics(path) if line["step"] <= step))

    def append(self, line: dict[str, Any]) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({**line, "format_version": FORMAT_VERSION}) + "\n")
