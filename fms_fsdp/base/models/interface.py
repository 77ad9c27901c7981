"""The interface that every backend of the frozen model gives."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fms_fsdp.backends.devices import upload
from fms_fsdp.backends.fast_paths import agrees
from fms_fsdp.backends.flash import PackedRows, sample_rows, suits_flash
from fms_fsdp.backends.graphs import MOST_TOKENS, CpuGraphs, CudaGraphs, Graphs
from fms_fsdp.backends.x86.cache_attention import BLOCK
from fms_fsdp.base.models.architecture import active_parameters
from fms_fsdp.base.models.cache import KVCache
from fms_fsdp.base.models.description import BaseDescription
from fms_fsdp.base.models.footprint import CACHE_BUCKET, READ_TOKENS, SLICE_TOKENS, Footprint, rows_per_read
from fms_fsdp.base.parallel.lockstep import Lockstep
from fms_fsdp.base.taps import Tap, tapping
from fms_fsdp.base.trace import FINAL, Trace, positions_in_documents
from fms_fsdp.mesh import World

# Slots that hold most answers with their prompts, so that one cache and its captured passes serve them all.
ROOMY_CACHE = 1024


@dataclass(frozen=True)
class Layout:
    """How the model lies over the ranks, which decides what they must do together."""

    world: World
    # Its passes hold collectives: all ranks make the same number of them.
    lockstep: bool = False
    # Runs of this many consecutive ranks each hold one model between them, and must feed it the same input.
    tp_size: int = 1
    # Its blocks wait on the host, and come to the device for each pass.
    offloaded: bool = False


class BaseModel(BaseDescription, ABC):
    """A frozen causal model. A backend sets the attributes and implements `_forward`."""

    module: nn.Module
    blocks: Sequence[nn.Module]
    layout: Layout
    # It runs on our static cache, and takes packed rows, shared prefixes and trees.
    fast_path: bool = True
    # Rejected drafts can be taken back out of its cache.
    rolls_back: bool = True
    # Its attention runs on our CPU kernel.
    skips_hidden_slots: bool = False
    _cache_dtype: torch.dtype | None = None  # that kernel reads a cache of any precision
    _spare_cache: KVCache | None = None
    _lockstep: Lockstep | None = None

    @abstractmethod
    def _forward(self, tokens: Tensor, positions: Tensor, visible: Tensor | None, cache: KVCache | None) -> Tensor:
        """The final hidden states. The cache has already claimed the slots that this pass writes."""

    def _forward_packed(self, tokens: Tensor, positions: Tensor, rows: PackedRows) -> Tensor:
        """The same for packed rows. A backend that can hand `rows` to the flash kernel needs no mask."""
        return self._forward(tokens, positions, rows.mask, None)

    def fuse(self, compiling: bool) -> None:
        """Run a GPU's passes in fewer kernels, as far as the backend can. It may move weights, and compile."""

    def in_8_bits(self) -> "BaseModel":
        """A twin that is quicker on a CPU's batch and not exact, or the model itself where the backend has none."""
        return self

    def new_cache(self, capacity: int, rows: int = 1) -> KVCache:
        """A few rows' cache is soon read, so it takes larger buckets, which makes for fewer shapes."""
        together = len(self.blocks) if rows == 1 else 1
        if self.skips_hidden_slots:  # then an empty slot costs nothing but its memory
            slots = -(-max(capacity, min(ROOMY_CACHE, self.context_length) * (rows == 1)) // BLOCK) * BLOCK
            return KVCache(slots, slots, together, self._cache_dtype)
        bucket = CACHE_BUCKET[self.device.type]
        return KVCache(capacity, 2 * bucket if rows < 8 and bucket > 1 else bucket, together)

    @contextmanager
    def borrowed_cache(self, capacity: int) -> Iterator[KVCache]:
        """For one row. A cache with captured passes is kept, so that the next borrower need not capture them again."""
        cache, self._spare_cache = self._spare_cache, None
        if cache is None or cache.capacity < capacity:
            cache = self.new_cache(capacity)
        yield cache
        if getattr(cache, "graphs", None):
            cache.keep_slots(0, [])
            self._spare_cache = cache

    @property
    def footprint(self) -> Footprint:
        return Footprint(self.config, self.embedding.dtype, self.device, self.layout.tp_size, self.fast_path)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(hidden)

    def stock_generate(
        self, prompt: list[int], max_new_tokens: int, temperature: float, top_p: float = 1, top_k: int = 0
    ) -> list[int] | None:
        """The new tokens from transformers' own `generate`, or None where this backend or layout has none."""
        return None

    @property
    def active_parameters(self) -> float:
        """Those of the blocks that a token passes through, over all ranks."""
        return self.layout.tp_size * active_parameters(self.config, self.blocks)

    def share_weights(self, description: BaseDescription) -> None:
        """Use the embedding and head that were loaded for this model's description, and free its own."""
        for own, loaded in (self.embedding, description.embedding), (self.head.weight, description.head.weight):
            whole = [p for p in self.module.parameters() if type(p) is nn.Parameter and p.device == own.device]
            for tensor in [p for p in whole if p.is_set_to(own)]:
                tensor.data = loaded
        self.embedding, self.head = description.embedding, description.head

    def inference_mode(self) -> Any:
        """A decorator for many small passes. Inference mode spares much overhead, but sharded models fail in it."""
        return torch.no_grad() if self.layout.lockstep else torch.inference_mode()

    @contextmanager
    def in_step(self, passes_per_round: int = 1) -> Iterator[None]:
        """For work in which ranks make different numbers of passes. A tensor-parallel group's never do."""
        if self._lockstep or not self.layout.lockstep or self.layout.tp_size > 1:
            yield
            return
        self._lockstep = lockstep = Lockstep(self.layout.world, self._empty_pass, passes_per_round)
        try:
            yield
        finally:
            self._lockstep = None
        lockstep.finish()

    @torch.no_grad()
    def _empty_pass(self) -> None:
        token = torch.zeros(1, 1, dtype=torch.long, device=self.device)
        self._forward(token, token, None, None)

    @torch.no_grad()
    def run(
        self,
        tokens: Tensor,
        positions: Tensor,
        visible: Tensor | PackedRows | None = None,
        cache: KVCache | None = None,
        layers: Iterable[int] = (),
    ) -> dict[int, Tensor]:
        """One pass: the hidden states at FINAL and at `layers`.

        `visible` is [rows, queries, keys], over the cached slots and then the new ones. None stands for a plain
        causal pass, and is allowed for a first pass or for a single token.
        """
        layers, tokens, positions = tuple(layers), upload(tokens, self.device), upload(positions, self.device)
        if isinstance(visible, Tensor):
            visible = upload(visible, self.device)
        if cache is None:
            return self._tapped(None, layers, tokens, positions, visible)
        assert not isinstance(visible, PackedRows)
        captures = cache.length and tokens.shape[1] <= MOST_TOKENS
        return self._cached_pass(self.graphs if captures else None, cache, layers, tokens, positions, visible)

    def _cached_pass(
        self,
        replaying: Graphs | None,
        cache: KVCache,
        layers: tuple[int, ...],
        tokens: Tensor,
        positions: Tensor,
        visible: Tensor | None,
    ) -> dict[int, Tensor]:
        cache.extend(positions)
        visible = _over_span(visible, cache)
        if replaying is None or visible is None:
            return self._tapped(cache, layers, tokens, positions, visible)

        def forward(slots: Tensor, *inputs: Tensor) -> dict[int, Tensor]:
            cache.slots = slots
            return self._tapped(cache, layers, *inputs)

        return replaying.run(
            forward, cache.graphs, frozenset({*layers, FINAL}), cache.slots, tokens, positions, visible
        )

    def _tapped(
        self,
        cache: KVCache | None,
        layers: tuple[int, ...],
        tokens: Tensor,
        positions: Tensor,
        visible: Tensor | PackedRows | None,
    ) -> dict[int, Tensor]:
        if self._lockstep:
            self._lockstep.before_pass()
        with tapping({layer: Tap(self.blocks[layer], input=True) for layer in layers if layer != FINAL}) as states:
            if isinstance(visible, PackedRows):
                states[FINAL] = self._forward_packed(tokens, positions, visible)
            else:
                states[FINAL] = self._forward(tokens, positions, visible, cache)
        return states

    def read(self, tokens: Tensor, documents: Tensor, mask: Tensor, layers: Iterable[int] = ()) -> Trace:
        """The trace of packed rows, of which a few are read at a time. No document sees another."""
        layers, size, flash = tuple(layers), rows_per_read(tokens.shape[1]), self._reads_by_flash
        states: dict[int, Tensor] = {}
        for span in (slice(start, start + size) for start in range(0, len(tokens), size)):
            rows, packed = (
                PackedRows(documents[span], self.device),
                bool((documents[span] != documents[span, :1]).any()),
            )
            visible = None if not packed else rows if flash else rows.mask
            for layer, seen in self.run(
                tokens[span], positions_in_documents(rows.documents), visible, None, layers
            ).items():
                if layer not in states:
                    states[layer] = seen if size >= len(tokens) else seen.new_empty(len(tokens), *seen.shape[1:])
                if states[layer] is not seen:
                    states[layer][span] = seen
        return Trace(tokens, documents, mask, states)

    @property
    def longest_read(self) -> int:
        """The longest row that `read` should be given: without the flash kernel, it costs the square of its length."""
        return READ_TOKENS if self._reads_by_flash else SLICE_TOKENS[self.device.type]

    @property
    def continues_cache(self) -> bool:
        """Whether a text that is run in parts gets the states of one pass over it all."""
        return True

    @cached_property
    def _reads_by_flash(self) -> bool:
        if not suits_flash(self.device, self.embedding.dtype):
            return False
        rows = sample_rows(self.device)
        tokens = torch.randint(len(self.embedding), rows.documents.shape, generator=torch.Generator().manual_seed(0))

        def read(visible: Tensor | PackedRows) -> list[Tensor]:
            return [self.run(tokens, positions_in_documents(rows.documents), visible)[FINAL]]

        return agrees("Flash attention in the base model", lambda: read(rows), lambda: read(rows.mask))

    @cached_property
    def graphs(self) -> Graphs | None:
        """What captures its passes, if anything. Checked on tokens and slots other than those of the captured pass."""
        if self.layout.lockstep or self.layout.offloaded or not self.fast_path:
            return None
        cuda = self.device.type == "cuda"
        if not (cuda or self.skips_hidden_slots):
            return None
        replaying = CudaGraphs("Replaying a CUDA graph") if cuda else CpuGraphs("Replaying a recorded pass")
        shape = replaying.plain_runs + 3, 2, 1
        tokens = upload(torch.randint(len(self.embedding), shape, generator=torch.Generator()), self.device)

        def decode(how: Graphs | None) -> list[Tensor]:
            cache, positions = self.new_cache(len(tokens), 2), torch.zeros_like(tokens[0])
            return [
                self._cached_pass(how, cache, (), new, positions + at, None)[FINAL] for at, new in enumerate(tokens)
            ]

        return replaying.checked(decode)


def _over_span(visible: Tensor | None, cache: KVCache) -> Tensor | None:
    """The mask, widened to hide the empty slots of the cache's last bucket."""
    if getattr(cache, "bucket", 1) == 1:
        return visible
    if visible is None:
        return (torch.arange(cache.span, device=cache.slots.device) <= cache.slots[:, None])[None]
    return F.pad(visible, (0, cache.span - visible.shape[2]))
