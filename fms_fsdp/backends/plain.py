"""Plain torch on a CPU, which every other backend builds on."""

import platform
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fms_fsdp.arithmetic import round_up
from fms_fsdp.backends.devices import fast_dtype
from fms_fsdp.backends.graphs import Graphs

Linear = Callable[[Tensor], Tensor]


class Plain:
    label = "CPU"
    collectives = "gloo"
    has_own_memory = False  # apart from the host's
    # It does a batch's work no faster than each row's, so small steps suit it.
    is_compute_bound = True
    # It works through a queue, so reading a result is a host sync, and each new shape costs more than a few tokens.
    is_asynchronous = False
    has_flash_attention = False
    compiles_base_model = False

    # The process, once it has imported its libraries.
    runtime_bytes = 0.6e9
    # Hidden states that wait for a later pass may take this much.
    held_states_bytes = 2e9

    # A matmul needs so many rows to run at full speed.
    matmul_rows = 1024
    # Elementwise work goes in blocks of so many numbers, which stay in the cache.
    elementwise_block = 2**19
    # Tensors the size of a matmul's result that a loss on it holds at once.
    loss_copies = 2
    # Under a mask, attention takes so many queries at a time.
    attention_queries = 256
    # Its kernel works through every key, masked or not. So it pays to leave out those that no query sees.
    drops_hidden_keys = True
    # For up to so many queries, the plain formula is sooner done than a fused kernel.
    few_queries = 1
    # A server's text is read so many tokens at a time, while it writes the rest.
    overlapped_tokens = 768

    # A prefill under a mask takes so many tokens in a forward pass.
    prefill_tokens = 1024
    # Shared prefixes are kept up to this size, beside those of the text at hand.
    prefix_cache_bytes = 1e9
    # A batch of generation may take this much.
    generation_bytes = 2e9
    # A captured pass is as quick for each row on so many as on more, and a smaller batch is full for longer.
    captured_rows = 64
    # A decoding pass takes about as long as the prefill of so many tokens.
    decoding_pass_tokens = 8
    # Generation looks for finished rows, and sharded ranks agree to go on, after so many passes. Each is a host sync.
    finish_interval = 1
    lockstep_interval = 1
    # Slots of the KV cache that attention reads together; see KVCache.
    cache_bucket = 1
    # Where it `skips_hidden_slots`, slots and head widths come in multiples of this: whole vectors on any processor.
    slot_block = 16
    # Slots in a bucket of a drafter's cache, whose steps are captured for each bucket.
    draft_cache_bucket = 128
    # Verification is timed, and captured, for trees of so many draft tokens.
    tree_sizes: tuple[int, ...] = (0, 3, 5, 7, 11, 17, 23)

    def describe(self, device: torch.device) -> str:
        return f"{torch.get_num_threads()} {platform.machine()} CPU threads"

    def packs(self, dtype: torch.dtype) -> bool:
        """Whether `linear` is quicker than torch's layer on weights of this type."""
        return dtype in (torch.float32, fast_dtype(torch.device("cpu"))) and torch.backends.mkldnn.is_available()

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        """A frozen linear layer, laid out once for the kernel.

        torch's own repacks the weights on every call with two rows or more, which doubles the cost of verifying a
        draft. Packed once, a few rows cost about as much as one: the time to read the weights.
        """
        if not self.packs(weight.dtype):
            return lambda values: F.linear(values, weight, bias)
        packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), 8)
        return lambda values: torch.ops.mkldnn._linear_pointwise.default(values, packed, bias, "none", [], "")

    def has_int8(self, weight: Tensor) -> bool:
        return False

    def rounded_linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        """In 8 bits where the backend `has_int8`, for work that need not be exact."""
        return self.linear(weight, bias)

    def fused_layers(self, model: nn.Module) -> dict[nn.Module, Linear]:
        """For other layers than the linear ones, what does their work in fewer kernels."""
        return {}

    def skips_hidden_slots(self, head_widths: Iterable[int], dtype: torch.dtype) -> bool:
        """Whether `attention` spends no time on slots that the mask hides, and reads a cache of any precision."""
        return False

    def attention(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
        """[rows, tokens, heads, width], from tensors that are [rows, heads, tokens or slots, width].

        The mask is added to the scores. None stands for a causal one, on a first pass or for a single token.
        """
        is_causal = mask is None and query.shape[2] > 1
        options: dict[str, Any] = {"is_causal": is_causal, "scale": scale, "enable_gqa": query.shape[1] > key.shape[1]}
        output = F.scaled_dot_product_attention(query, key.to(query.dtype), value.to(query.dtype), mask, **options)
        return output.transpose(1, 2).contiguous()

    def capture(self, name: str) -> Graphs | None:
        """What replays forward passes with no Python in between, if anything. `name` begins its warnings."""
        return None

    def shrunk_batch(self, rows: int, living: int, is_captured: bool) -> int:
        """How many of a batch's rows to go on with. Each size is captured anew, so some finished rows stay."""
        return min(rows, round_up(living, 16)) if is_captured else living
