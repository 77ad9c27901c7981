"""Before any training, a drafter continues a passage that it has seen once."""

import pytest
import torch
from drafting import read, unrolled_logits
from tiny import VOCAB_SIZE, tiny_base

from speculator.drafters import FAMILIES
from speculator.settings.drafter import DrafterSettings


@pytest.mark.parametrize("family", ["eagle3", "llama"])
@pytest.mark.parametrize(("width", "heads", "key_heads"), [(384, 4, 2), (576, 9, 3), (512, 8, 1)])
@torch.no_grad()
def test_an_untrained_drafter_continues_a_repeat(family, width, heads, key_heads):
    sizes = {"hidden_size": width, "num_attention_heads": heads, "num_key_value_heads": key_heads}
    base = tiny_base(**sizes, initializer_range=0.02, tie_word_embeddings=True)
    torch.manual_seed(0)
    drafter = FAMILIES[family](FAMILIES[family].shape_for(base.config, DrafterSettings()))
    drafter.initialize(base.embedding, base.head.weight)
    drafter.prime(read(base, drafter, torch.randint(2, VOCAB_SIZE, (32, 128))))

    tokens = torch.stack([2 + torch.randperm(VOCAB_SIZE - 2)[:30] for _ in range(8)]).repeat(1, 2)
    drafts = unrolled_logits(drafter, read(base, drafter, tokens), range(30, 57), depth=1).argmax(-1)
    assert (drafts[:, :, 0] == tokens[:, 32:59]).float().mean() > 0.5  # by chance, 0.004
