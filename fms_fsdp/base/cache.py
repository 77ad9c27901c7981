"""A static key-value cache, written by slot."""

import torch
from torch import Tensor

from fms_fsdp.base.batch_attention import key_storage


class KVCache:
    """All rows write the same slots. What a slot means, and who sees it, is up to the positions and the mask."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0
        self.positions = torch.empty(0, 0, dtype=torch.long)  # [rows, length], for sliding windows
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}  # keys and values, [rows, heads, capacity, size]

    def extend(self, positions: Tensor) -> None:
        """Claim the slots that the next pass writes."""
        self.positions = torch.cat([self.positions, positions], dim=1) if self.length else positions
        self.length += positions.shape[1]

    def write(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Fill one layer's newest slots, and return all of its keys and values so far."""
        if layer not in self.layers:
            room = values.new_empty(*values.shape[:2], self.capacity, values.shape[3])
            self.layers[layer] = key_storage(keys, self.capacity), room
        all_keys, all_values = self.layers[layer]
        newest = slice(self.length - keys.shape[2], self.length)
        all_keys[:, :, newest] = keys
        all_values[:, :, newest] = values
        return all_keys[:, :, : self.length], all_values[:, :, : self.length]

    def keep_slots(self, start: int, slots: list[int]) -> None:
        """Of the slots from `start` on, keep only these (ascending), closed up."""
        self.length = start + len(slots)
        if slots != list(range(start, self.length)):
            index = torch.tensor(slots, device=self.positions.device)
            self.positions[:, start : self.length] = self.positions[:, index]
            for pair in self.layers.values():
                for stored in pair:
                    stored[:, :, start : self.length] = stored.index_select(2, index)
        self.positions = self.positions[:, : self.length]

    def repeat(self, rows: int) -> None:
        """Give a one-row cache, such as a shared prefix, to this many rows."""
        self.positions = self.positions.repeat(rows, 1)
        prefixes, self.layers = self.layers, {}
        for layer, pair in prefixes.items():
            self.write(layer, *(stored[:, :, : self.length].expand(rows, -1, -1, -1) for stored in pair))

    def keep_rows(self, rows: Tensor) -> None:
        """Make old row `rows[i]` row `i`. Only rows that move are copied."""
        moved = (rows != torch.arange(len(rows), device=rows.device)).nonzero()[:, 0]
        self.positions = self.positions[rows]
        for layer, (keys, values) in self.layers.items():
            for stored in keys, values:
                stored[moved, :, : self.length] = stored[rows[moved], :, : self.length]
            self.layers[layer] = keys[: len(rows)], values[: len(rows)]
