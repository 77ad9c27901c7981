"""The fast path: a static KV cache under our masks, and so packed rows, shared prefixes, trees and captured passes."""

from abc import abstractmethod
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fms_fsdp.arithmetic import round_up
from fms_fsdp.backends import backend_of
from fms_fsdp.backends.devices import upload
from fms_fsdp.backends.fast_paths import agrees
from fms_fsdp.backends.flash import PackedRows, suits_flash
from fms_fsdp.backends.graphs import Graphs
from fms_fsdp.base.models.cache import KVCache
from fms_fsdp.base.models.footprint import READ_TOKENS, rows_per_read
from fms_fsdp.base.models.interface import BaseModel, States
from fms_fsdp.base.trace import FINAL, Trace, positions_in_documents

Visible = Tensor | PackedRows | None
# With more tokens in a row, a forward pass is a prefill, whose shape will not come again.
MOST_CAPTURED_TOKENS = 64
# Slots that hold most answers with their prompts, so that one cache and its captured passes serve them all.
ROOMY_CACHE = 1024


def additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """[rows, queries, keys] as the mask that attention takes, which is added to the scores of all heads."""
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min)[:, None]


@torch.compiler.disable
def attention(
    _module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    packed_rows: PackedRows | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """The backend's, as transformers calls an attention function."""
    scale = scaling or query.shape[3] ** -0.5
    if packed_rows is not None:
        return packed_rows.attend(query, key, value, scale, sliding_window), None
    return backend_of(query.device).attention(query, key, value, attention_mask, scale), None


class FastPathModel(BaseModel):
    fast_path = True
    continues_cache = True
    skips_hidden_slots = False  # its attention does, so an empty slot costs nothing but its memory

    @abstractmethod
    def _forward(self, tokens: Tensor, positions: Tensor, visible: Visible, cache: KVCache | None) -> Tensor:
        """The final hidden states. The cache has already claimed the slots that this pass writes."""

    def new_cache(self, capacity: int, rows: int = 1) -> KVCache:
        together = len(self.blocks) if rows == 1 else 1
        if self.skips_hidden_slots:
            roomy = min(ROOMY_CACHE, self.context_length) if rows == 1 else 0
            slots = round_up(max(capacity, roomy), self.backend.slot_block)
            return KVCache(slots, slots, together, self._cache_dtype)
        # A few rows' cache is soon read, so it takes larger buckets, which makes for fewer shapes.
        bucket = self.backend.cache_bucket
        return KVCache(capacity, 2 * bucket if rows < 8 and bucket > 1 else bucket, together)

    @torch.no_grad()
    def run(
        self,
        tokens: Tensor,
        positions: Tensor,
        visible: Visible = None,
        cache: KVCache | None = None,
        layers: Iterable[int] = (),
    ) -> States:
        tokens, positions = upload(tokens, self.device), upload(positions, self.device)
        if isinstance(visible, Tensor):
            visible = upload(visible, self.device)
        if cache is None:
            return self._eager_pass(None, tuple(layers), tokens, positions, visible)
        assert not isinstance(visible, PackedRows)
        graphs = self.graphs if cache.length and tokens.shape[1] <= MOST_CAPTURED_TOKENS else None
        return self._cached_pass(graphs, cache, tuple(layers), tokens, positions, visible)

    def _cached_pass(
        self,
        graphs: Graphs | None,
        cache: KVCache,
        layers: tuple[int, ...],
        tokens: Tensor,
        positions: Tensor,
        visible: Tensor | None,
    ) -> States:
        cache.extend(positions)
        visible = cache.over_span(visible)
        if graphs is None or visible is None:
            return self._eager_pass(cache, layers, tokens, positions, visible)

        def forward(slots: Tensor, *inputs: Tensor) -> States:
            cache.slots = slots
            return self._eager_pass(cache, layers, *inputs)

        return graphs.run(forward, cache.graphs, frozenset({*layers, FINAL}), cache.slots, tokens, positions, visible)

    def _eager_pass(
        self, cache: KVCache | None, layers: tuple[int, ...], tokens: Tensor, positions: Tensor, visible: Visible
    ) -> States:
        with self._passing(layers) as states:
            states[FINAL] = self._forward(tokens, positions, visible, cache)
        return states

    def read(self, tokens: Tensor, documents: Tensor, mask: Tensor, layers: Iterable[int] = ()) -> Trace:
        layers, size = tuple(layers), rows_per_read(tokens.shape[1])
        if len(tokens) <= size:
            return Trace(tokens, documents, mask, self._read_at_once(tokens, documents, layers))
        states = self._blank_states(layers, *tokens.shape)
        for rows in (slice(start, start + size) for start in range(0, len(tokens), size)):
            for layer, seen in self._read_at_once(tokens[rows], documents[rows], layers).items():
                states[layer][rows] = seen
        return Trace(tokens, documents, mask, states)

    def _read_at_once(self, tokens: Tensor, documents: Tensor, layers: tuple[int, ...]) -> States:
        rows = PackedRows(documents, self.device)
        has_flash = self._has_flash  # asked in any case, since its check is a pass that all ranks must make
        visible: Visible = None
        if (documents != documents[:, :1]).any():
            visible = rows if has_flash else rows.mask
        return self.run(tokens, positions_in_documents(documents), visible, None, layers)

    @property
    def longest_read(self) -> int:
        return READ_TOKENS if self._has_flash else self.backend.prefill_tokens

    @cached_property
    def _has_flash(self) -> bool:
        if not suits_flash(self.device, self.embedding.dtype):
            return False
        tokens, documents = self._sample()
        rows = PackedRows(documents, self.device)

        def read(visible: Visible) -> list[Tensor]:
            return [self.run(tokens, positions_in_documents(documents), visible)[FINAL]]

        return agrees("Flash attention in the base model", lambda: read(rows), lambda: read(rows.mask))

    @cached_property
    def graphs(self) -> Graphs | None:  # type: ignore[override]
        """Checked on tokens and slots other than those of the captured pass."""
        has_few_shapes = self.skips_hidden_slots or self.backend.cache_bucket > 1
        graphs = self.backend.capture("Replaying a captured pass") if has_few_shapes and self.layout.is_whole else None
        if graphs is None:
            return None
        steps = upload(self._sample()[0][:, : graphs.plain_runs + 3], self.device).split(1, dim=1)

        def decode(how: Graphs | None) -> list[Tensor]:
            cache, start = self.new_cache(len(steps), 2), torch.zeros_like(steps[0])
            return [self._cached_pass(how, cache, (), new, start + at, None)[FINAL] for at, new in enumerate(steps)]

        return graphs.checked(decode)
