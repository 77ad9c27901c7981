"""Muon (Jordan et al., 2024): momentum whose update has all its singular values set near one.

torch's own always iterates in bfloat16, which most CPUs emulate a hundred times slower than float32.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import ParamsT

from fms_fsdp.backends import backend_of
from fms_fsdp.optim.weights import laid_like, whole

MOMENTUM = 0.9
# Odd quintics that, applied in turn, take most of (0, 1] to near one: the first steps of Polar Express
# (Amsel et al., arXiv 2505.16932), each on an input shrunk by SAFETY so that rounding cannot make it diverge.
QUINTICS = (8.287, -23.596, 17.300), (4.107, -2.948, 0.545), (3.949, -2.909, 0.552), (3.318, -2.488, 0.510)
SAFETY = 1.01
# The update's root mean square, as a share of the learning rate. It lets one rate serve AdamW too.
UPDATE_SIZE = 0.4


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
        gram = x @ x.mT
        factor = torch.baddbmm(gram, gram, gram, beta=b / SAFETY**3, alpha=c / SAFETY**5)
        x = torch.baddbmm(x, factor, x, beta=a / SAFETY)
    x = x.view(wide.shape)
    return (x.mT if tall else x).to(matrices.dtype)


def block_rows(matrix: Tensor, most: int | None) -> int:
    """Equal blocks of up to `most` rows, where that makes the iteration cheaper. Otherwise the matrix is one block."""
    if not most or min(matrix.shape) <= most:
        return len(matrix)
    rows = next(count for count in range(most, 0, -1) if len(matrix) % count == 0)
    return rows if 2 * rows >= most else len(matrix)


def flops_per_weight(matrix: Tensor, most_rows: int | None) -> float:
    short, long = sorted([block_rows(matrix, most_rows), matrix.shape[1]])
    return len(QUINTICS) * short * (4 + 2 * short / long)


class Muon(torch.optim.Optimizer):
    def __init__(self, parameters: ParamsT, dtype: torch.dtype, rows: int | None) -> None:
        super().__init__(parameters, {"lr": 0.0, "weight_decay": 0.0})
        self.dtype = dtype  # of the iteration
        self.rows = rows  # the most in a block

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            self._step_group(group)

    def _step_group(self, group: dict[str, Any]) -> None:
        for parameter in group["params"]:
            if not self.state[parameter]:
                self.state[parameter]["momentum"] = torch.zeros_like(parameter)
            rows, tensors = (
                block_rows(parameter, self.rows),
                (parameter, parameter.grad, self.state[parameter]["momentum"]),
            )
            size = group["lr"] * UPDATE_SIZE * max(rows, parameter.shape[1]) ** 0.5
            # A few blocks at a time, which then stay in a CPU's cache through all of this.
            at_once = rows * max(backend_of(parameter.device).elementwise_block // (rows * parameter.shape[1]), 1)
            is_split = at_once < len(parameter) and not isinstance(parameter, DTensor)
            for weight, gradient, momentum in zip(*(x.split(at_once) if is_split else [x] for x in tensors)):
                direction = whole(gradient.lerp(momentum.lerp_(gradient, 1 - MOMENTUM), MOMENTUM))
                update = orthogonalised(direction.unflatten(0, (-1, rows)), self.dtype).flatten(0, 1)
                update = laid_like(weight, update) if isinstance(weight, DTensor) else update
                weight.mul_(1 - group["lr"] * group["weight_decay"]).add_(update, alpha=-size)
