"""NVIDIA's GPUs."""

import copy
from collections.abc import Callable, Sequence
from functools import cache, partial
from inspect import signature
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fms_fsdp.arithmetic import round_up
from fms_fsdp.backends.fast_paths import agrees
from fms_fsdp.backends.graphs import Graphs, Replay, States
from fms_fsdp.backends.plain import Linear, Plain

# With fewer rows than this, a forward pass takes the time to read the weights, and dropping more gains nothing.
FEWEST_ROWS = 64
# A pool is read in so many sizes at most, which differ by so many slots at least.
POOL_SIZES, POOL_STEP = 8, 2**15


class Cuda(Plain):
    label = "GPU"
    collectives = "cpu:gloo,cuda:nccl"
    has_own_memory = True
    is_compute_bound = False
    is_asynchronous = True
    has_flash_attention = True
    compiles_base_model = True

    runtime_bytes = 1.5e9  # the context, and the collectives' buffers
    held_states_bytes = 8e9

    matmul_share, flops_per_byte = 0.44, 200.0

    matmul_rows = 4096
    elementwise_block = 2**31
    loss_copies = 6
    attention_queries = 4096
    drops_hidden_keys = False  # finding them would be a host sync
    few_queries = 64
    overlapped_tokens = 4096

    prefill_tokens = 4096
    prefix_cache_bytes = 4e9
    generation_bytes = 32e9
    most_rows = 512
    page_slots = 128
    finish_interval = 16
    lockstep_interval = 8
    cache_bucket = 256
    draft_cache_bucket = 512
    tree_sizes = (0, 15, 47)

    def describe(self, device: torch.device) -> str:
        return torch.cuda.get_device_name(device)

    def packs(self, dtype: torch.dtype) -> bool:
        return False

    def fused_layers(self, model: nn.Module) -> dict[nn.Module, Linear]:
        """torch's own RMS norm is one kernel, where transformers' is eight."""
        return {norm: partial(_rms_norm, norm, eps) for norm in model.modules() if (eps := _eps_of_rms_norm(norm))}

    def attention(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
        heads, tokens = query.shape[1:3]
        if tokens > 1 and (mask is None or tokens > self.few_queries):
            if heads > key.shape[1]:  # the fused kernels take either a mask or grouped heads
                key, value = (half.repeat_interleave(heads // half.shape[1], dim=1) for half in (key, value))
        elif _bmm_agrees(query.device, query.dtype):
            return _bmm_attention(query, key.to(query.dtype), value.to(query.dtype), mask, scale)
        return super().attention(query, key, value, mask, scale)

    def product(self, first: Tensor, second: Tensor) -> Tensor:
        return torch.bmm(first, second, torch.float32)

    def pool_bucket(self, slots: int) -> int:
        return max(slots // POOL_SIZES, POOL_STEP)

    def captures_experts(self, device: torch.device, dtype: torch.dtype) -> bool:
        """Only Hopper and Blackwell have a grouped matmul that needs no host sync."""
        return dtype == torch.bfloat16 and torch.cuda.get_device_capability(device)[0] in (9, 10)

    def batch_rows(self, living: int, is_captured: bool) -> int:
        return round_up(living, FEWEST_ROWS)

    def capture(self, name: str) -> Graphs:
        return CudaGraphs(name)


class CudaGraphs(Graphs):
    """They share one pool of memory."""

    plain_runs = 1  # which prepares its kernels

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._stream, self._pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        self._latest: torch.cuda.CUDAGraph | None = None  # torch frees a pool that no graph uses

    def _record(self, work: Callable[[], States]) -> tuple[Replay, States]:
        graph = torch.cuda.CUDAGraph()
        # Not `torch.cuda.graph`, which syncs the host and empties the allocator's cache.
        with torch.cuda.stream(self._stream):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                outputs = work()
            finally:
                graph.capture_end()
        self._latest = graph
        return graph.replay, outputs

    def _try(self, work: Callable[[Graphs], Sequence[Tensor]]) -> Sequence[Tensor]:
        """A pass with a host sync cannot be captured. This tells so without the harm of a failed capture."""
        before = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            return work(self)
        finally:
            torch.cuda.set_sync_debug_mode(before)


def _bmm_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """The fused kernels give each head's few queries to one multiprocessor, which then reads a long cache alone."""
    rows, heads, tokens, width = query.shape
    stacked = query.reshape(rows * key.shape[1], -1, width)  # query heads that share a key head, as more queries
    scores = torch.bmm(stacked, key.flatten(0, 1).mT, torch.float32).view(rows, heads, tokens, -1)
    weights = (scores * scale if mask is None else torch.add(mask, scores, alpha=scale)).softmax(-1)
    output = weights.to(value.dtype).view(*stacked.shape[:2], -1) @ value.flatten(0, 1)
    return output.view(rows, heads, tokens, -1).transpose(1, 2).contiguous()


@cache
def _bmm_agrees(device: torch.device, dtype: torch.dtype) -> bool:
    random = torch.Generator().manual_seed(0)
    shapes = (2, 4, 3, 16), (2, 2, 8, 16), (2, 2, 8, 16), (2, 1, 3, 8)
    query, key, value, mask = (torch.randn(shape, generator=random).to(device, dtype) for shape in shapes)
    inputs = query, key, value, mask, 0.3
    return agrees("bmm attention", lambda: [_bmm_attention(*inputs)], lambda: [Plain().attention(*inputs)])


def _rms_norm(module: Any, eps: float, states: Tensor) -> Tensor:
    if states.dtype != module.weight.dtype:  # models differ in which of the two the result has
        return type(module).forward(module, states)
    return F.rms_norm(states, module.weight.shape, module.weight, eps)


def _eps_of_rms_norm(module: Any) -> float | None:
    """None unless it computes the plain formula. Some norms add 1 to their weight, work in groups or take a gate."""
    eps = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
    if not (
        "RMSNorm" in type(module).__name__
        and isinstance(eps, float)
        and "forward" not in vars(module)
        and [name for name, _ in (*module.named_parameters(), *module.named_buffers())] == ["weight"]
        and module.weight.ndim == len(signature(module.forward).parameters) == 1
    ):
        return None
    # A twin with its own weights, since the real ones may be sharded. The states are so small that `eps` matters.
    weight, noise = torch.randn(2, len(module.weight), generator=torch.Generator(), device="cpu")
    states = noise[None, None] * eps**0.5
    twin = copy.copy(module)
    twin._parameters = {"weight": weight}
    is_plain = torch.allclose(twin.forward(states), F.rms_norm(states, weight.shape, weight, eps), atol=1e-5)
    return eps if is_plain else None
