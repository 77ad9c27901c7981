"""Keeping the ranks of a fully sharded model in step, when they have different numbers of passes to make."""

from collections.abc import Callable
from dataclasses import dataclass

from fms_fsdp.mesh import World


@dataclass
class Lockstep:
    """Every pass gathers weights from all ranks, so a rank that has finished makes empty passes until all have."""

    world: World
    empty_pass: Callable[[], object]
    round: int = 1  # the ranks agree to go on after this many passes
    passes: int = 0

    def before_pass(self) -> None:
        if self.passes % self.round == 0:
            self.world.any(True)
        self.passes += 1

    def finish(self) -> None:
        while self.passes % self.round or self.world.any(False):
            self.empty_pass()
            self.passes += 1
