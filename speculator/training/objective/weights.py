"""How much each draft counts in the loss."""

import torch
from torch import Tensor

from fms_fsdp.backends.devices import upload

# Reports weigh depths by this where training goes by reach, since those weights grow as the drafter learns.
REPORTED_DECAY = 0.8


def depth_weights(decay: float | None, depths: int) -> Tensor:
    return (decay or REPORTED_DECAY) ** torch.arange(depths)


class Weights:
    """For one pass. Without a `decay`, a draft counts by its chance of being reached: that all those before it were
    right. As in D-PACE (arXiv 2605.18810) each has at least a half, so that a new drafter trains at every depth."""

    def __init__(self, anchors: int, counts: Tensor, decay: float | None, device: torch.device) -> None:
        """`counts` are the targets at each depth in the whole step."""
        self.by_depth = upload(depth_weights(decay or 1.0, len(counts)) / counts.clamp(min=1), device)
        self.passing = None if decay else torch.full((anchors, len(counts)), 0.5, device=device)

    def __call__(self, pairs: Tensor, chances: Tensor) -> Tensor:
        """`pairs` number the anchors and depths. An anchor's earlier depths must not come in a later call."""
        anchors, depths = pairs // len(self.by_depth), pairs % len(self.by_depth)
        if self.passing is None:
            return self.by_depth[depths]
        self.passing[anchors, depths] = own = (1 + chances) / 2
        return self.by_depth[depths] * self.passing[anchors].cumprod(1).gather(1, depths[:, None])[:, 0] / own
