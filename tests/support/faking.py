"""Starting fake_engine.py as the engine, and reading what it noted."""

import json
import shlex
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil


class FakeEngine:
    def __init__(self, folder):
        self.journal = folder / "journal.jsonl"

    def command(self, *flags):
        script = Path(__file__).with_name("fake_engine.py")
        return shlex.join([sys.executable, "-S", str(script), f"--journal={self.journal}", *map(str, flags)])

    def notes(self, key):
        lines = self.journal.read_text().splitlines() if self.journal.exists() else []
        return [note for note in map(json.loads, lines) if key in note]

    def survivors(self, wait=0):
        def is_alive(pid):
            with suppress(psutil.NoSuchProcess):
                return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE

        deadline = time.monotonic() + wait
        started = [note[key] for note in self.notes("worker") for key in ("pid", "worker")]
        assert started
        while any(map(is_alive, started)) and time.monotonic() < deadline:
            time.sleep(0.05)
        return list(filter(is_alive, started))
