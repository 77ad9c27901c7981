"""An embedding or an LM head: learned whole, or as a projection of the base model's."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class LMHead(nn.Linear):
    """A linear layer with a row for each token of the draft vocabulary."""

    has_token_rows = True


def centred(matrix: Tensor, size: float) -> Tensor:
    """Without its mean row, which says nothing of a token, and with entries of `size` whatever the model, so that one
    learning rate suits all."""
    values = matrix.to(torch.float32, copy=True)
    values -= values.mean(dim=0)
    return values.mul_(size / values.std().clamp(min=1e-12)).to(matrix.dtype)


class TokenMatrix(nn.Module):
    """[rows, width]. A projection has far fewer weights to learn, and its head needs no gradient."""

    frozen: Tensor | None

    def __init__(self, rows: int, width: int, base_width: int | None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(base_width or rows, width))
        self.register_buffer("frozen", torch.empty(rows, base_width) if base_width else None)

    @property
    def has_token_rows(self) -> bool:
        return self.frozen is None

    @torch.no_grad()
    def initialize(self, base: Tensor, size: float) -> None:
        """Start with entries of about `size`."""
        if self.frozen is None:
            nn.init.normal_(self.weight, std=size)
            return
        self.frozen = centred(base, size)
        nn.init.eye_(self.weight)

    @torch.no_grad()
    def lead_with(self, values: Tensor) -> None:
        """Start every row with `values`, and give the rest of each row entries of size 1."""
        self.weight[:, : len(values)] = 0
        sizes = self.multiplied_out()[:, len(values) :].square().mean(dim=1, keepdim=True).sqrt().clamp(min=1e-3)
        if self.frozen is None:
            self.weight.div_(sizes)[:, : len(values)] = values
        else:
            # A column of the base matrix makes way for a constant.
            self.frozen.div_(sizes)[:, 0] = 1
            self.weight[0, : len(values)] = values

    def embed(self, tokens: Tensor) -> Tensor:
        if self.frozen is None:
            return F.embedding(tokens, self.weight)
        return self.frozen[tokens].to(self.weight.dtype) @ self.weight

    def output(self, state: Tensor) -> Tensor:
        """What `head` turns into the logits of this state."""
        return state if self.frozen is None else F.linear(state, self.weight)

    def head(self) -> Tensor:
        return self.weight if self.frozen is None else self.frozen

    @torch.no_grad()
    def multiplied_out(self) -> Tensor:
        return self.weight.detach() if self.frozen is None else self.frozen.float() @ self.weight.float()
