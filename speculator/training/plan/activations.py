"""What autograd keeps of a drafter's pass, counted on the meta device."""

import math
from typing import Any

import torch
from torch import Tensor

from fms_fsdp.base.trace import FINAL, Trace
from speculator.drafters.interface import Anchors, Drafter

# Counting takes seconds, and a run is estimated several times.
_COUNTED: dict[str, tuple[float, float]] = {}


def kept_for_backward(drafter: Drafter, base_width: int, depth: int) -> tuple[float, float]:
    """The float32 bytes for each position and for each anchor."""
    if (key := repr((type(drafter), drafter.shape, base_width, depth))) not in _COUNTED:
        _COUNTED[key] = _counted(drafter, base_width, depth)
    return _COUNTED[key]


def _counted(drafter: Drafter, base_width: int, depth: int) -> tuple[float, float]:
    unit, shares = 16, drafter.anchor_shares(depth)

    def count(length: int, anchors: int) -> int:
        kept: list[Tensor] = []
        text = torch.zeros(1, length, dtype=torch.long)
        with torch.device("meta"), torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: kept[0]):
            positions = torch.zeros(1, anchors, dtype=torch.long)
            states = {layer: torch.zeros(1, length, base_width) for layer in (FINAL, *drafter.aux_layers)}
            counts = tuple(math.ceil(anchors * share / shares[0]) for share in shares)
            chosen = Anchors(positions, positions[..., None].expand(-1, -1, depth), counts)
            outputs = drafter.unroll(Trace(text, text, text.bool(), states), chosen)
        storages: set[Any] = {tensor.untyped_storage() for tensor in kept}
        in_the_loss = 2 * sum(counts) * outputs[0, 0, 0].nbytes  # a copy of those that count, and its gradient
        return sum(storage.nbytes() for storage in storages) + outputs.nbytes + in_the_loss

    few, longer, fuller = count(unit, unit), count(2 * unit, unit), count(2 * unit, 2 * unit)  # all hold the weights
    return (longer - few) / unit, (fuller - longer) / unit
