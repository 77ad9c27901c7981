"""Starting weights that already copy: find where the newest token came before, and propose what followed it then.

Much of what a model writes repeats its context. Gradient descent needs far more text than a short run has to find
this circuit (an induction head) by itself, but it readily improves one that is there.
"""

import torch
from torch import Tensor

from speculator.drafters.transformer import Attention

FITTED_TOKENS = 8192  # of a draft vocabulary; tokenizers number their commoner pieces first
RIDGE = 1e-2


def _gram(inputs: Tensor) -> Tensor:
    gram = inputs.T @ inputs / len(inputs)
    return gram + torch.eye(len(gram), device=gram.device) * (RIDGE * gram.diagonal().mean() + 1e-12)


def regression(inputs: Tensor, targets: Tensor) -> Tensor:
    """The weight of the linear layer that best gives `targets` from `inputs`."""
    return torch.linalg.solve(_gram(inputs), inputs.T @ targets / len(inputs)).T


def whitening(tokens: Tensor) -> Tensor:
    """A weight under which the tokens' embeddings spread evenly, so that any few of its rows tell them apart."""
    variances, directions = torch.linalg.eigh(_gram(tokens))
    return directions * variances.rsqrt() @ directions.T


@torch.no_grad()
def copy_what_followed(attention: Attention, tokens: Tensor, head: Tensor, code: Tensor, previous: Tensor) -> None:
    """Make a third of the heads look for positions whose previous token is the query's, and raise their token's logit.

    tokens    [tokens, input width]: what attention reads of each token
    head      [tokens, width]: their rows of the head
    code      [width, input width]: the `whitening` of `tokens`, whose last head width of rows is a token's mark
    previous  [head width, input width]: reads the mark of a position's previous token
    """
    width = attention.head_width
    query, key, value = (
        x.weight.unflatten(0, (-1, width)) for x in (attention.q_proj, attention.k_proj, attention.v_proj)
    )
    groups = len(query) // len(key)
    for index in range(max(len(key) // 3, 1)):
        carried = code[index * width : (index + 1) * width]
        written = regression(head, tokens @ carried.T).T
        written = written / (tokens @ carried.T @ written.T).std().clamp(min=1e-6)
        key[index], value[index] = previous, carried
        query[index * groups] = 1.5 * code[-width:]
        attention.o_proj.weight.unflatten(1, (-1, width))[:, index * groups] = 0.7 * written


@torch.no_grad()
def fetch_previous(attention: Attention, constant: Tensor, frequencies: Tensor, mark: Tensor) -> None:
    """Make the first head write the `mark` of the previous token to the state's first columns.

    `constant` [input width] reads 1 from every input. Rotated, that gives a score which peaks one position back.
    """
    width = attention.head_width
    turns = frequencies[: max(width // 8, 1)]
    query, key = torch.zeros(2, 2, width // 2)
    query[0, : len(turns)] = 1
    key[:, : len(turns)] = torch.stack([turns.cos(), turns.sin()])
    size = (40 * width**0.5 / len(turns)) ** 0.5  # a peak of 40, which beats its neighbours by about 4
    attention.q_proj.weight[:width] = size * query.flatten().outer(constant)
    attention.k_proj.weight[:width] = size * key.flatten().outer(constant)
    attention.v_proj.weight[:width] = mark
    attention.o_proj.weight[:, :width] = torch.eye(attention.o_proj.out_features, width)
