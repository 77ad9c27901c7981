"""Evening out the directions of a drafter's inputs.

A model's hidden states and embeddings are dominated by a few directions, and gradient steps then learn little in all
the others. A fixed whitening matrix before the learned one cures that, and multiplies into it on export.
"""

import torch
from torch import Tensor, nn

# Added to each variance, as a share of their mean, so that directions which the sample barely shows are not blown up.
DAMPING = 0.02
# Rows that are converted to a wider dtype at once. A whole vocabulary in float64 would take 8 GB for a 70B model.
CHUNK_ROWS = 8192


def whitening(samples: Tensor) -> Tensor:
    """The symmetric matrix that gives these rows uncorrelated columns of size one."""
    gram = samples.new_zeros(samples.shape[1], samples.shape[1], dtype=torch.float64)
    for chunk in samples.split(CHUNK_ROWS):
        rows = chunk.double()
        gram.addmm_(rows.T, rows)
    variances, axes = torch.linalg.eigh(gram.div_(len(samples)))
    damped = variances + DAMPING * variances.mean() + 1e-30
    size = (variances / damped).mean().sqrt().clamp(min=1e-30)  # of the whitened rows, which damping leaves below one
    return (axes * damped.rsqrt() @ axes.T / size).float()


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
