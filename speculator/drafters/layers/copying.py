"""Starting weights that already copy: find where the newest token came before, and propose what followed it then.

Much of what a model writes repeats its context. Gradient descent needs far more text than a short run has to find
this circuit (an induction head) by itself, but it readily improves one that is there.
"""

import torch
from torch import Tensor

from fms_fsdp.arithmetic import ceil_div
from speculator.drafters.layers.shapes import TransformerShape
from speculator.drafters.layers.transformer import Attention
from speculator.drafters.layers.whitening import CHUNK_ROWS, whitening

FITTED_TOKENS = 8192  # of a draft vocabulary; tokenizers number their commoner pieces first
RIDGE = 1e-2
# A sample has few tokens for each feature, and those tell little of the next state.
FORESIGHT_RIDGE = 0.3


def can_copy(shape: TransformerShape) -> bool:
    """Whether the state has room for a mark, for what a head carries, and for all else."""
    return shape.heads >= 3 and shape.width >= 3 * shape.head_width


def regression(inputs: Tensor, targets: Tensor, ridge: float = RIDGE) -> Tensor:
    """The weight of the linear layer that best gives `targets` from `inputs`."""
    gram = inputs.T @ inputs / len(inputs)
    gram.diagonal().add_(ridge * gram.diagonal().mean() + 1e-12)
    return torch.linalg.solve(gram, inputs.T @ targets / len(inputs)).T


def best_told(inputs: Tensor, targets: Tensor, rank: int, ridge: float = RIDGE) -> tuple[Tensor, Tensor]:
    """Reduced-rank regression: the targets' axes along which `inputs` tell most, best first, and the weight of each."""
    weight = regression(inputs, targets, ridge)
    gram = sum(told.T @ told for told in (rows @ weight.T for rows in inputs.split(CHUNK_ROWS)))
    axes = torch.linalg.eigh(gram).eigenvectors.flip(1).T[:rank]
    return axes, axes @ weight


