"""The memory that the base model's work takes. Generation sizes its batches by this, and so do the estimates."""

from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from fms_fsdp.arithmetic import ceil_div, round_up
from fms_fsdp.backends import backend_of
from fms_fsdp.base.models.architecture import (
    LayerCache,
    first_number,
    has_fused_attention,
    layer_caches,
    suits_fast_path,
)

# Tokens in a forward pass, which bounds the activations: in the prefill of generation, and of packed rows.
PREFILL_TOKENS = 4096
READ_TOKENS = 16384
# A batch of generation may take this share of the free memory.
FREE_SHARE = 0.8
# What a row's script takes for each token that it may have.
SCRIPT_BYTES = 40


def generation_budget(device: torch.device, free: float) -> float:
    return min(backend_of(device).generation_bytes, FREE_SHARE * free)


@dataclass(frozen=True)
class Footprint:
    """In bytes, on one rank. Rows are those that a tensor-parallel group pools."""

    config: Any
    dtype: torch.dtype
    device: torch.device
    tp_size: int = 1
    # Where these are None, they are forecast from the config.
    fast_path: bool | None = None
    reads_pages: bool | None = None
    cache_dtype: torch.dtype | None = None

    def states(self, tokens: float, layers: int) -> float:
        return tokens * layers * self.config.hidden_size * self.dtype.itemsize

    def activations(self, tokens: int) -> float:
        """Of the widest moment of a pass, which is inside the feed-forward layer."""
        width = self.config.hidden_size
        units = getattr(self.config, "intermediate_size", None)
        units = units if isinstance(units, int) else 4 * width
        return tokens * (4 * width + 3 * units / self.tp_size) * self.dtype.itemsize

    def cache(self, rows: int, length: int) -> float:
        slots = [length if self._is_fast else min(length, layer.window) for layer in self._layers]
        keys_and_values = sum(n * layer.per_token + length * layer.compressed for n, layer in zip(slots, self._layers))
        size = (self.cache_dtype or self.dtype).itemsize
        return rows * (keys_and_values * size + 4 * sum(layer.per_row for layer in self._layers))

    def scores(self, queries: int, keys: int) -> float:
        """A mask, and for a model without fused attention every head's scores, before and after their softmax."""
        heads = 0 if has_fused_attention(self.config) else first_number(self.config, "num_attention_heads")
        return queries * keys * (2 + self.dtype.itemsize + heads / self.tp_size * (4 + 2 * self.dtype.itemsize))

    @cached_property
    def _is_fast(self) -> bool:
        return suits_fast_path(self.config) if self.fast_path is None else self.fast_path

    @cached_property
    def is_paged(self) -> bool:
        if self.reads_pages is not None:
            return self.reads_pages
        is_plain = not first_number(self.config, "kv_lora_rank", "attn_logit_softcapping")
        return self._is_fast and is_plain and has_fused_attention(self.config)

    @cached_property
    def _layers(self) -> list[LayerCache]:
        return layer_caches(self.config, self.tp_size)

    def reading(self, tokens: int, longest: int, layers: int) -> float:
        """Of so many tokens, with the longest chat among them. Beside the trace that comes of it."""
        backend = backend_of(self.device)
        at_once = min(tokens, READ_TOKENS if backend.has_flash_attention else backend.prefill_tokens)
        scores = self.scores(backend.prefill_tokens, longest)
        if not has_fused_attention(self.config):  # packed rows are then read under a mask too
            scores = max(scores, self.scores(at_once, min(tokens, backend.prefill_tokens)))
        return self.activations(at_once) + self.states(at_once, layers) + self.cache(1, longest) + scores

    def generating(self, rows: int, slots: int, longest: int, layers: int) -> float:
        """A batch whose rows have so many slots between them. Beside the texts that have finished."""
        tokens = min(slots, max(PREFILL_TOKENS, rows))
        prefill = self.activations(tokens) + self.states(tokens, layers) + self.scores(tokens, longest)
        prefill += self._is_fast * self.cache(1, tokens + longest)  # on a cache of its own
        sampling = rows * self.config.vocab_size * (8 + self.dtype.itemsize)
        held = self.cache(1, slots) if self._is_fast else self.cache(rows, longest)
        return held + self.states(slots, layers) + rows * longest * SCRIPT_BYTES + max(prefill, sampling)

    def batch(self, rows: int, longest: int, mean: float, layers: int, budget: float) -> tuple[int, int]:
        """The rows and slots of a batch, for requests that may come to such lengths. One, even if it does not fit."""
        page = backend_of(self.device).page_slots if self._is_fast else 1
        rows, one = min(rows, backend_of(self.device).most_rows), round_up(longest, page)
        if not self.is_paged:
            most = bisect_right(range(1, rows + 1), budget, key=lambda n: self.generating(n, n * one, longest, layers))
            rows = ceil_div(rows, ceil_div(rows, max(most, 1)))
            return rows, rows * one
        sizes = range(one, max(int(rows * (mean + page)), one) + 1, page)
        fitting = bisect_right(sizes, budget, key=lambda n: self.generating(min(rows, n // page), n, longest, layers))
        slots = sizes[max(fitting - 1, 0)]
        return min(rows, slots // page), slots


def rows_per_read(length: int) -> int:
    return max(READ_TOKENS // length, 1)
