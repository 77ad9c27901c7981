"""Choosing tokens from logits, on the device."""

import math

import torch
from torch import Tensor


def largest(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk` of each row, several times quicker: the largest lie in the blocks with the largest maxima."""
    size = math.gcd(logits.shape[1], 64)
    if count * size >= logits.shape[1]:
        return logits.topk(min(count, logits.shape[1]))
    blocks = logits.unflatten(1, (-1, size)).amax(-1).topk(count).indices
    tokens = (blocks[..., None] * size + torch.arange(size, device=logits.device)).flatten(1)
    best, places = logits.gather(1, tokens).topk(count)
    return best, tokens.gather(1, places)


def within_top_p(best: Tensor, top_p: float) -> Tensor:
    """Descending logits, with -inf for those after the first ones that together hold `top_p` of the probability."""
    if top_p == 1:
        return best
    probabilities = best.softmax(-1)
    return best.masked_fill(probabilities.cumsum(-1) - probabilities >= top_p, -torch.inf)


def sample_top_k(logits: Tensor, temperatures: Tensor, uniforms: Tensor, top_k: int, top_p: float = 1) -> Tensor:
    """One token for each row, by inverting its distribution at a uniform number."""
    best, tokens = largest(logits, top_k)
    cumulative = within_top_p(best / temperatures.clamp(min=1e-6)[:, None], top_p).softmax(-1).cumsum(-1)
    choice = (cumulative < uniforms[:, None]).sum(-1, keepdim=True).clamp(max=best.shape[-1] - 1)
    return tokens.gather(1, choice)[:, 0]
