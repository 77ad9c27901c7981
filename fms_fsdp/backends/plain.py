"""Plain torch on a CPU, which every other backend builds on."""

import platform
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fms_fsdp.arithmetic import round_up
from fms_fsdp.backends.devices import fast_dtype
from fms_fsdp.backends.graphs import Graphs

Linear = Callable[[Tensor], Tensor]


@dataclass
class Pages:
    """Which pages of a KV cache's pool each row of a batch holds."""

    slots: int  # in a page
    table: Tensor  # [rows, pages of a row]
    places: Tensor  # [pages]: each one's place in the flattened table, or -1 if no row holds it
    used: int = 0  # no row holds a page from this one on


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

    # For forecasts: a step's share of a large matmul's speed, and its arithmetic while decoding reads a byte.
    matmul_share, flops_per_byte = 0.6, 4.0

    # A matmul needs so many rows to run at full speed.
    matmul_rows = 1024
    # Elementwise work goes in blocks of so many numbers, which stay in the cache.
    elementwise_block = 2**19
    # Tensors the size of a matmul's result that a loss on it holds at once.
    loss_copies = 2
    # Under a mask, attention takes so many queries at a time.
    attention_queries = 128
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
    generation_bytes = 6e9
    # A decoding pass is as quick for each row on so many as on more, and a smaller batch is full for longer.
    most_rows = 64
    # Slots in a page of a batch's KV cache.
    page_slots = 32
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

    def paged_attention(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float, pages: Pages
    ) -> Tensor:
        """For one token in each row, on a pool that is [pages, heads, slots, width]. The mask is in a row's positions.

        Every page meets the query of the row that holds it, and one softmax then spans a row's pages. So the shapes
        depend on no row's length.
        """
        rows, heads, _, width = query.shape
        key, value, places = (x[: pages.used] for x in (key.to(query.dtype), value.to(query.dtype), pages.places))
        owners = places // pages.table.shape[1] % rows
        mask = F.pad(mask.reshape(-1, pages.slots), (0, 0, 0, 1), value=torch.finfo(mask.dtype).min)[places, None]
        stacked = query[owners].reshape(len(key) * key.shape[1], -1, width)  # heads that share a key, as more queries
        scores = torch.add(mask, self.product(stacked, key.flatten(0, 1).mT).view(len(key), heads, -1), alpha=scale)
        by_row, index = scores.new_zeros(rows, heads), owners[:, None].expand(-1, heads)
        peaks = by_row.scatter_reduce(0, index, scores.amax(-1), "amax", include_self=False)
        weights = (scores - peaks[owners, :, None]).exp()
        weights = weights / by_row.index_add(0, owners, weights.sum(-1))[owners, :, None]
        parts = (weights.to(value.dtype).view(*stacked.shape[:2], -1) @ value.flatten(0, 1)).view(len(key), heads, -1)
        output = scores.new_zeros(rows, *parts.shape[1:]).index_add_(0, owners, parts.float())
        return output.to(query.dtype)[:, None]

    def product(self, first: Tensor, second: Tensor) -> Tensor:
        """Of two batches of matrices, in float32."""
        return first.float() @ second.float()

    def pool_bucket(self, slots: int) -> int:
        """Of a pool of so many slots, `paged_attention` reads a multiple of this many."""
        return 1

    def captures_experts(self, device: torch.device, dtype: torch.dtype) -> bool:
        """Whether a captured pass through a mixture of experts costs no more than an eager one."""
        return True

    def capture(self, name: str) -> Graphs | None:
        """What replays forward passes with no Python in between, if anything. `name` begins its warnings."""
        return None

    def batch_rows(self, living: int, is_captured: bool) -> int:
        """Each size of batch is captured anew, so it has some idle rows."""
        return round_up(living, 8) if is_captured else living
