"""The fast path: a static KV cache under our masks, and so packed rows, shared prefixes, trees and captured passes."""

import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fms_fsdp.arithmetic import ceil_div, round_up
from fms_fsdp.backends import backend_of
from fms_fsdp.backends.devices import upload
from fms_fsdp.backends.fast_paths import agrees
from fms_fsdp.backends.flash import PackedRows, suits_flash
from fms_fsdp.backends.graphs import Graphs
from fms_fsdp.backends.plain import Pages
from fms_fsdp.base.models.architecture import expert_count, first_number
from fms_fsdp.base.models.cache import KVCache
from fms_fsdp.base.models.footprint import READ_TOKENS, rows_per_read
from fms_fsdp.base.models.interface import BaseModel, States
from fms_fsdp.base.models.paged_cache import PagedCache
from fms_fsdp.base.trace import FINAL, Trace, positions_in_documents

Visible = Tensor | PackedRows | None
# With more tokens in a row, a forward pass is a prefill, whose shape will not come again.
MOST_CAPTURED_TOKENS = 64
# Slots that hold most answers with their prompts, so that one cache and its captured passes serve them all.
ROOMY_CACHE = 1024
# A captured pass may copy this much of a layer's experts.
MOST_COPIED_BYTES = 2**28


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
    pages: Pages | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """The backend's, as transformers calls an attention function."""
    scale = scaling or query.shape[3] ** -0.5
    if packed_rows is not None:
        return packed_rows.attend(query, key, value, scale, sliding_window), None
    if pages is not None and attention_mask is not None:
        return backend_of(query.device).paged_attention(query, key, value, attention_mask, scale, pages), None
    return backend_of(query.device).attention(query, key, value, attention_mask, scale), None


def pages_of(cache: KVCache | None) -> Pages | None:
    """What a model passes on to `attention`."""
    return cache.pages if isinstance(cache, PagedCache) and cache.reads_pages else None


class FastPathModel(BaseModel):
    fast_path = True
    continues_cache = True
    skips_hidden_slots = False  # its attention does, so an empty slot costs nothing but its memory
    takes_our_attention = True

    @abstractmethod
    def _forward(self, tokens: Tensor, positions: Tensor, visible: Visible, cache: KVCache | None) -> Tensor:
        """The final hidden states. The cache has already claimed the slots that this pass writes."""

    def new_cache(self, capacity: int) -> KVCache:
        if self.skips_hidden_slots:
            slots = round_up(capacity, self.backend.slot_block)
            return KVCache(slots, slots, len(self.blocks), self._cache_dtype)
        # One row's cache is soon read, so it takes larger buckets, which makes for fewer shapes.
        bucket = self.backend.cache_bucket
        return KVCache(capacity, 2 * bucket if bucket > 1 else bucket, len(self.blocks))

    @contextmanager
    def borrowed_cache(self, capacity: int) -> Iterator[KVCache]:
        roomy = min(ROOMY_CACHE, self.context_length) if self.skips_hidden_slots else 0
        with super().borrowed_cache(max(capacity, roomy)) as cache:
            yield cache

    def new_pool(self, slots: int, rows: int, longest: int, reads_pages: bool | None = None) -> PagedCache:
        """So many slots, for a batch of so many rows."""
        page, reads_pages = self.backend.page_slots, self.reads_pages if reads_pages is None else reads_pages
        shapes = (rows, ceil_div(longest, page)), (slots // page + 1,)
        table, places = (torch.zeros(shape, dtype=torch.long, device=self.device) for shape in shapes)
        bucket = self.backend.pool_bucket(slots) if reads_pages else self.backend.cache_bucket
        if self.skips_hidden_slots:
            return PagedCache(Pages(page, table, places), reads_pages, slots + page, self._cache_dtype)
        return PagedCache(Pages(page, table, places), reads_pages, bucket)

    @cached_property
    def reads_pages(self) -> bool:  # type: ignore[override]
        """Not where the model works on what its cache gives before it attends, as latent attention does."""
        if not self.takes_our_attention or first_number(self.config, "kv_lora_rank"):
            return False
        steps, page = self._sample()[0][:, :3].split(1, dim=1), self.backend.page_slots

        def decode(reads_pages: bool) -> list[Tensor]:
            pool, start = self.new_pool(3 * page, 2, page, reads_pages), torch.zeros(2, 1, dtype=torch.long)
            pool.arrange([[3], [1]])
            passes = ((upload(new, self.device), upload(start + at, self.device)) for at, new in enumerate(steps))
            return [self._cached_pass(None, pool, (), *inputs, None)[FINAL] for inputs in passes]

        with torch.no_grad():
            return agrees("Paged attention", lambda: decode(True), lambda: decode(False))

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
        is_small = tokens.shape[1] <= MOST_CAPTURED_TOKENS and tokens.numel() <= self._most_captured
        return self._cached_pass(
            self.graphs if cache.length and is_small else None, cache, tuple(layers), tokens, positions, visible
        )

    @cached_property
    def _most_captured(self) -> float:
        """Tokens in a pass. Without a grouped matmul, transformers captures a copy of the experts for each token."""
        if not expert_count(self.config) or self.backend.captures_experts(self.device, self.embedding.dtype):
            return math.inf
        return MOST_COPIED_BYTES / (self.active_parameters / len(self.blocks) * self.embedding.element_size())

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
            cache, start = self.new_cache(len(steps)), torch.zeros_like(steps[0])
            return [self._cached_pass(how, cache, (), new, start + at, None)[FINAL] for at, new in enumerate(steps)]

        return graphs.checked(decode)
