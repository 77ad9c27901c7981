"""A frozen linear map on the kernel in panels.c."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fms_fsdp.cpu import library


def suits_panels(weight: Tensor) -> bool:
    """Whether it is float32 that bfloat16 holds exactly, as in most published models."""
    return bool(library.KERNELS) and weight.dtype == torch.float32 and torch.equal(weight.bfloat16().float(), weight)


class PanelLinear:
    """A panel holds a few outputs' weights, input by input. The two halves of those outputs alternate."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        width = 2 * library.lanes()
        (self.outputs, self.inputs), self.bias = weight.shape, bias
        padded = F.pad(weight.bfloat16(), (0, 0, 0, -self.outputs % width))
        self.padded_outputs = len(padded)
        self.panels = padded.reshape(-1, 2, width // 2, self.inputs).permute(0, 3, 2, 1).contiguous()

    def __call__(self, values: Tensor) -> Tensor:
        *shape, inputs = values.shape
        if values.dtype != torch.float32 or inputs != self.inputs or not values.is_cpu:  # C would read amiss
            raise ValueError(f"Expected rows of {self.inputs} float32 on the CPU, not of {inputs} {values.dtype}.")
        values, products = values.contiguous(), values.new_empty((*shape, self.padded_outputs))
        rows = values.numel() // inputs
        library.call("multiply", values, self.panels, products, rows, inputs, self.padded_outputs)
        if self.padded_outputs != self.outputs:
            products = products[..., : self.outputs].contiguous()
        return products if self.bias is None else products.add_(self.bias)
