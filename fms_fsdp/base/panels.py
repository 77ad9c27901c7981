"""A frozen linear map on the kernel in panels.c, which installing builds where there is a C compiler for x86-64."""

import ctypes
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from torch import Tensor


def load_kernel(instructions: str) -> ctypes.CDLL | None:
    built = find_spec(f"fms_fsdp.base._panels_{instructions.lower()}")
    if built is None:
        return None
    kernel = ctypes.CDLL(built.origin)
    kernel.multiply.argtypes, kernel.multiply.restype = [ctypes.c_void_p] * 3 + [ctypes.c_int64] * 3, None
    return kernel


KERNEL = load_kernel(torch.backends.cpu.get_cpu_capability())


def suits_panels(weight: Tensor) -> bool:
    """Whether it is float32 that bfloat16 holds exactly, as in most published models."""
    return KERNEL is not None and weight.dtype == torch.float32 and torch.equal(weight.bfloat16().float(), weight)


class PanelLinear:
    """A panel holds a few outputs' weights, input by input. The two halves of those outputs alternate."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        assert KERNEL is not None
        width = ctypes.c_int.in_dll(KERNEL, "panel_width").value
        (self.outputs, self.inputs), self.bias = weight.shape, bias
        padded = F.pad(weight.bfloat16(), (0, 0, 0, -self.outputs % width))
        self.padded_outputs = len(padded)
        self.panels = padded.reshape(-1, 2, width // 2, self.inputs).permute(0, 3, 2, 1).contiguous()

    def __call__(self, values: Tensor) -> Tensor:
        assert KERNEL is not None
        *shape, inputs = values.shape
        if values.dtype != torch.float32 or inputs != self.inputs or not values.is_cpu:  # C would read amiss
            raise ValueError(f"Expected rows of {self.inputs} float32 on the CPU, not of {inputs} {values.dtype}.")
        values, products = values.contiguous(), values.new_empty((*shape, self.padded_outputs))
        rows = values.numel() // inputs
        KERNEL.multiply(
            values.data_ptr(), self.panels.data_ptr(), products.data_ptr(), rows, inputs, self.padded_outputs
        )
        if self.padded_outputs != self.outputs:
            products = products[..., : self.outputs].contiguous()
        return products if self.bias is None else products.add_(self.bias)
