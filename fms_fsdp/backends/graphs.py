"""Captured passes on a cache: CUDA graphs on a GPU, and recordings on a CPU. A pass over a few tokens is a thousand
small operations, and starting them one by one takes longer than running them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from fms_fsdp.backends.fast_paths import agrees, report_failure

States = dict[Any, Tensor]
Replay = Callable[[], None]


@dataclass(frozen=True)
class _Captured:
    replay: Replay
    inputs: list[Tensor]
    outputs: States


class Graphs(ABC):
    plain_runs: int  # eager ones of a shape, before it is captured

    def __init__(self, name: str) -> None:
        self.name = name
        self.failed = False

    @abstractmethod
    def _record(self, work: Callable[[], States]) -> tuple[Replay, States]: ...

    def run(self, forward: Callable[..., States], kept: dict[Any, Any], kind: Hashable, *inputs: Tensor) -> States:
        """`forward(*inputs)`. A graph holds the addresses of a cache's tensors, so it is `kept` with that cache, by
        its `kind` and its inputs' shapes."""
        key = kind, *(tensor.shape for tensor in inputs)
        if kept.get(key) == self.plain_runs and not self.failed:
            try:
                fixed = [tensor.clone() for tensor in inputs]
                replay, outputs = self._record(partial(forward, *fixed))
                kept[key] = _Captured(replay, fixed, outputs)
            except RuntimeError as failure:
                report_failure(self.name, failure)
                self.failed = True
        if not isinstance(captured := kept.get(key, 0), _Captured):
            kept[key] = captured + 1
            return forward(*inputs)
        for held, new in zip(captured.inputs, inputs):
            held.copy_(new)
        captured.replay()
        return {name: states.clone() for name, states in captured.outputs.items()}

    def checked(self, work: Callable[["Graphs | None"], Sequence[Tensor]]) -> "Graphs | None":
        """These graphs, if `work` gives the same with them as without."""
        agreed = agrees(self.name, partial(self._try, work), partial(work, None))
        return self if agreed and not self.failed else None

    def _try(self, work: Callable[["Graphs"], Sequence[Tensor]]) -> Sequence[Tensor]:
        return work(self)
