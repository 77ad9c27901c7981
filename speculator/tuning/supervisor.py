"""A script that runs a command until its own standard input closes, and then ends all that the command started.

The system closes that pipe however its holder dies, so an engine outlives no crash, and not even SIGKILL.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

GRACE_SECONDS = 15


def supervise(command: list[str]) -> int:
    signal.signal(signal.SIGTERM, lambda *_: None)  # a scheduler signals every process, and this one must be the last
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, process_group=0)

    def stop() -> None:
        os.read(sys.stdin.fileno(), 1)
        _signal(child.pid, signal.SIGTERM)  # first, since a container's client passes only that on
        time.sleep(GRACE_SECONDS)
        _signal(child.pid, signal.SIGKILL)

    threading.Thread(target=stop, daemon=True).start()
    status = child.wait()
    # Its workers, which hold their memory until they are gone.
    deadline = time.monotonic() + 1
    while _signal(child.pid, signal.SIGKILL) and time.monotonic() < deadline:
        time.sleep(0.05)
    return status if status >= 0 else 128 - status


def _signal(group: int, number: int) -> bool:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)
        return True
    return False


if __name__ == "__main__":
    sys.exit(supervise(sys.argv[1:]))
