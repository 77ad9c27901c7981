"""The KV cache of a batch that decodes: a pool of pages, of which each row holds as many as it uses."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fms_fsdp.arithmetic import ceil_div, round_up
from fms_fsdp.backends.devices import upload
from fms_fsdp.backends.plain import Pages
from fms_fsdp.base.models.cache import KVCache


class PagedCache(KVCache):
    """A layer's pool is [pages, heads, slots of a page, size]. Page 0 takes what idle rows write.

    Where attention `reads_pages` it is given the pool. Otherwise each layer's pages are first gathered into rows, which
    any model's own attention takes. Either way masks are in a row's own positions. Only whole `bucket`s of slots are
    read, of the pool or of the rows, so that few shapes are captured.
    """

    def __init__(self, pages: Pages, reads_pages: bool, bucket: int, dtype: torch.dtype | None = None) -> None:
        super().__init__(0, dtype=dtype)
        self.pages, self.reads_pages, self._bucket = pages, reads_pages, ceil_div(bucket, pages.slots)
        self._graphs: dict[int, dict[Any, Any]] = defaultdict(dict)
        self._lines: tuple[Tensor, int, Tensor] | None = None

    def arrange(self, rows: Sequence[Sequence[int]]) -> None:
        """These are the rows' pages from now on. Captured passes hold the tables, so those are changed in place."""
        pages = self.pages
        table, places = np.zeros(pages.table.shape, np.int64), np.full(len(pages.places), -1)
        for row, held in enumerate(rows):
            table[row, : len(held)] = held
        places[table.flatten()], places[0] = np.arange(table.size), -1
        for fixed, values in (pages.table, table), (pages.places, places):
            fixed.copy_(upload(torch.from_numpy(values), fixed.device))
        pages.used = min(round_up(int(table.max()) + 1, self._bucket), len(places))
        width = table.shape[1] if self.reads_pages else round_up(max(map(len, rows), default=1), self._bucket)
        self.length = min(width, table.shape[1]) * pages.slots
        self.graphs = self._graphs[pages.used * self.reads_pages]

    @property
    def positions(self) -> Tensor:
        return torch.arange(self.length, device=self.slots.device)[None]

    def extend(self, positions: Tensor) -> None:
        size, self._positions = self.pages.slots, positions
        self.slots = self.pages.table.gather(1, positions // size) * size + positions % size

    def over_span(self, visible: Tensor | None) -> Tensor:
        return self.positions <= self._positions[..., None]

    def write(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        self._store(layer, keys, values)
        if self.reads_pages:
            return self.layers[layer]
        table = self.pages.table[: len(keys), None, : self.length // self.pages.slots]
        all_keys, all_values = (
            pool[table, torch.arange(pool.shape[1], device=pool.device)[:, None]].flatten(2, 3)
            for pool in self.layers[layer]
        )
        return all_keys, all_values

    def put(self, stretches: Sequence[tuple[Sequence[int], int, int]], saved: Any) -> None:
        """What a cache of one row `saved` fills these pages from a start to a stop each: in turn, or in copies."""
        size = self.pages.slots
        slots = [(np.array(pages)[:, None] * size + np.arange(size)).ravel()[a:b] for pages, a, b in stretches]
        positions, layers = saved
        self.slots = upload(torch.from_numpy(np.concatenate(slots)), positions.device).view(-1, positions.shape[1])
        for layer, pair in layers.items():
            self._store(layer, *(half.expand(len(self.slots), -1, -1, -1) for half in pair))

    def _store(self, layer: int, *pair: Tensor) -> None:
        if layer not in self.layers:  # zeros, since a page's empty slots are read, and a mask does not hide a NaN
            shapes = ((len(self.pages.places), new.shape[1], self.pages.slots, new.shape[3]) for new in pair)
            keys, values = (pair[0].new_zeros(shape, dtype=self._dtype or pair[0].dtype) for shape in shapes)
            self.layers[layer] = keys, values
        for pool, new in zip(self.layers[layer], pair):
            lines = self._lines_of(self.slots, pool.shape[1])
            pool.view(-1, pool.shape[3]).index_copy_(0, lines, new.to(pool.dtype).reshape(-1, pool.shape[3]))

    def _lines_of(self, slots: Tensor, heads: int) -> Tensor:
        """Where each row's, head's and token's vector lies in a pool. Most layers have the same."""
        if not (self._lines and self._lines[0] is slots and self._lines[1] == heads):
            size, each = self.pages.slots, torch.arange(heads, device=slots.device)[:, None]
            self._lines = (
                slots,
                heads,
                ((slots[:, None] // size * heads + each) * size + slots[:, None] % size).flatten(),
            )
        return self._lines[2]
