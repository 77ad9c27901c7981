"""How long a run's work takes, from its arithmetic and the bytes that it reads. In a run, the clock corrects this."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch

from fms_fsdp.backends import backend_of
from fms_fsdp.backends.timing import peak_flops
from fms_fsdp.base.models.architecture import expert_share
from fms_fsdp.optim.muon import flops_per_weight, muon_parameters
from speculator.drafters import FAMILIES, family_of
from speculator.drafters.interface import Drafter
from speculator.training.objective.sampled_softmax import USUAL_SAMPLE, is_worth_sampling
from speculator.training.plan.course import Costs
from speculator.training.plan.estimate import Estimate
from speculator.training.plan.recipes import muon_rows
from speculator.training.traces.sources import prompts_per_row

# A chat of the model's own is taken to have so many tokens that are no targets.
PROMPT_TOKENS = 64
# An answer is taken to use this share of its limit, or to have so many tokens.
ANSWER_SHARE, REASONING_TOKENS = 0.7, 2000
INT8_GAIN = 4
# However small the model, the host takes so long to start a decoding pass, and a step.
LEAST_PASS, LEAST_STEP = 0.002, 0.01


@dataclass(frozen=True)
class Rates:
    """What one rank reaches, each second."""

    flops: float  # in a training step or a prefill
    bandwidth: float  # bytes of weights and cache, in decoding

    @classmethod
    def of(cls, device: torch.device, dtype: torch.dtype) -> Self:
        backend, peak = backend_of(device), peak_flops(device, dtype)
        # A CPU's share is that of float32. Sixteen bits make its matmuls several times as fast, but nothing else.
        plain = peak_flops(device, torch.float32) if backend.is_compute_bound and dtype != torch.float32 else peak
        flops = 1 / (1 / peak + (1 / backend.matmul_share - 1) / plain)
        return cls(flops, flops / backend.flops_per_byte)


# Measured with Llama 3.1 8B's shape: 44% of the rated arithmetic, and 52% of a copy's bandwidth.
H200 = Rates(0.44 * 989e12, 0.52 * 4.2e12)


def flops_per_target(drafter: Drafter, vocabulary: int | None = None) -> float:
    """The arithmetic of the drafter's matmuls, attention aside, forward and backward."""
    # A table with a row for each token is looked up, or is the head, which is counted apart.
    tables = drafter.shape.vocab_size, drafter.shape.draft_vocab_size
    body = sum(parameter.numel() for parameter in drafter.parameters() if len(parameter) not in tables)
    body -= drafter.idle_parameters
    with torch.device("meta"):  # a sharded drafter's weights may be touched only inside its pass
        head = FAMILIES[family_of(drafter)](drafter.shape).heads()[0]
    return 6 * body + (6 if head.requires_grad else 4) * head[:vocabulary].numel()


@dataclass(frozen=True)
class Forecast:
    """Times are in seconds, on one rank."""

    estimate: Estimate
    drafter: Drafter
    rates: Rates
    in_8_bits: bool = False  # the model, while it generates the corpus

    @cached_property
    def row_length(self) -> int:
        """Of the stream."""
        return min(self.estimate.config.seq_length + self.drafter.shape.depth + 1, self.estimate.context_length)

    @property
    def step_targets(self) -> int:
        return self.estimate.config.global_batch_size * self.row_length

    @property
    def answer_tokens(self) -> float:
        return min(ANSWER_SHARE * self.estimate.config.answer_length, REASONING_TOKENS)

    @property
    def chat_tokens(self) -> float:
        return PROMPT_TOKENS + self.answer_tokens

    def prefill(self, tokens: float, in_8_bits: bool = False) -> float:
        return 2 * self.estimate.active * tokens / self.rates.flops / (INT8_GAIN if in_8_bits else 1)

    def decoding_pass(self, rows: int, slots: float, in_8_bits: bool = False) -> float:
        """Of a batch that reads so many slots of its cache. Under tensor parallelism both are the group's."""
        estimate, share = self.estimate, expert_share(self.estimate.model)
        idle = (estimate.in_blocks - estimate.active) * (1 - share) ** (rows - 1)  # experts that no row takes
        weights = (estimate.in_blocks - idle) / estimate.config.tp_size + estimate.in_head
        flops = 2 * rows * (estimate.active / estimate.config.tp_size + estimate.in_head)
        read = weights * estimate.dtype.itemsize + estimate.footprint.cache(1, int(slots))
        seconds = flops / self.rates.flops + read / self.rates.bandwidth
        return max(seconds / (INT8_GAIN if in_8_bits else 1), LEAST_PASS)

    def step(self, targets: float) -> float:
        config, drafter = self.estimate.config, self.drafter
        is_sampled = config.sampled_softmax and is_worth_sampling(drafter.shape.draft_vocab_size)
        first, *later = drafter.anchor_shares(drafter.trained_depths)
        drafts = targets * (first + sum(later) / config.unroll_interval)
        by_muon = muon_parameters(drafter) if config.optimizer == "muon" else ()
        matrices = (weight for name, weight in drafter.named_parameters() if name in by_muon)
        muon = sum(weight.numel() * flops_per_weight(weight, muon_rows(config)) for weight in matrices)
        flops = drafts * flops_per_target(drafter, USUAL_SAMPLE if is_sampled else None) + muon
        return max(flops / self.rates.flops, LEAST_STEP)

    def validation_steps(self, targets: int) -> float:
        """As many take as long as a validation, which drafts to the full depth everywhere, from the whole head."""
        seconds = targets * self.drafter.shape.depth * flops_per_target(self.drafter) / 2 / self.rates.flops
        return seconds / self.step(self._share * self.row_length)

    def stage2_step(self, prompt_tokens: float) -> float:
        """With prompts of this mean length."""
        config, estimate = self.estimate.config, self.estimate
        rows, new = min(config.batch_size, self._share) * prompts_per_row(config), config.stage2_seq_length
        pooled = rows * config.tp_size
        generating = new * self.decoding_pass(pooled, pooled * (prompt_tokens + new / 2))
        return estimate.parts * (self.prefill(rows * prompt_tokens) + generating) + self.step(
            estimate.parts * rows * new
        )

    def costs(self, generates: bool, prefilled_share: float = 1, online: bool = False) -> Costs:
        """Stage 2's is left for when its prompts are known."""
        estimate, targets = self.estimate, self._share * self.row_length
        token = self.prefill(prefilled_share)
        if generates:
            length = int(self.chat_tokens)
            rows, _ = estimate.batch(estimate.config.generation_batch_size, length, length)
            token = self.decoding_pass(rows, rows * length * 2 / 3, self.in_8_bits) * estimate.config.tp_size / rows
        return Costs(token / estimate.world.size, {1: self.step(targets) + online * self.prefill(targets), 2: 0})

    @property
    def _share(self) -> int:
        return self.estimate.config.global_batch_size // self.estimate.world.size