def best_mark(features: Tensor, tokens: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """A position's features tell little of the token before, so a token's mark is what they tell best of it.

    `tokens` [text, width] are embedded. Returns the weights that read the mark from them, and from the next `features`.
    """
    even = tokens - tokens.mean(dim=0)
    even = even @ whitening(even)
    axes, before = best_told(features[1:], even[:-1], size)
    return axes @ regression(tokens, even, ridge=1e-4), before  # the regression stands in for a bias


def _by_head(attention: Attention) -> tuple[Tensor, ...]:
    """Views of the query, key, value and output weights, with the head first."""
    heads, inputs = (-1, attention.head_width), (attention.q_proj, attention.k_proj, attention.v_proj)
    return *(x.weight.unflatten(0, heads) for x in inputs), attention.o_proj.weight.unflatten(1, heads).movedim(1, 0)


def _chosen_heads(attention: Attention) -> list[tuple[int, int]]:
    """A third of the key heads, or two if that is more, each with the first query head that reads it. They carry
    different columns of the state, beside a mark."""
    query, key, *_ = _by_head(attention)
    room = (attention.o_proj.out_features - 1) // attention.head_width - 1
    count = min(max(2, ceil_div(len(key), 3)), len(key), room)
    return [(index, index * len(query) // len(key)) for index in range(count)]


def carried_width(attention: Attention) -> int:
    return len(_chosen_heads(attention)) * attention.head_width


def sized(weight: Tensor, inputs: Tensor, size: float) -> Tensor:
    """The multiple of `weight` whose outputs have this size."""
    return weight * size / (inputs @ weight.T).std().clamp(min=1e-6)


@torch.no_grad()
def copy_what_followed(
    attention: Attention,
    tokens: Tensor,
    head: Tensor,
    code: Tensor,
    latest: Tensor,
    previous: Tensor,
    size: float = 0.8,
) -> None:
    """Make some heads look for positions that follow what the query ends in, and raise their token's logit.

    tokens    [tokens, input width]: what attention reads of each token
    head      [tokens, width]: their rows of the head
    code      [width, input width]: the `whitening` of `tokens`
    latest    [marks, input width]: reads the marks of a query's last tokens. Those that matter most come first
    previous  [marks, input width]: reads the marks of as many tokens before a position's own
    size      of what each head writes
    """
    width = attention.head_width
    query, key, value, output = _by_head(attention)
    # The columns that RoPE turns slowest still match far back in the text.
    slowest = torch.arange(width, device=code.device).view(2, -1).T.flip(0).flatten()[: len(latest)]
    chosen = _chosen_heads(attention)
    size *= max(2 / len(chosen), 1) ** 0.5  # a lone head writes as much as two
    for index, reader in chosen:
        # The other heads that read this key keep their scores, from the columns that are left.
        others = query[reader + 1 : reader + len(query) // len(key)]
        others.mul_(width / max(width - len(slowest), 1) / 0.2)[:, slowest] = 0
        query[reader].mul_(0.2)[slowest], key[index].mul_(0.2)[slowest] = latest, previous
        value[index] = code[index * width : (index + 1) * width]
        carried = tokens @ value[index].T
        output[reader] = sized(regression(head, carried).T, carried, size)


@torch.no_grad()
def fetch_anchor(attention: Attention, anchors: Tensor, mask: Tensor, context: Tensor, code: Tensor) -> int:
    """Make the first few key heads find a block's anchor, and write its `code` to the first columns of every slot.

    `anchors`, `mask` and `context` are samples of what attention reads, each [samples, width]. Returns that count.
    """
    width, masks = attention.head_width, mask.expand(len(anchors) // 4 + 1, -1)
    asks, answers = _telling(torch.cat([anchors, masks])), _telling(anchors, torch.cat([masks, context]), -1)
    query, key, value, output = _by_head(attention)
    output.mul_(0.1)  # the other heads read these values from the context, whose faint directions `code` magnifies
    chosen = _chosen_heads(attention)[: ceil_div(len(key), 4)]
    for index, head in chosen:
        # One column carries the match: the one that RoPE turns slowest.
        for weight, row in (query[head], asks), (key[index], answers):
            weight.mul_(0.3)[width // 2 - 1] = width**0.5 * row
        value[index] = code[index * width : (index + 1) * width]
        output[head] = 3 * torch.eye(code.shape[1], device=code.device)[:, index * width : (index + 1) * width]
    return len(chosen)


@torch.no_grad()
def fetch_latest(attention: Attention, first: int, slots: Tensor, context: Tensor, frequencies: Tensor) -> None:
    """Make the key heads from `first` on look at the context's last positions, where the base model has said most of
    what comes next. `slots` and `context` are samples of what attention reads."""
    width, asks, answers = attention.head_width, _telling(slots), _telling(context, slots)
    query, key, _, output = _by_head(attention)
    group, turns = len(query) // len(key), frequencies[: max(width // 8, 1)].to(context.device)
    key[first:] = 0.3 * key[first:] + width**0.5 * _turned(turns, width, 0).outer(answers)
    for head in range(first * group, len(query)):
        query[head] = 0.3 * query[head] + width**0.5 * _turned(turns, width, -1 - head % group // 2).outer(asks)
        output[head].normal_(std=0.3 * output.shape[1] ** -0.5)
    for norm in attention.q_norm, attention.k_norm:
        norm.weight.view(2, -1)[:, : len(turns)] *= 1.4  # type: ignore[operator]


@torch.no_grad()
def pass_on(attention: Attention, first: int, context: Tensor, code: Tensor, wanted: Tensor) -> None:
    """Make the key heads from `first` on carry the first rows of `code`, and write what those tell of `wanted`."""
    query, _, value, output = _by_head(attention)
    for index, rows in zip(range(first, len(value)), code.split(attention.head_width)):
        value[index, : len(rows)] = rows
        carried = context @ value[index].T
        output[index * len(query) // len(value)] = sized(regression(carried, wanted), carried, 0.7)


def _telling(some: Tensor, others: Tensor | None = None, value: float = 0) -> Tensor:
    """The row that reads 1 from each of `some`, and `value` from the `others`."""
    inputs = some if others is None else torch.cat([some, others])
    targets = inputs.new_full((len(inputs), 1), value)
    targets[: len(some)] = 1
    return regression(inputs, targets)[0]


def _turned(turns: Tensor, width: int, offset: int) -> Tensor:
    """A head of length 1 in its fastest columns, as RoPE would turn it in so many positions."""
    halves = turns.new_zeros(2, width // 2)
    halves[:, : len(turns)] = torch.stack([(offset * turns).cos(), (offset * turns).sin()])
    return halves.flatten() / len(turns) ** 0.5


@torch.no_grad()
def fetch_previous(attention: Attention, constant: Tensor, frequencies: Tensor, mark: Tensor) -> None:
    """Make the first head write the `mark` of the previous token to the state's first columns.

    `constant` [input width] reads 1 from every input. Rotated, that gives a score which peaks one position back.
    """
    width = attention.head_width
    turns = frequencies[: max(width // 8, 1)].to(constant.device)
    size = (40 * width**0.5) ** 0.5  # a peak of 40, which beats its neighbours by about 4
    attention.q_proj.weight[:width] = size * _turned(turns, width, 0).outer(constant)
    attention.k_proj.weight[:width] = size * _turned(turns, width, 1).outer(constant)
    attention.v_proj.weight[:width] = mark
    attention.o_proj.weight[:, :width] = torch.eye(attention.o_proj.out_features, width, device=mark.device)
