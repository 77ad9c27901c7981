"""One step of training, and one measurement on held-out text."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fms_fsdp.backends.timing import Stopwatch
from fms_fsdp.base.models.description import Head
from fms_fsdp.base.trace import Trace
from fms_fsdp.errors import UserError
from fms_fsdp.mesh import World
from fms_fsdp.optim.replica import Replica
from speculator.drafters.interface import Drafter
from speculator.settings.train import TrainConfig
from speculator.training.objective.alignment import Objective, align, chain_passes
from speculator.training.plan.recipes import muon_rows
from speculator.training.traces.sources import Part


@dataclass(frozen=True)
class StepResult:
    """Of the whole step, over all ranks."""

    loss: float
    loss_by_depth: Tensor
    hits_by_depth: Tensor
    targets_by_depth: Tensor
    tokens: int
    outside_vocabulary: int  # of the first depth's targets
    grad_norm: float


class Trainer:
    def __init__(
        self, drafter: Drafter, head: Head, config: TrainConfig, world: World, token_counts: np.ndarray | None = None
    ) -> None:
        self.world = world
        self.objective = Objective(drafter, head, config, token_counts)
        self.replica = Replica(self.objective, config, self.world, muon_rows(config), drafter.rate_factors)

    def step(
        self, parts: list[Part], learning_rate: float, stopwatch: Stopwatch | None = None, unrolls: bool = True
    ) -> StepResult:
        """Unless it `unrolls`, only the first draft position is trained."""
        stopwatch = stopwatch or Stopwatch(self.world.device)
        batches = [self.objective.align(part.text, part.seeds, part.as_served, unrolls) for part in parts]
        # Dividing by the step's own counts makes the loss the same however its rows are split.
        counts = self.world.sum(torch.stack([batch.valid.sum((0, 1)) for batch in batches]).sum(0))
        sums = torch.zeros(1 + 2 * len(counts), device=self.world.device)
        for part, batch in zip(parts, batches):
            with stopwatch("base"):
                traced = replace(batch, trace=part.traced())
            with stopwatch("drafter"):
                loss, by_depth, hits = self.replica(traced, counts.tolist())
                self.replica.backward(loss, last=batch is batches[-1])
                sums += torch.cat([loss.detach()[None], by_depth.detach(), hits.sum((0, 1))])
            del traced
        with stopwatch("drafter"):  # the one time in a step that the host waits for the device
            sums, norm = torch.cat([sums, self.replica.step(learning_rate)[None]]).cpu().split([len(sums), 1])
        loss, by_depth, hits = self.world.sum(sums).split([1, len(counts), len(counts)])
        own = [[int(batch.trace.mask.sum()), self.objective.outside_vocabulary(batch)] for batch in batches]
        tokens, outside = self.world.sum(torch.tensor(own).sum(0)).tolist()
        if not loss.isfinite():
            _check_states(parts, self.world)
        reported = self.objective.reported(by_depth) if loss.isfinite() else float(loss)
        return StepResult(reported, by_depth, hits, counts, tokens, outside, float(norm))

    @torch.no_grad()
    def validate(self, traces: list[Trace]) -> dict[str, float]:
        """The loss on these traces, and the acceptance length of a chain drafted along their text.

        Every rank is given the same traces.
        """
        batches = [align(trace, self.objective.drafter.shape.depth) for trace in traces]
        counts = torch.stack([batch.valid.sum((0, 1)) for batch in batches]).sum(0)
        loss, tokens, passes = 0.0, 0, 0
        for batch in batches:
            _, by_depth, hits = self.replica(batch, counts.tolist())
            emitted, made = chain_passes(batch, hits)
            loss, tokens, passes = loss + self.objective.reported(by_depth), tokens + emitted, passes + made
        return {"validation_loss": loss, "validation_acceptance_length": tokens / passes} if passes else {}


def _check_states(parts: list[Part], world: World) -> None:
    """No learning rate cures a loss that the base model's own numbers spoil."""
    spoiled = [state.dtype for part in parts for state in part.traced().states.values() if not state.isfinite().all()]
    if dtypes := [dtype for found in world.gather(spoiled) for dtype in found]:
        cure = "Use --base_dtype=bf16 or fp32." if dtypes[0] == torch.float16 else "Check its weights and the data."
        raise UserError(
            f"The base model's hidden states are not finite in {str(dtypes[0]).removeprefix('torch.')}. {cure} "
            "The last checkpoint is intact."
        )
