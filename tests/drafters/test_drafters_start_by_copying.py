"""Before any training, a drafter continues a passage that it has seen once."""

import pytest
import torch
from drafters.drafting import read, unrolled_logits
from tiny import VOCAB_SIZE, tiny_base

from speculator.drafters import FAMILIES


@pytest.mark.parametrize("family", ["eagle3", "llama"])
@torch.no_grad()
def test_an_untrained_drafter_continues_a_repeat(family):
    base = tiny_base(hidden_size=384, initializer_range=0.02, tie_word_embeddings=True)
    torch.manual_seed(0)
    drafter = FAMILIES[family](FAMILIES[family].shape_for(base.config, FAMILIES[family].Settings()))
    drafter.initialize(base.embedding, base.head.weight)
    drafter.prime(read(base, drafter, torch.randint(2, VOCAB_SIZE, (32, 128))))

    tokens = (2 + torch.randperm(VOCAB_SIZE - 2)[:30]).repeat(1, 2)
    drafts = unrolled_logits(drafter, read(base, drafter, tokens), range(30, 57), depth=1).argmax(-1)
    assert (drafts[0, :, 0] == tokens[0, 32:59]).float().mean() > 0.5  # by chance, 0.004
