"""The lengths of text at which a model changes its behaviour: windows, chunks, sparse attention, RoPE's switch."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

LENGTH = re.compile(r"\w*window(_size)?|attention_chunk_size|index_topk|floor_scale|original_max_position_embeddings")
# A check crosses lengths up to the first as they are, and brings longer ones down to the second.
LONGEST_CROSSED, SHORTENED = 256, 16
NEVER = 2**31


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
