"""What a config says of a model: its experts, its KV cache, and the lengths at which it changes its behaviour.

Each family has its own names for these.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

COUNTS = "num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"
CHOSEN = "num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k"
ATTENTION = {"full_attention", "sliding_attention", "chunked_attention"}
RECURRENT = {"linear_attention", "mamba", "recurrent", "conv"}
# The usual width of a recurrent layer's convolution, whose last inputs it keeps.
KERNEL = 4
LENGTH = re.compile(r"\w*window(_size)?|attention_chunk_size|index_topk|floor_scale|original_max_position_embeddings")
# A check crosses lengths up to the first as they are, and brings longer ones down to the second.
LONGEST_CROSSED, SHORTENED = 256, 16
NEVER = 2**31


def first_number(config: Any, *names: str) -> int:
    """The first of these settings that is set, or 0. Of a list with a value for each layer, the largest."""
    values = (getattr(config, name, None) for name in names)
    return next((max(value) if isinstance(value, list | tuple) else value for value in values if value), 0)


def head_width(layer: Any) -> int:
    return first_number(layer, "head_dim") or layer.hidden_size // getattr(layer, "num_attention_heads", 1)


def expert_count(config: Any) -> int:
    return first_number(config, *COUNTS)


def expert_share(config: Any) -> float:
    """Of the experts, that a token passes through."""
    count = expert_count(config)
    return (first_number(config, *CHOSEN) or count) / count if count else 1.0


def active_parameters(config: Any, blocks: Iterable[nn.Module]) -> float:
    """Those of the blocks that one token passes through. The blocks may be on the meta device."""
    share = expert_share(config)
    return sum(
        weight.numel() * (share if "experts" in name.split(".") or "cond_ffn" in name else 1)
        for block in blocks
        for name, weight in block.named_parameters()
    )


def rope_switch(config: Any) -> int:
    """LongRoPE rotates a text that is longer than this, from its first token on, by other frequencies."""
    for rope in _rope_settings(config):
        if rope.get("rope_type") == "longrope" or "long_mscale" in rope:
            return rope["original_max_position_embeddings"]
    return NEVER


def _rope_settings(config: Any) -> list[dict[str, Any]]:
    rope = getattr(config, "rope_parameters", None) or {}
    return [rope, *(of_layer_type for of_layer_type in rope.values() if isinstance(of_layer_type, dict))]


@contextmanager
def within_reach(config: Any, model: nn.Module, context_length: int) -> Iterator[int]:
    """Shorten the model's long lengths for a while, so that a short text crosses them all. Gives the longest."""
    # Layers copy such settings from the config.
    holders = [vars(config), *_rope_settings(config), *map(vars, model.modules())]
    lengths = [
        (holder, name, value)
        for holder in holders
        for name, value in holder.items()
        if type(value) is int and value < context_length and LENGTH.fullmatch(name)
    ]
    try:
        for holder, name, value in lengths:
            holder[name] = value if value <= LONGEST_CROSSED else SHORTENED
        yield max((holder[name] for holder, name, _ in lengths), default=0)
    finally:
        for holder, name, value in lengths:
            holder[name] = value


@dataclass(frozen=True)
class LayerCache:
    """Counts of numbers."""

    per_token: int = 0
    window: int = NEVER  # transformers' own cache keeps only so many tokens
    per_row: int = 0  # a recurrent state, in float32
    compressed: float = 0.0  # for each token, also beyond the window


def suits_fast_path(config: Any) -> bool:
    """A forecast, for estimates. The check at load decides."""
    return set(layer_types(config)) <= ATTENTION and rope_switch(config) == NEVER


def has_fused_attention(config: Any) -> bool:
    """gpt-oss, for one, has only the plain formula."""
    return getattr(MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None), "_supports_sdpa", True)


def layer_types(config: Any) -> list[str]:
    attends = getattr(config.per_layer_config[0], "num_attention_heads", None)
    windowed = getattr(config, "sliding_window", None)
    usual = "recurrent" if not attends else "sliding_attention" if windowed else "full_attention"
    return getattr(config, "layer_types", None) or [usual] * config.num_hidden_layers


def layer_caches(config: Any, tp_size: int = 1) -> list[LayerCache]:
    """Gemma 4's last layers read the keys and values of earlier ones, and have none of their own."""
    layers = list(zip(layer_types(config), config.per_layer_config))
    layers = layers[: len(layers) - first_number(config, "num_kv_shared_layers")]
    return [_layer_cache(kind, layer, tp_size) for kind, layer in layers if kind not in ("moe", "mlp")]


def _layer_cache(kind: str, layer: Any, tp_size: int) -> LayerCache:
    if kind in RECURRENT:
        return LayerCache(per_row=_recurrent_state(layer))
    if latent := first_number(layer, "kv_lora_rank"):  # all heads share it, so every rank holds it whole
        per_token = latent + layer.qk_rope_head_dim + first_number(layer, "index_head_dim")
    else:
        heads = 1 if getattr(layer, "multi_query", False) else first_number(layer, "num_key_value_heads")
        per_token = 2 * max((heads or layer.num_attention_heads) // tp_size, 1) * head_width(layer)
    if rate := getattr(layer, "compress_rates", {}).get(kind):  # DeepSeek-V4 pools tokens, with a gate for each
        pooled = layer.head_dim + (layer.index_head_dim if "sparse" in kind else 0)
        return LayerCache(per_token, layer.sliding_window, 2 * rate * pooled, pooled / rate)
    window = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}.get(kind, "")
    per_row = _recurrent_state(layer) if "hybrid" in kind else 0
    return LayerCache(per_token, first_number(layer, window) or NEVER, per_row)


def _recurrent_state(layer: Any) -> int:
    """Each of the layer's channels keeps a vector: a head's keys in linear attention, or Mamba's state."""
    if size := first_number(layer, "linear_key_head_dim", "linear_head_dim"):
        heads = first_number(layer, "linear_num_value_heads", "linear_num_heads")
        return heads * (first_number(layer, "linear_value_head_dim") or size) * (size + 3 * KERNEL)
    if size := first_number(layer, "mamba_d_state", "ssm_state_size", "state_size"):
        channels = first_number(layer, "mamba_num_heads") * first_number(layer, "mamba_head_dim")
        expanded = (first_number(layer, "mamba_expand", "expand") or 2) * layer.hidden_size
        return (first_number(layer, "mamba_d_ssm") or channels or expanded) * (size + KERNEL)
    if size := first_number(layer, "head_dim"):
        return layer.num_attention_heads * size * size
    return layer.hidden_size * KERNEL
