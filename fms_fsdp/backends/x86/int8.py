"""Frozen linear maps in 8 bits, on the kernel in int8.c. They are not exact, and on a batch several times as quick."""

import torch
from torch import Tensor

from fms_fsdp.backends.x86 import library
from fms_fsdp.backends.x86.panels import PanelLinear, has_tiles

GROUP = 64  # inputs that share a scale
BYTES_IN_A_WEIGHT = 1 + 4 / GROUP


def suits_int8(weight: Tensor) -> bool:
    """Whether this processor has the kernel for it, and gains by that. A matrix unit is as quick in bfloat16."""
    gains = library.KERNELS and not has_tiles() and (library.lanes() == 8 or torch.cpu._is_vnni_supported())
    return bool(gains) and weight.dtype in library.DTYPES and weight.shape[1] % GROUP == 0


class Int8Linear(PanelLinear):
    kernel = "multiply_int8"

    def _laid_out(self, panels: Tensor) -> Tensor:
        """Group by group: four inputs at a time for each half of a panel's outputs, and then their scales."""
        largest = 127 if library.lanes() == 16 else 63  # AVX2 adds two products in 16 bits
        self.more_arguments = (largest,)
        groups = panels.float().unflatten(3, (-1, GROUP)).permute(0, 3, 1, 2, 4)
        scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30) / largest
        weights = (groups / scales).round_().add_(largest).byte().unflatten(4, (-1, 4)).permute(0, 1, 4, 2, 3, 5)
        return torch.cat([weights.flatten(2), scales.flatten(2).contiguous().view(torch.uint8)], dim=2)
