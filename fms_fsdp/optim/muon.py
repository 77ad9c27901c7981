"""Muon (Jordan et al., 2024): momentum whose update has all its singular values set near one.

torch's own always iterates in bfloat16, which most CPUs emulate a hundred times slower than float32.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from fms_fsdp.optim.weights import laid_like, whole

MOMENTUM = 0.9
# Odd quintics that, applied in turn, take most of (0, 1] to near one: the first steps of Polar Express
# (Amsel et al., arXiv 2505.16932), each on an input shrunk by SAFETY so that rounding cannot make it diverge.
QUINTICS = (8.287, -23.596, 17.300), (4.107, -2.948, 0.545), (3.949, -2.909, 0.552), (3.318, -2.488, 0.510)
SAFETY = 1.01
# The update's root mean square, as a share of the learning rate. It lets one rate serve AdamW too.
UPDATE_SIZE = 0.4
# Where whole matrices would take too long, each block of so many rows is orthogonalised apart.
BLOCK_ROWS = 256


def suits_muon(parameter: Tensor) -> bool:
    """Matrices do, unless they are very narrow."""
    return parameter.ndim == 2 and max(parameter.shape) <= 8 * min(parameter.shape)


def muon_parameters(model: nn.Module) -> set[str]:
    """The names of the linear maps' weights. Embeddings and LM heads are left out: most of their rows get almost no
    gradient in a step, and Muon would raise that noise to full size. A module says so by `has_token_rows`."""
    return {
        name
        for prefix, module in model.named_modules()
        if not getattr(module, "has_token_rows", isinstance(module, nn.Embedding))
        for name, parameter in module.named_parameters(prefix, recurse=False)
        if suits_muon(parameter)
    }


def orthogonalised(matrices: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Of one matrix, or of each in a batch."""
    tall = matrices.shape[-2] > matrices.shape[-1]
    wide = matrices.mT if tall else matrices
    x = (wide / (wide.norm(dim=(-2, -1), keepdim=True) + 1e-20)).to(dtype).reshape(-1, *wide.shape[-2:])
    for a, b, c in QUINTICS:
        x = x / SAFETY
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    x = x.view(wide.shape)
    return (x.mT if tall else x).to(matrices.dtype)


def in_blocks(matrix: Tensor) -> Tensor:
    """Its rows in equal blocks of up to BLOCK_ROWS, where that makes the iteration cheaper."""
    rows = next(count for count in range(BLOCK_ROWS, 0, -1) if len(matrix) % count == 0)
    return matrix.unflatten(0, (-1, rows)) if min(matrix.shape) > BLOCK_ROWS and 2 * rows >= BLOCK_ROWS else matrix


class Muon(torch.optim.Optimizer):
    def __init__(self, parameters: Iterable[Tensor], weight_decay: float, dtype: torch.dtype, blocks: bool) -> None:
        super().__init__(parameters, {"lr": 0.0, "weight_decay": weight_decay})
        self.dtype = dtype  # of the iteration
        self.blocks = blocks

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for parameter in group["params"]:
            momentum = self.state[parameter].setdefault("momentum", torch.zeros_like(parameter))
            momentum.lerp_(parameter.grad, 1 - MOMENTUM)
            direction = whole(parameter.grad.lerp(momentum, MOMENTUM))
            blocks = in_blocks(direction) if self.blocks else direction
            update = laid_like(parameter, orthogonalised(blocks, self.dtype).reshape(direction.shape))
            parameter.mul_(1 - group["lr"] * group["weight_decay"])
            parameter.add_(update, alpha=-group["lr"] * UPDATE_SIZE * max(blocks.shape[-2:]) ** 0.5)
