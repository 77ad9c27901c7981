"""Before any training, a drafter continues a passage that it has seen once."""

import pytest
import torch
from drafting import read, unrolled_logits
from tiny import VOCAB_SIZE, tiny_base

from speculator.drafters import BLOCK_DRAFTERS, FAMILIES
from speculator.settings.drafter import DrafterSettings


def with_previous_token(base, drafter, tokens):
    """A trained model's states tell it, as block drafters need. A random model's do not."""
    trace = read(base, drafter, tokens)
    for layer in drafter.aux_layers[-1:]:
        trace.states[layer] = base.embedding[tokens.roll(1, dims=1)]
    return trace


@pytest.mark.parametrize("family", ["eagle3", "llama", "dflash", "dspark", "dflash2"])
@pytest.mark.parametrize(("width", "heads", "key_heads"), [(384, 4, 2), (576, 9, 3), (512, 8, 1)])
@torch.no_grad()
def test_an_untrained_drafter_continues_a_repeat(family, width, heads, key_heads):
    sizes = {"hidden_size": width, "num_attention_heads": heads, "num_key_value_heads": key_heads}
    base = tiny_base(**sizes, initializer_range=0.02, tie_word_embeddings=True, pad_token_id=None)
    torch.manual_seed(0)
    drafter = FAMILIES[family](FAMILIES[family].shape_for(base.config, DrafterSettings()))
    drafter.initialize(base.embedding, base.head.weight)
    drafter.prime(with_previous_token(base, drafter, torch.randint(2, VOCAB_SIZE, (32, 128))))

    tokens = torch.stack([2 + torch.randperm(VOCAB_SIZE - 2)[:30] for _ in range(8)]).repeat(1, 2)
    drafts = unrolled_logits(drafter, with_previous_token(base, drafter, tokens), range(30, 57), depth=1).argmax(-1)
    least = 0.1 if family in BLOCK_DRAFTERS else 0.5  # they know the copied token only from its hidden states
    assert (drafts[:, :, 0] == tokens[:, 32:59]).float().mean() > least  # by chance, 0.004
