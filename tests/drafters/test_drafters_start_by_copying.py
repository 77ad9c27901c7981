"""Before any training, a drafter continues a passage that it has seen once."""

import pytest
import torch
from drafting import read, unrolled_logits
from tiny import VOCAB_SIZE, tiny_base

from fms_fsdp.base.trace import FINAL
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


def primed_block_drafter(family, read_told):
    """On a model of SmolLM2-135M's heads, whose traces `read_told` makes."""
    sizes = {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3}
    base = tiny_base(**sizes, initializer_range=0.02, tie_word_embeddings=True, pad_token_id=None)
    torch.manual_seed(0)
    drafter = FAMILIES[family](FAMILIES[family].shape_for(base.config, DrafterSettings()))
    drafter.initialize(base.embedding, base.head.weight)
    drafter.prime(read_told(base, drafter, torch.randint(2, VOCAB_SIZE, (64, 128))))
    return base, drafter


@pytest.mark.parametrize("family", ["dflash", "dspark"])
@torch.no_grad()
def test_a_block_drafter_copies_where_features_tell_only_part_of_the_token_before(family):
    def read_told(base, drafter, tokens):
        trace = with_previous_token(base, drafter, tokens)
        trace.states[drafter.aux_layers[-1]][..., :-48] = 0
        return trace

    base, drafter = primed_block_drafter(family, read_told)
    tokens = torch.stack([2 + torch.randperm(VOCAB_SIZE - 2)[:30] for _ in range(8)]).repeat(1, 2)
    drafts = unrolled_logits(drafter, read_told(base, drafter, tokens), range(30, 57), depth=1).argmax(-1)
    assert (drafts[:, :, 0] == tokens[:, 32:59]).float().mean() > 0.45


@pytest.mark.parametrize("family", ["dflash", "dspark"])
@torch.no_grad()
def test_a_block_drafter_drafts_what_the_latest_features_foresee(family):
    def read_told(base, drafter, tokens):
        trace, foreseen = read(base, drafter, tokens), base.head.weight[tokens.roll(-2, dims=1)]
        trace.states |= {drafter.aux_layers[-1]: foreseen, FINAL: foreseen.roll(1, dims=1)}
        return trace

    base, drafter = primed_block_drafter(family, read_told)
    tokens = torch.stack([2 + torch.randperm(VOCAB_SIZE - 2)[:40] for _ in range(8)])
    drafts = unrolled_logits(drafter, read_told(base, drafter, tokens), range(5, 35), depth=1).argmax(-1)
    assert (drafts[:, :, 0] == tokens[:, 7:37]).float().mean() > 0.15
