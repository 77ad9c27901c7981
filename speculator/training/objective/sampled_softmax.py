"""Sampled softmax (Jean et al., arXiv 1412.2007), so that a large draft vocabulary trains as fast as a small one.

A row is scored on the commonest tokens, on its own tokens, and on a few others that each stand for many.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from speculator.drafters.draft_vocabulary import commonest_tokens

COMMON, OTHERS = 2048, 512
# Sizes are multiples of this, since a CPU's library prepares a kernel for each shape.
STEP = 128
USUAL_SAMPLE = COMMON + OTHERS + 2 * STEP


@dataclass(frozen=True)
class Sample:
    ids: Tensor  # draft ids, ascending
    offsets: Tensor  # for the logits of both drafter and teacher: the log of how many tokens each stands for


def is_worth_sampling(draft_vocab_size: int) -> bool:
    return draft_vocab_size > 2 * COMMON


class Sampler:
    def __init__(self, counts: np.ndarray) -> None:
        """`counts` tells how often the data holds each draft token."""
        self.common = np.isin(np.arange(len(counts)), commonest_tokens(counts, COMMON).numpy())

    def __call__(self, own: Tensor, seed: Sequence[int]) -> Sample:
        """For a row with these draft ids."""
        kept = self.common.copy()
        kept[own.numpy()] = True
        rest, offsets = np.flatnonzero(~kept), np.zeros(len(kept), np.float32)
        if count := min(OTHERS + -(kept.sum() + OTHERS) % STEP, len(rest)):
            others = np.random.default_rng([*seed, 6]).choice(rest, count, replace=False)
            kept[others], offsets[others] = True, math.log(len(rest) / count)
        return Sample(torch.from_numpy(np.flatnonzero(kept)), torch.from_numpy(offsets[kept]))
