"""What runs the base model's blocks for a training run."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Protocol

from fms_fsdp.base.generation import Enough, Finished, Request, generate_each
from fms_fsdp.base.models.interface import BaseModel
from fms_fsdp.base.stored_traces import read_rows
from fms_fsdp.base.trace import Trace
from fms_fsdp.data.stream.packing import Row
from fms_fsdp.errors import UserError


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
        texts: dict[int, Trace] = {}
        self.generate_each(requests, texts.__setitem__, layers, top_k, then)
        return Trace.padded([texts.pop(number) for number in range(len(requests))])

    def generate_each(
        self,
        requests: Sequence[Request],
        finished: Finished,
        layers: Iterable[int],
        top_k: int,
        then: Iterable[Request] = (),
        enough: Enough | None = None,
    ) -> None:
        """Give each text as it is ready, until there is `enough`."""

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

    def generate_each(
        self,
        requests: Sequence[Request],
        finished: Finished,
        layers: Iterable[int],
        top_k: int,
        then: Iterable[Request] = (),
        enough: Enough | None = None,
    ) -> None:
        generate_each(self.model, requests, finished, layers, top_k, enough=enough)

    @property
    def flops_per_token(self) -> float:
        return 2 * self.model.active_parameters
