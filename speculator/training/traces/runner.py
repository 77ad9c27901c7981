"""What runs the base model's blocks for a training run."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Protocol

import torch

from fms_fsdp.backends.devices import free_memory
from fms_fsdp.backends.timing import seconds_for
from fms_fsdp.base.generation import Request, Turn, generate, largest, rows_at_once
from fms_fsdp.base.models.footprint import generation_budget
from fms_fsdp.base.models.interface import BaseModel
from fms_fsdp.base.stored_traces import read_rows
from fms_fsdp.base.trace import FINAL, Trace
from fms_fsdp.data.stream.packing import Row
from fms_fsdp.errors import UserError

TIMED_TOKENS = 8
# Of the time that a shard takes, the share that full passes would. Rows idle at its end, and it must be stored.
FULL_PASSES_SHARE = 0.75


class RunnerError(UserError):
    """Raised on all ranks together, so that they can still save a checkpoint."""


class Runner(Protocol):
    """All ranks make the same calls in the same order, each with its own rows or requests.

    `then` yields those of the next calls. A server starts on them, so that it does not wait while the drafter trains.
    """

    # Whether `generate` gets its states for nothing, and not by reading the text afterwards.
    generates_states: bool
    # Whether the states are computed in this process, by the model and in the precision that the run loaded.
    reads_locally: bool

    def start(self) -> None:
        """Load or check whatever later calls need, so that they neither fail late nor count its time."""

    def check(self, layers: Iterable[int]) -> None:
        """Refuse, before any long work, if it cannot give this model's states at these layers."""
        return None

    def check_lengths(self, read: int, generated: int) -> None:
        """Refuse, before any long work, if it cannot read or generate documents of these lengths."""
        return None

    def gives(self, layers: Iterable[int]) -> bool:
        """False for a server that extracts the hidden states of other layers."""
        return True

    def read(self, rows: Sequence[Row], layers: Iterable[int], then: Iterable[Row] = ()) -> Trace:
        """The trace of packed rows."""

    def generate(
        self, requests: Sequence[Request], layers: Iterable[int], top_k: int, then: Iterable[Request] = ()
    ) -> Trace:
        """Row `i` is request `i` as document 0, then padding as document 1. With no `layers`, states may be missing."""

    def generation_rate(self, rows: int, length: int, top_k: int) -> float:
        """Tokens a second over all ranks, when each generates this many rows of this length."""

    @property
    def flops_per_token(self) -> float:
        """The arithmetic of matmuls, attention aside, that a token costs this job's devices."""


class LocalRunner(Runner):
    """The model in this process, loaded when it is first needed."""

    generates_states = reads_locally = True

    def __init__(self, load: Callable[[], BaseModel]) -> None:
        self._load = load

    @cached_property
    def model(self) -> BaseModel:
        return self._load()

    def start(self) -> None:
        self.model  # noqa: B018

    def read(self, rows: Sequence[Row], layers: Iterable[int], then: Iterable[Row] = ()) -> Trace:
        return read_rows(self.model, rows, layers)

    def generate(
        self, requests: Sequence[Request], layers: Iterable[int], top_k: int, then: Iterable[Request] = ()
    ) -> Trace:
        return generate(self.model, requests, layers, top_k)

    def generation_rate(self, rows: int, length: int, top_k: int) -> float:
        """From a pass halfway through the rows."""
        model, layout = self.model, self.model.layout
        budget = generation_budget(model.device, free_memory(model.device, layout.world.ranks_per_node))
        rows = min(layout.world.gather(model.footprint.rows_that_fit(rows * layout.tp_size, length, 1, budget)))
        if not model.fast_path:  # its cache can be neither repeated nor rewound
            requests = [Request([Turn([0], TIMED_TOKENS)], [row]) for row in range(max(rows // layout.tp_size, 1))]
            seconds = seconds_for(lambda: self.generate(requests, (), top_k), layout.world, 1)
            return len(requests) * layout.world.size * TIMED_TOKENS / seconds
        half, rows = length // 2, rows_at_once(model, rows)
        cache = model.new_cache(half + 1, rows)
        model.run(torch.zeros(1, half).long(), torch.arange(half)[None], None, cache)
        cache.repeat(rows)

        def one_token() -> None:
            states = model.run(torch.zeros(rows, 1).long(), torch.full((rows, 1), half), None, cache)
            largest(model.logits(states[FINAL])[:, 0], top_k)
            cache.keep_slots(half, [])

        for _ in range(model.graphs.plain_runs if model.graphs else 0):
            one_token()
        seconds = seconds_for(one_token, layout.world, 5) / FULL_PASSES_SHARE
        return rows * layout.world.size / layout.tp_size / seconds

    @property
    def flops_per_token(self) -> float:
        return 2 * self.model.active_parameters
