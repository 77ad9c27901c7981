"""Captured passes on a cache: CUDA graphs on a GPU, and recordings on a CPU. A pass over a few tokens is a thousand
small operations, and starting them one by one takes longer than running them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fms_fsdp.backends.fast_paths import agrees, report_failure
from fms_fsdp.backends.x86.recording import Recording

States = dict[Any, Tensor]
Replay = Callable[[], None]
# With more tokens in a row, a pass reads a prompt, whose shape will not come again.
MOST_TOKENS = 64


@dataclass(frozen=True)
class _Captured:
    replay: Replay
    inputs: list[Tensor]
    outputs: States


class Graphs(ABC):
    plain_runs: int  # of a shape, before it is captured

    def __init__(self, name: str) -> None:
        self.name, self.failed = name, False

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


class CpuGraphs(Graphs):
    plain_runs = 4  # recording takes as long as several passes, which only a shape that keeps coming repays

    def _record(self, work: Callable[[], States]) -> tuple[Replay, States]:
        recording = Recording()
        return recording.replay, recording.record(work)


class CudaGraphs(Graphs):
    """They share one pool of memory."""

    plain_runs = 1  # which prepares its kernels

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._stream, self._pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        self._latest: torch.cuda.CUDAGraph | None = None  # torch frees a pool that no graph uses

    def _record(self, work: Callable[[], States]) -> tuple[Replay, States]:
        graph = torch.cuda.CUDAGraph()
        # Not `torch.cuda.graph`, which waits for the device and empties the allocator's cache.
        with torch.cuda.stream(self._stream):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                outputs = work()
            finally:
                graph.capture_end()
        self._latest = graph
        return graph.replay, outputs

    def _try(self, work: Callable[[Graphs], Sequence[Tensor]]) -> Sequence[Tensor]:
        """A pass that waits for the device cannot be captured. This tells so without the harm of a failed capture."""
        before = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            return work(self)
        finally:
            torch.cuda.set_sync_debug_mode(before)
