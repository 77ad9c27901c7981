"""Where a run's hidden states wait to be trained on, and how many fit there."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from speculator.training.plan.estimate import Estimate

# Unless --trace_gb says otherwise, the run folder takes no more than this.
DISK_BYTES = 20e9
# Of what is free. The rest is for checkpoints, for fragmentation, and for other programs.
DISK_SHARE, DEVICE_SHARE, HOST_SHARE = 0.8, 0.9, 0.5
# A step waits for states that come from the host, so a GPU's buffer grows there only to so many tokens.
ENOUGH_TOKENS = 2**20


@dataclass(frozen=True)
class Room:
    """In bytes. The disk is all ranks', and the memory each one's."""

    disk: float
    device: float
    host: float
    ranks: int
    limit: float  # of them all

    @classmethod
    def beside(cls, estimate: Estimate, free_disk: float, host: float) -> Self:
        """What the run's other work leaves, where a rank may use so much of the `host`'s memory."""
        limit, own_memory = estimate.config.trace_gb, estimate.backend.has_own_memory
        device = max(DEVICE_SHARE * estimate.capacity - estimate.peak(), 0) * own_memory
        host = HOST_SHARE * max(host - (estimate.held_on_host if own_memory else estimate.peak()), 0)
        disk = min(DISK_BYTES if limit is None else limit * 1e9, free_disk)
        return cls(disk, device, host, estimate.world.size, float("inf") if limit is None else limit * 1e9)

    def choose(self, tokens: float, token_bytes: float) -> tuple[bool, float]:
        """Whether a run that may come to so many tokens keeps their states on disk, and how many it holds at once.

        On disk they outlast the run, and any number of ranks reads them alike. So memory is only for more than that.
        """
        each = max(self.device, min(self.device + self.host, ENOUGH_TOKENS * token_bytes))
        memory = min(each * self.ranks, self.limit)
        on_disk = self.disk >= min(tokens * token_bytes, memory)
        return on_disk, (self.disk if on_disk else memory) / token_bytes


def free_disk(folder: Path) -> float:
    """The bytes that a folder of shards may come to. It need not be there yet."""
    held = sum(path.stat().st_size for path in folder.glob("*.arrow"))
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    return held + DISK_SHARE * shutil.disk_usage(existing).free


def token_bytes(estimate: Estimate, layers: int) -> int:
    """States are kept in bfloat16."""
    return 2 * layers * estimate.model.hidden_size
