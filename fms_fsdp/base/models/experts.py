"""What a config and its blocks say of a mixture of experts. Each family has its own names for these."""

from collections.abc import Iterable
from typing import Any

from torch import nn

COUNTS = "num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"
CHOSEN = "num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k"


def first_number(config: Any, *names: str) -> int:
    """The first of these settings that is set, or 0. Of a list with a value for each layer, the largest."""
    values = (getattr(config, name, None) for name in names)
    return next((max(value) if isinstance(value, list | tuple) else value for value in values if value), 0)


def expert_count(config: Any) -> int:
    return first_number(config, *COUNTS)


def active_parameters(config: Any, blocks: Iterable[nn.Module]) -> float:
    """Those of the blocks that one token passes through. The blocks may be on the meta device."""
    count = expert_count(config)
    share = (first_number(config, *CHOSEN) or count) / count if count else 1.0
    return sum(
        weight.numel() * (share if "experts" in name.split(".") or "cond_ffn" in name else 1)
        for block in blocks
        for name, weight in block.named_parameters()
    )
