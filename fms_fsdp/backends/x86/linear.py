"""Frozen linear maps on the kernels in panels.c and tiles.c. A panel holds the weights of a few outputs."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fms_fsdp.backends.x86 import library

TILE_INPUTS = 32
GROUP = 64  # inputs that share a scale
BYTES_IN_A_WEIGHT = 1 + 4 / GROUP


def has_tiles() -> bool:
    """Whether the processor has a matrix unit (AMX), which a process must ask Linux for."""
    return hasattr(library.KERNELS, "multiply_tiles") and torch.cpu._init_amx()


def has_pairs() -> bool:
    """Whether the processor multiplies two bfloat16 in each lane at once."""
    return library.lanes() == 16 and torch.cpu._is_avx512_bf16_supported()


def panel_linear(weight: Tensor, bias: Tensor | None) -> "PanelLinear | None":
    """None unless a kernel suits. All need weights that bfloat16 holds exactly, as most published models' are."""
    if not (library.KERNELS and weight.dtype in library.DTYPES and torch.equal(weight.bfloat16().to(weight), weight)):
        return None
    if has_tiles() and weight.shape[1] % TILE_INPUTS == 0:
        return TileLinear(weight, bias)
    if weight.dtype == torch.float32:
        return PanelLinear(weight, bias)
    return PairLinear(weight, bias) if has_pairs() and weight.shape[1] % 2 == 0 else None


class PanelLinear:
    kernel = "multiply"
    more_arguments: tuple[int, ...] = ()

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        lanes = library.lanes()
        (self.outputs, self.inputs), self.dtype, self.bias = weight.shape, weight.dtype, bias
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
        values, products = values.contiguous(), values.new_empty((*shape, self.padded_outputs))
        sizes = values.numel() // inputs, inputs, self.padded_outputs, values.element_size()
        library.call(self.kernel, values, self.panels, products, *sizes, *self.more_arguments)
        if self.padded_outputs != self.outputs:
            products = products[..., : self.outputs].contiguous()
        return products if self.bias is None else products.add_(self.bias)


class PairLinear(PanelLinear):
    def _laid_out(self, panels: Tensor) -> Tensor:
        """Two inputs at a time, for one half of a panel's outputs and then for the other."""
        return panels.unflatten(3, (-1, 2)).permute(0, 3, 1, 2, 4)


class TileLinear(PanelLinear):
    kernel = "multiply_tiles"

    def _laid_out(self, panels: Tensor) -> Tensor:
        """A tile for each half of a panel's outputs, in which each line holds two inputs."""
        return panels.unflatten(3, (-1, TILE_INPUTS // 2, 2)).permute(0, 3, 1, 4, 2, 5)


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
