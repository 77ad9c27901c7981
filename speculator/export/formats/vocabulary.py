"""A reduced vocabulary, as engines hold it: a pair of maps, or a head filled out to every token."""

import torch
from torch import Tensor

from speculator.drafters.interface import Drafter
from speculator.export.source import Source


def is_reduced(drafter: Drafter) -> bool:
    return drafter.shape.draft_vocab_size < drafter.shape.vocab_size


def vocabulary_maps(drafter: Drafter) -> dict[str, Tensor]:
    """`d2t` holds offsets from draft ids to base ids, and `t2d` marks the base ids that are kept."""
    if not is_reduced(drafter):
        return {}
    vocabulary = drafter.vocabulary.cpu()
    kept = torch.zeros(drafter.shape.vocab_size, dtype=torch.bool).index_fill(0, vocabulary, True)
    return {"d2t": vocabulary - torch.arange(len(vocabulary)), "t2d": kept}


def take_vocabulary(source: Source, size: int, whole: int) -> Tensor:
    offsets, kept = source.tensors.pop("d2t", None), source.tensors.pop("t2d", None)
    if offsets is None and size == whole:
        return torch.arange(size)
    if offsets is None or offsets.shape != (size,) or offsets.dtype not in (torch.int32, torch.int64):
        raise source.damaged(f"lacks a d2t of {size} whole numbers, which its draft_vocab_size calls for")
    vocabulary = torch.arange(size) + offsets
    if vocabulary[0] < 0 or vocabulary[-1] >= whole or (vocabulary.diff() <= 0).any():
        raise source.damaged("has a d2t that does not give ascending tokens of the base model")
    if kept is not None and not torch.equal(kept.bool().flatten().nonzero()[:, 0], vocabulary):
        raise source.damaged("has a d2t and a t2d that keep different tokens")
    return vocabulary


def whole_head(drafter: Drafter, head: Tensor) -> Tensor:
    """A token that was left out gets the mean logit, which never beats the best of the others. A zero might."""
    whole = head.float().mean(dim=0).to(head.dtype).repeat(drafter.shape.vocab_size, 1)
    whole[drafter.vocabulary] = head
    return whole
