"""A new drafter splits wherever its base model does, with no more cache than one of its layers."""

import pytest
import torch
from drafting import make_drafter, random_tokens, read, unrolled_logits
from tiny import tiny_base
from transformers import DeepseekV3Config, LlamaConfig, MambaConfig, Qwen3Config

from speculator.drafters import FAMILIES
from speculator.settings.drafter import DrafterSettings

TRANSFORMERS = "eagle3", "dflash", "llama"
# Width, heads, key-value heads and head width.
PUBLISHED = {
    "SmolLM2-135M": (576, 9, 3, 64),
    "SmolLM2-360M": (960, 15, 5, 64),
    "SmolLM2-1.7B": (2048, 32, 32, 64),
    "Gemma 3 270M": (640, 4, 1, 256),
    "Gemma 3 1B": (1152, 4, 1, 256),
    "Gemma 3 27B": (5376, 32, 16, 128),
    "Gemma 4 26B": (2816, 16, 8, 256),
    "GPT-2 XL": (1600, 25, 25, 64),
    "gpt-oss": (2880, 64, 8, 64),
    "GLM-4.5-Air": (4096, 96, 8, 128),
    "Llama 2 13B": (5120, 40, 40, 128),
    "Llama 3.2 1B": (2048, 32, 8, 64),
    "Llama 3.2 3B": (3072, 24, 8, 128),
    "Llama 3.1 8B": (4096, 32, 8, 128),
    "Llama 3.1 70B": (8192, 64, 8, 128),
    "Llama 3.1 405B": (16384, 128, 8, 128),
    "MiniMax-M2": (3072, 48, 8, 128),
    "Nemotron 3 Nano": (2688, 32, 2, 128),
    "Phi-3 mini": (3072, 32, 32, 96),
    "Phi-4": (5120, 40, 10, 128),
    "Qwen2.5-0.5B": (896, 14, 2, 64),
    "Qwen2.5-7B": (3584, 28, 4, 128),
    "Qwen3-0.6B": (1024, 16, 8, 128),
    "Qwen3-30B-A3B": (2048, 32, 4, 128),
    "Qwen3-32B": (5120, 64, 8, 128),
    "Qwen3.5-27B": (5120, 24, 4, 256),
    "640 in 8 heads": (640, 8, 2, 80),
}


def new_shape(family, config, **flags):
    return FAMILIES[family].shape_for(config, DrafterSettings(**flags))


def config_of(width, heads, key_heads, head_width):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": key_heads, "head_dim": head_width}
    return Qwen3Config(hidden_size=width, intermediate_size=4 * width, num_hidden_layers=8, **sizes)


def engines_split(heads, key_heads, ranks):
    """What the attention layers of vLLM and SGLang assert."""
    return heads % ranks == 0 and max(key_heads, ranks) % min(key_heads, ranks) == 0


@pytest.mark.parametrize("model", PUBLISHED)
def test_a_drafter_splits_wherever_a_published_model_does(model):
    width, heads, key_heads, head_width = PUBLISHED[model]
    sizes = [n for n in range(1, 129) if engines_split(heads, key_heads, n) and width % n == 0]
    for family in TRANSFORMERS:
        shape = new_shape(family, config_of(*PUBLISHED[model]))
        LlamaConfig(
            hidden_size=shape.width, num_attention_heads=shape.heads, head_dim=shape.head_width
        )  # which checks them
        assert shape.head_width in (64, 128) and shape.heads % shape.key_heads == shape.width % 32 == 0
        assert 3 * shape.heads * shape.head_width >= 2 * shape.width
        for ranks in sizes:
            assert engines_split(shape.heads, shape.key_heads, ranks) and shape.inner_width % ranks == 0
        for ranks in {1, 2, 4, 8, 16, 32, 64, 128} & set(sizes):
            assert max(shape.key_heads // ranks, 1) * shape.head_width <= max(key_heads // ranks, 1) * head_width


@pytest.mark.parametrize("family", TRANSFORMERS)
def test_latent_attention_bounds_the_cache_and_a_model_without_attention_does_not(family):
    shape = new_shape(family, DeepseekV3Config())
    assert 2 * shape.key_heads * shape.head_width <= 512 + 64 and engines_split(shape.heads, shape.key_heads, 128)
    assert new_shape(family, MambaConfig(hidden_size=4096)).key_heads == 8


@pytest.mark.parametrize(
    ("model", "flags", "heads"),
    [
        ("SmolLM2-135M", {}, (9, 1, 128)),
        ("Llama 3.1 8B", {}, (32, 8, 128)),
        ("Qwen2.5-7B", {"speculator_attention_heads": 56}, (56, 4, 64)),
    ],
)
def test_eagle3_has_wide_heads_unless_their_count_is_given(model, flags, heads):
    shape = new_shape("eagle3", config_of(*PUBLISHED[model]), **flags)
    assert (shape.heads, shape.key_heads, shape.head_width) == heads


def test_feed_forward_units_are_not_rounded_for_a_split_that_the_model_cannot_make():
    config = LlamaConfig(hidden_size=576, num_attention_heads=9, intermediate_size=1536)
    assert new_shape("eagle3", config).inner_width == 1536


@pytest.mark.parametrize("family", TRANSFORMERS)
@torch.no_grad()
def test_a_model_of_odd_width_has_drafters_of_every_family(family):
    base = tiny_base("gpt_bigcode", n_embd=33, n_head=3)
    drafter = make_drafter(family, base, attention_heads=None)
    assert unrolled_logits(drafter, read(base, drafter, random_tokens(1, 8))).isfinite().all()
