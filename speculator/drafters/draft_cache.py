"""What a drafter keeps of the accepted text."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fms_fsdp.arithmetic import round_up


class DraftCache:
    """Keys and values by position. Attention reads whole buckets of them, and where the text ends is a tensor. So a
    captured step serves a text of any length within its bucket."""

    def __init__(self, bucket: int = 1) -> None:
        self.bucket = bucket
        self.span = 0
        self.positions = torch.empty(1, 0, dtype=torch.long)  # of the tokens that `begin` is given, on the device
        self.graphs: dict[Any, Any] = {}  # the steps that were captured on these tensors
        self._stored: dict[int, Tensor] = {}
        self._capacity = 0

    def move_to(self, length: int, features: Tensor) -> None:
        """Make room for a text of this length, whose `features` end just before its last token."""
        self.span = round_up(length, self.bucket)
        if self.span > self._capacity:
            added = 2 * self.span - self._capacity
            self._capacity += added
            self.graphs = {}
            self._stored = {layer: F.pad(held, (0, 0, 0, 0, 0, added)) for layer, held in self._stored.items()}
        self.positions = torch.arange(length - len(features) - 1, length, device=features.device)[None]

    @property
    def holds_keys(self) -> bool:
        return bool(self._stored)

    @property
    def anchors(self) -> Tensor:
        """[1, new]: the positions of those features."""
        return self.positions[:, :-1]

    def write(self, layer: int, positions: Tensor, keys_values: Tensor) -> Tensor:
        """Store a layer's keys and values, and give all that it has."""
        if layer not in self._stored:
            self._stored[layer] = keys_values.new_zeros(1, self._capacity, *keys_values.shape[2:])
        self._stored[layer].index_copy_(1, positions[0], keys_values)
        return self.read(layer)

    def read(self, layer: int) -> Tensor:
        """[1, span, key heads, 2 * head width]"""
        return self._stored[layer][:, : self.span]

    def up_to(self, positions: Tensor) -> Tensor:
        """[1, positions, span]: what each sees."""
        return torch.arange(self.span, device=positions.device) <= positions[..., None]
