"""A static KV cache, written by slot."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fms_fsdp.arithmetic import round_up
from fms_fsdp.backends.devices import upload


class KVCache:
    """All rows write the same slots. What a slot means, and who sees it, is up to the positions and the mask.

    Attention reads the first `span` slots, which is `length` rounded up to whole buckets. A captured pass has one
    shape, so for those a bucket holds hundreds of slots. So many layers' keys or values lie `together` in one tensor,
    whose slots one operation can move. They are kept as they come, or rounded to `dtype`.
    """

    def __init__(self, capacity: int, bucket: int = 1, together: int = 1, dtype: torch.dtype | None = None) -> None:
        self.bucket = bucket
        self.capacity = round_up(capacity, bucket)
        self.length = 0
        self.slots = torch.empty(0, dtype=torch.long)  # those that the pass under way writes, on the device
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}  # keys and values, [rows, heads, capacity, size]
        self.graphs: dict[Any, Any] = {}  # the passes that were captured on these tensors
        self._positions = torch.empty(0, 0, dtype=torch.long)
        self._together, self._dtype = together, dtype
        self._stacks: list[Tensor] = []
        self._unused: dict[torch.Size, list[Tensor]] = {}  # the rest of the stacks, by shape

    @property
    def span(self) -> int:
        return round_up(self.length, self.bucket)

    @property
    def positions(self) -> Tensor:
        """[rows, span], for sliding windows."""
        return self._positions[:, : self.span]

    def extend(self, positions: Tensor) -> None:
        """Claim the slots that the next pass writes."""
        if not len(self._positions):
            self._positions = positions.new_zeros(len(positions), self.capacity)
        start, self.length = self.length, self.length + positions.shape[1]
        self._positions[:, start : self.length] = positions
        self.slots = torch.arange(start, self.length, device=positions.device)

    def over_span(self, visible: Tensor | None) -> Tensor | None:
        """The mask of the pass under way, widened to hide the empty slots of the last bucket."""
        if self.bucket == 1:
            return visible
        if visible is None:
            return (torch.arange(self.span, device=self.slots.device) <= self.slots[:, None])[None]
        return F.pad(visible, (0, self.span - visible.shape[2]))

    def write(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Fill one layer's newest slots, and return the keys and values that attention reads."""
        if self._dtype:
            keys, values = keys.to(self._dtype), values.to(self._dtype)
        if layer not in self.layers:
            self.layers[layer] = self._room(keys), self._room(values)
        all_keys, all_values = self.layers[layer]
        all_keys.index_copy_(2, self.slots, keys)  # by a tensor, which a captured pass can be given anew
        all_values.index_copy_(2, self.slots, values)
        return all_keys[:, :, : self.span], all_values[:, :, : self.span]

    def _room(self, like: Tensor) -> Tensor:
        shape = torch.Size([*like.shape[:2], self.capacity, like.shape[3]])
        if not self._unused.get(shape):
            # A bucket's empty slots are read, and a mask does not hide a NaN.
            self._stacks.append((like.new_zeros if self.bucket > 1 else like.new_empty)(self._together, *shape))
            self._unused[shape] = [self._stacks[-1][index] for index in range(self._together)]
        return self._unused[shape].pop()

    def keep_slots(self, start: int, slots: list[int]) -> None:
        """Of the slots from `start` on, keep only these (ascending), closed up."""
        self.length = start + len(slots)
        if slots != list(range(start, self.length)):
            index = upload(torch.tensor(slots), self._positions.device)
            self._positions[:, start : self.length] = self._positions[:, index]
            for stack in self._stacks:
                stack[..., start : self.length, :] = stack.index_select(-2, index)

    def saved(self, start: int) -> Any:
        """A copy of the slots from `start` on, for `restore`."""
        span = slice(start, self.length)
        layers = {layer: [stored[:, :, span].clone() for stored in pair] for layer, pair in self.layers.items()}
        return self._positions[:, span].clone(), layers

    def restore(self, saved: Any) -> None:
        """Add what another cache saved, which had the same slots before those."""
        positions, layers = saved
        self.extend(positions)
        for layer, pair in layers.items():
            self.write(layer, *pair)
