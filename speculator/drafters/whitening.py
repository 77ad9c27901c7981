"""Evening out the directions of a drafter's inputs.

A model's hidden states and embeddings are dominated by a few directions, and gradient steps then learn little in all
the others. A fixed whitening matrix before the learned one cures that, and multiplies into it on export.
"""

import torch
from torch import Tensor, nn

# Added to each variance, as a share of their mean, so that directions which the sample barely shows are not blown up.
DAMPING = 0.02


def whitening(samples: Tensor) -> Tensor:
    """The symmetric matrix that gives these rows uncorrelated columns of size one."""
    samples = samples.double()
    variances, axes = torch.linalg.eigh(samples.T @ samples / len(samples))
    matrix = axes * (variances + DAMPING * variances.mean() + 1e-30).rsqrt() @ axes.T
    return (matrix / (samples @ matrix).square().mean().sqrt().clamp(min=1e-30)).float()


class WhitenedLinear(nn.Linear):
    whitening: Tensor

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, bias=False)
        self.register_buffer("whitening", torch.eye(inputs))

    def forward(self, values: Tensor) -> Tensor:
        return super().forward(values @ self.whitening.to(values.dtype))

    @torch.no_grad()
    def multiplied_out(self) -> Tensor:
        return self.weight @ self.whitening.to(self.weight.dtype)
