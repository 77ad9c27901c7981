"""The tokens that a drafter can draft: choosing them for the data, and moving a trained drafter to other ones."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from speculator.drafters.interface import Drafter
from speculator.drafters.layers.copying import regression


def commonest_tokens(counts: np.ndarray, size: int, known: Tensor | None = None) -> Tensor:
    """Ascending. Among equals a `known` token wins, and then the lower id: tokenizers number commoner pieces first."""
    unknown = ~np.isin(np.arange(len(counts)), [] if known is None else known.cpu().numpy())
    return torch.from_numpy(np.sort(np.lexsort((unknown, -counts))[:size]))


def weight_sizes(family: type[Drafter], shape: Any) -> dict[str, torch.Size]:
    with torch.device("meta"):
        return {name: tensor.shape for name, tensor in family(shape).state_dict().items()}


@torch.no_grad()
def weights_for_vocabulary(drafter: Drafter, vocabulary: Tensor, head: Tensor) -> dict[str, Tensor]:
    """Its state dict for another vocabulary, given the base model's whole head. A token that stays keeps its logit."""
    weights, known = drafter.state_dict(), drafter.vocabulary
    if torch.equal(known, vocabulary):
        return weights
    # The weights with a row for each draft token are those that would grow with one more.
    grown = weight_sizes(type(drafter), replace(drafter.shape, draft_vocab_size=len(known) + 1))
    places = torch.searchsorted(known, vocabulary).clamp(max=len(known) - 1)
    new = known[places] != vocabulary
    for name, rows in weights.items():
        if name != "vocabulary" and rows.shape != grown[name]:
            weights[name] = rows[places]
            if new.any():
                weights[name][new] = _predicted_rows(rows, head[known], head[vocabulary[new]]).to(rows.dtype)
    return weights | {"vocabulary": vocabulary}


def _predicted_rows(rows: Tensor, known: Tensor, new: Tensor) -> Tensor:
    """Rows for new tokens, which follow from the base model's head as well as those of the known tokens do."""
    mean, centre = rows.float().mean(dim=0), known.float().mean(dim=0)
    targets, known, new = (rows.float() - mean).view(len(rows), -1), known.float() - centre, new.float() - centre
    predicted = new.new_zeros(len(new), targets.shape[1])
    if targets.shape == known.shape:
        # A frozen head is the base model's, shifted and scaled. This finds that exactly, which regression would not.
        scale = (targets * known).sum() / known.square().sum().clamp(min=1e-30)
        targets, predicted = targets - scale * known, scale * new
    return (predicted + new @ regression(known, targets).T).view(-1, *rows.shape[1:]) + mean
