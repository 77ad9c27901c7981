"""The memory that the base model's work takes. Generation sizes its batches by this, and so do the estimates."""

from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from fms_fsdp.arithmetic import ceil_div, round_up
from fms_fsdp.backends import backend_of
from fms_fsdp.base.models.architecture import LayerCache, layer_caches, suits_fast_path

# Tokens in a forward pass, which bounds the activations: in the prefill of generation, and of packed rows.
PREFILL_TOKENS = 4096
READ_TOKENS = 16384
# A batch of generation may take this share of the free memory.
FREE_SHARE = 0.8


def generation_budget(device: torch.device, free: float) -> float:
    return min(backend_of(device).generation_bytes, FREE_SHARE * free)


@dataclass(frozen=True)
class Footprint:
    """In bytes, on one rank. Rows are those that a tensor-parallel group pools."""

    config: Any
    dtype: torch.dtype
    device: torch.device
    tp_size: int = 1
    fast_path: bool | None = None  # None: forecast from the config

    def states(self, tokens: float, layers: int) -> float:
        return tokens * layers * self.config.hidden_size * self.dtype.itemsize

    def activations(self, tokens: int) -> float:
        """Of the widest moment of a pass, which is inside the feed-forward layer."""
        width = self.config.hidden_size
        units = getattr(self.config, "intermediate_size", None)
        units = units if isinstance(units, int) else 4 * width
        return tokens * (4 * width + 3 * units / self.tp_size) * self.dtype.itemsize

    def cache(self, rows: int, length: int) -> float:
        fast = suits_fast_path(self.config) if self.fast_path is None else self.fast_path
        bucket = backend_of(self.device).cache_bucket
        slots = [round_up(length, bucket) if fast else min(length, layer.window) for layer in self._layers]
        keys_and_values = sum(n * layer.per_token + length * layer.compressed for n, layer in zip(slots, self._layers))
        return rows * (keys_and_values * self.dtype.itemsize + 4 * sum(layer.per_row for layer in self._layers))

    @cached_property
    def _layers(self) -> list[LayerCache]:
        return layer_caches(self.config, self.tp_size)

    def reading(self, tokens: int, longest: int, layers: int) -> float:
        """Of so many tokens, with the longest chat among them. Beside the trace that comes of it."""
        backend = backend_of(self.device)
        at_once = min(tokens, READ_TOKENS if backend.has_flash_attention else backend.prefill_tokens)
        mask = backend.prefill_tokens * longest * (2 + self.dtype.itemsize)
        return self.activations(at_once) + self.states(at_once, layers) + self.cache(1, longest) + mask

    def generating(self, rows: int, length: int, layers: int) -> float:
        """Beside the trace that comes of it."""
        tokens = min(rows * length, max(PREFILL_TOKENS, rows))
        prefill = self.activations(tokens) + self.states(tokens, layers) + tokens * length * (2 + self.dtype.itemsize)
        return self.cache(rows, length) + max(prefill, rows * self.config.vocab_size * (8 + self.dtype.itemsize))

    def rows_that_fit(self, rows: int, length: int, layers: int, budget: float) -> int:
        """How many of these rows to generate at once, in batches of one size. One, even if that does not fit."""
        most = bisect_right(range(1, rows + 1), budget, key=lambda size: self.generating(size, length, layers))
        return ceil_div(rows, ceil_div(rows, max(most, 1)))


def rows_per_read(length: int) -> int:
    return max(READ_TOKENS // length, 1)
