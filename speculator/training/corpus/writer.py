"""Having the base model generate its own training corpus."""

import logging
from contextlib import suppress
from functools import partial
from itertools import count, takewhile
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from fms_fsdp.backends.devices import free_memory
from fms_fsdp.backends.x86.linear import BYTES_IN_A_WEIGHT, GROUP
from fms_fsdp.base.generation import Request
from fms_fsdp.base.models.interface import BaseModel
from fms_fsdp.base.trace import FINAL, Trace
from fms_fsdp.errors import UserError
from speculator.drafters import FAMILIES, FROM_SCRATCH
from speculator.settings.drafter import DrafterSettings
from speculator.training.corpus.prompts import TOP_K, CorpusPrompts
from speculator.training.plan import sizing
from speculator.training.traces.runner import LocalRunner, Runner
from speculator.training.traces.store import TraceStore

log = logging.getLogger(__name__)


class CorpusWriter:
    def __init__(self, store: TraceStore, layers: tuple[int, ...]) -> None:
        """`layers` are those that the drafter reads, and FINAL."""
        self.store, self.layers = store, layers
        self.base, self.runner, self.plan = store.base, store.runner, store.plan

    def write(self, folder: Path) -> None:
        runner, config, base = self._writing_runner(), self.plan.config, self.base
        length = min(config.answer_length * 3 // 2, base.context_length)
        if config.corpus_tokens is None:
            rate = partial(runner.generation_rate, config.generation_batch_size, length, TOP_K)
            config = self.plan.resolve(corpus_tokens=sizing.corpus_tokens(self.plan, rate, length))
        tokens = config.corpus_tokens
        assert tokens is not None
        self.plan.check_matches({"corpus_tokens": tokens, "answer_length": config.answer_length})
        prompts = CorpusPrompts(base, config.answer_length, config.seed, config.answer_temperature)
        layers = self._stored_layers(tokens, folder)
        sizes: list[int] = []

        def requests(shard: int) -> list[Request]:
            return [prompts.request(shard, row) for row in range(sizing.shard_rows(self.plan, shard, length))]

        def write_shard(shard: int, missing: int) -> Trace:
            own, world = requests(shard), self.store.world
            first, size = shard - world.rank, fmean(sizes or [len(own) * length])
            following = count(shard + world.size, world.size)
            likely_needed = takewhile(lambda later: (later - first) * size < missing, following)
            then = (request for later in likely_needed for request in requests(later))
            trace = runner.generate(own, layers, TOP_K, then)
            sizes.append(int((trace.documents == 0).sum()))
            return trace

        self.store.fill(
            "Generating the corpus", folder, write_shard, layers, tokens, in_8_bits=bool(config.corpus_int8)
        )
        if sizes:
            runner.generate([], (), TOP_K)  # a server drops what it had started in vain

    def _writing_runner(self) -> Runner:
        """The model in 8 bits, if the run takes it. A run decides once, so that a lost shard is written as it was."""
        plan, exact = self.plan, self.runner
        is_new = not ("corpus_tokens" in plan.record.facts or plan.record.extensions)
        if not isinstance(exact, LocalRunner):
            return exact
        rounded = LocalRunner(lambda: exact.model.in_8_bits())
        if is_new and plan.config.corpus_int8 is None:
            plan.resolve(corpus_int8=plan.budgeted and _has_room(exact.model) and rounded.model is not exact.model)
        elif is_new and plan.config.corpus_int8 and rounded.model is exact.model:
            raise UserError(
                "--corpus_int8 cannot be used with this model here. It needs an unsharded model whose width is a "
                f"multiple of {GROUP}, our CPU kernels, and AVX2 or AVX512-VNNI without AMX. Leave the flag out."
            )
        return rounded if plan.config.corpus_int8 else exact

    def _stored_layers(self, tokens: int, folder: Path) -> tuple[int, ...]:
        """With the layers of every family, one corpus serves them all."""
        choices = filter(
            self.runner.gives, (tuple({*self.layers, *every_family_layers(self.base.config)}), self.layers)
        )
        layers = next((layers for layers in choices if self.store.fits(tokens, layers, folder)), ())
        if not layers:
            log.info(
                "The corpus's hidden states would take %.3g GB, more than --trace_gb or the disk allows. So the base "
                "model runs again in every step.",
                self.store.size(tokens, self.layers) / 1e9,
            )
        return layers


def every_family_layers(config: Any) -> set[int]:
    layers = {FINAL}
    for family in (FAMILIES[name] for name in FROM_SCRATCH):
        with suppress(UserError), torch.device("meta"):  # not every family suits every model
            layers.update(family(family.shape_for(config, DrafterSettings())).aux_layers)
    return layers


def _has_room(model: BaseModel) -> bool:
    """For the weights in 8 bits, beside a whole batch."""
    weights = sum(weight.numel() for weight in model.module.parameters())
    needed = BYTES_IN_A_WEIGHT * weights + model.backend.generation_bytes
    return needed < free_memory(model.device, model.layout.world.ranks_per_node)
