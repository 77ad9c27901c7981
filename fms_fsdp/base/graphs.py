"""Captured passes on a cache: CUDA graphs on a GPU, and recordings on a CPU. A pass over a few tokens is a thousand
small operations, and starting them one by one takes longer than running them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from fms_fsdp.base.cache import KVCache
from fms_fsdp.base.trace import FINAL
from fms_fsdp.cpu.recording import Recording
from fms_fsdp.fast_paths import report_failure

States = dict[int, Tensor]
Replay = Callable[[], None]
# With more tokens in a row, a pass reads a prompt, whose shape will not come again.
MOST_TOKENS = 64


@dataclass(frozen=True)
class _Captured:
    replay: Replay
    inputs: list[Tensor]
    outputs: States


class Graphs(ABC):
    """A graph holds the addresses of a cache's tensors, so each cache keeps its own."""

    name: str
    plain_runs: int  # of a shape, before it is captured
    failed = False

    @abstractmethod
    def _record(self, work: Callable[[], States]) -> tuple[Replay, States]: ...

    def run(self, forward: Callable[..., States], cache: KVCache, layers: tuple[int, ...], *inputs: Tensor) -> States:
        """`forward(*inputs)`"""
        key = frozenset({*layers, FINAL}), *(tensor.shape for tensor in inputs)
        if cache.graphs.get(key) == self.plain_runs and not self.failed:
            try:
                cache.graphs[key] = self._capture(forward, cache, inputs)
            except RuntimeError as failure:
                report_failure(self.name, failure)
                self.failed = True
        if not isinstance(captured := cache.graphs.get(key, 0), _Captured):
            cache.graphs[key] = captured + 1
            return forward(*inputs)
        for fixed, new in zip(captured.inputs, (cache.slots, *inputs)):
            fixed.copy_(new)
        captured.replay()
        return {layer: states.clone() for layer, states in captured.outputs.items()}

    def _capture(self, forward: Callable[..., States], cache: KVCache, inputs: Sequence[Tensor]) -> _Captured:
        fixed = [tensor.clone() for tensor in (cache.slots, *inputs)]
        cache.slots = fixed[0]
        replay, outputs = self._record(partial(forward, *fixed[1:]))
        return _Captured(replay, fixed, outputs)


class CpuGraphs(Graphs):
    name = "Replaying a recorded pass"
    plain_runs = 4  # recording takes as long as several passes, which only a shape that keeps coming repays

    def _record(self, work: Callable[[], States]) -> tuple[Replay, States]:
        recording = Recording()
        return recording.replay, recording.record(work)


class CudaGraphs(Graphs):
    """They share one pool of memory."""

    name = "Replaying a CUDA graph"
    plain_runs = 1  # which prepares its kernels

    def __init__(self) -> None:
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


@contextmanager
def forbidding_waits() -> Iterator[None]:
    """A pass that waits for the device cannot be captured. This tells so without the harm of a failed capture."""
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
