"""An embedding or a head: a table of its own, or a learned projection of one of the base model's."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Table(nn.Module):
    """[rows, width]. A projection has far fewer weights to learn, and its head needs no gradient."""

    frozen: Tensor | None

    def __init__(self, rows: int, width: int, base_width: int | None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(base_width or rows, width))
        self.register_buffer("frozen", torch.empty(rows, base_width) if base_width else None)

    @torch.no_grad()
    def initialize(self, base: Tensor, size: float) -> None:
        """Start with entries of about `size`."""
        if self.frozen is None:
            nn.init.normal_(self.weight, std=size)
            return
        # The mean row says nothing of a token, and one size for every model lets one learning rate suit all.
        centred = base.float() - base.float().mean(dim=0)
        self.frozen = (centred * (size / centred.std().clamp(min=1e-12))).to(base.dtype)
        nn.init.eye_(self.weight)

    @torch.no_grad()
    def lead_with(self, values: Tensor) -> None:
        """Start every row with `values`, and give the rest of each row entries of size 1."""
        self.weight[:, : len(values)] = 0
        sizes = self.multiplied_out()[:, len(values) :].square().mean(dim=1, keepdim=True).sqrt().clamp(min=1e-3)
        if self.frozen is None:
            self.weight.div_(sizes)[:, : len(values)] = values
        else:
            # A column of the base table makes way for a constant.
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
