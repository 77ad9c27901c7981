"""Matrices stored as DeepSeek-V3 stores them: in FP8, with one scale for each block."""

import torch
import torch.nn.functional as F
from torch import Tensor

FP8 = torch.float8_e4m3fn
MANTISSA_BITS = 3
Block = tuple[int, int]


def dequantized(values: Tensor, scales: Tensor, block: Block) -> Tensor:
    return values.float() * _spread(scales, block, values.shape)


def requantized(matrix: Tensor, scales: Tensor, block: Block) -> tuple[Tensor, Tensor]:
    """The values and scales of a matrix that was fine-tuned from one with these `scales`.

    Fine-tuning moves most weights by less than half of FP8's step, so rounding to the nearest would undo it. Rounding
    up or down at random, by how near each is, keeps it on average.
    """
    matrix, limits = matrix.float(), torch.finfo(FP8)
    largest = F.max_pool2d(matrix.abs()[None], block, ceil_mode=True)[0]
    # A block that outgrew its scale doubles it, which leaves its other values on the grid, and a power of two as one.
    scales = (scales * (largest / (limits.max * scales.float())).nan_to_num(1).clamp(min=1).log2().ceil().exp2()).to(
        scales.dtype
    )
    values = (matrix / _spread(scales, block, matrix.shape)).nan_to_num(0).double()
    step = (values.abs().clamp(min=limits.tiny).log2().floor() - MANTISSA_BITS).exp2()
    chance = torch.rand(values.shape, generator=torch.Generator().manual_seed(0), dtype=values.dtype)
    return ((values / step + chance).floor() * step).clamp(limits.min, limits.max).to(FP8), scales


def _spread(scales: Tensor, block: Block, shape: torch.Size) -> Tensor:
    return scales.float().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[: shape[0], : shape[1]]
