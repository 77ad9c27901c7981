"""Requests from outside to checkpoint or to stop, taken up at a step that all ranks agree on."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

import torch

from fms_fsdp.mesh import World

STOP_SIGNALS = signal.SIGTERM, signal.SIGUSR1, signal.SIGINT


class Stopped(Exception):
    """The run was asked to stop, and has saved what it had."""


@dataclass
class Requests:
    flag_file: Path
    world: World
    signalled: bool = False

    def poll(self) -> tuple[bool, bool]:
        """Whether to checkpoint now, and whether to stop after it. All ranks call this together."""
        asked = self.world.leader and self.flag_file.exists() and self.flag_file.read_bytes().strip() == b"1"
        if asked:
            self.flag_file.unlink()
        save, stop = self.world.sum(torch.tensor([asked, self.signalled], dtype=torch.int32)).tolist()
        return bool(save or stop), bool(stop)


@contextmanager
def listening(flag_file: Path, world: World) -> Iterator[Requests]:
    requests = Requests(flag_file, world)

    def note(number: int, frame: FrameType | None) -> None:
        requests.signalled = True

    previous = {number: signal.signal(number, note) for number in STOP_SIGNALS}
    try:
        yield requests
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
