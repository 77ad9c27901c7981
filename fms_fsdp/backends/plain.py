"""Plain torch on a CPU, which every other backend builds on."""

import platform
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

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
    # Slots of the KV cache that attention reads together; see KVCache.
    cache_bucket = 1
    # The same for a drafter's cache, whose steps are captured for each bucket.
    draft_cache_bucket = 128
    # Verification is timed, and captured, for trees of so many draft tokens.
    tree_sizes: tuple[int, ...] = (0, 3, 5, 7, 11, 17, 23)

    def describe(self, device: torch.device) -> str:
        return f"{torch.get_num_threads()} {platform.machine()} CPU threads"

    def packs(self, dtype: torch.dtype) -> bool:
        """Whether `linear` is quicker than torch's layer on weights of this type."""
        is_native = dtype == torch.float32 or (dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported())
        return is_native and torch.backends.mkldnn.is_available()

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

    def attention(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
        """[rows, tokens, heads, width], from tensors that are [rows, heads, tokens or slots, width].

        The mask is added to the scores. None stands for a causal one, on a first pass or for a single token.
        """
        is_causal = mask is None and query.shape[2] > 1
        output = F.scaled_dot_product_attention(
            query, key.to(query), value.to(query), mask, is_causal=is_causal, scale=scale, enable_gqa=True
        )
        return output.transpose(1, 2).contiguous()

    def capture(self, name: str) -> Graphs | None:
        """What replays forward passes with no Python in between, if anything. `name` begins its warnings."""
        return None
