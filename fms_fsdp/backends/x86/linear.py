"""Frozen linear layers on the kernels in panels.c and int8.c. A panel holds the weights of a few outputs."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fms_fsdp.backends.x86 import library

GROUP = 64  # inputs that share a scale
BYTES_IN_A_WEIGHT = 1 + 4 / GROUP
LONGEST_HALF = 125


class PanelLinear:
    """Rows in float32, times weights that are kept in bfloat16."""

    kernel = "multiply"
    more_arguments: tuple[int, ...] = ()

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.outputs, self.inputs = weight.shape
        self.dtype, self.bias = weight.dtype, bias
        lanes = library.lanes()
        padded = F.pad(weight.bfloat16(), (0, 0, 0, -self.outputs % (2 * lanes)))
        self.padded_outputs = len(padded)
        self.panels = self._laid_out(padded.reshape(-1, 2, lanes, self.inputs)).contiguous()

    def _laid_out(self, panels: Tensor) -> Tensor:
        """Input by input. The two halves of a panel's outputs alternate."""
        return panels.permute(0, 3, 2, 1)

    def __call__(self, values: Tensor) -> Tensor:
        *shape, inputs = values.shape
        if values.dtype != self.dtype or inputs != self.inputs or not values.is_cpu:  # C would read amiss
            raise ValueError(f"Expected rows of {self.inputs} {self.dtype} on the CPU, not of {inputs} {values.dtype}.")
        products = values.new_empty((*shape, self.padded_outputs))
        sizes = values.numel() // inputs, inputs, self.padded_outputs
        library.call(self.kernel, values.contiguous(), self.panels, products, *sizes, *self.more_arguments)
        if self.padded_outputs != self.outputs:
            products = products[..., : self.outputs].contiguous()
        return products if self.bias is None else products.add_(self.bias)


class Int8Linear(PanelLinear):
    """Not exact, and quicker on a batch."""

    kernel = "multiply_int8"

    def _laid_out(self, panels: Tensor) -> Tensor:
        """Group by group: four inputs at a time for each half of a panel's outputs, and then their scales."""
        largest = 127 if library.lanes() == 16 else 63  # AVX2 adds two products in 16 bits
        self.more_arguments = self.dtype.itemsize, largest
        groups = panels.float().unflatten(3, (-1, GROUP)).permute(0, 3, 1, 2, 4)
        scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30) / largest
        if library.lanes() == 8:  # and sums each half of a group in 16 bits, as int8.c explains
            halves = groups.unflatten(4, (-1, 2, 2)).square().sum((4, 6)).sqrt()
            scales = scales.maximum(halves.amax(-1, keepdim=True) / LONGEST_HALF)
        weights = (groups / scales).round_().add_(largest).byte().unflatten(4, (-1, 4)).permute(0, 1, 4, 2, 3, 5)
        return torch.cat([weights.flatten(2), scales.flatten(2).contiguous().view(torch.uint8)], dim=2)
