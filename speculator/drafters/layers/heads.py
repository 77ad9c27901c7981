"""A new drafter's attention heads. Engines split it over the base model's ranks, and give each of its layers the cache
of one of the base model's."""

import math
from typing import Any

from fms_fsdp.base.models.architecture import first_number, layer_caches
from fms_fsdp.errors import UserError

USUAL_KEY_HEADS = 8  # one for each GPU of a node


def most_ranks(config: Any) -> int:
    """Every tensor-parallel size of the base model divides this. Its width is the drafter's too, and transformers
    wants the heads to divide that."""
    heads = _count(config, "num_attention_heads") or USUAL_KEY_HEADS
    return math.gcd(heads, config.hidden_size)


def feed_forward_ranks(config: Any) -> int:
    """As `most_ranks`, for a feed-forward network: the base model splits only where its own does."""
    return math.gcd(most_ranks(config), _count(config, "intermediate_size"))


def choose_heads(config: Any, width: int, heads: int | None, widest: int) -> dict[str, int]:
    """The fields of a shape. `heads` is the user's count, if any, and `widest` the head width that the family likes."""
    if heads is not None and (heads < 1 or width % (2 * heads)):
        other = "" if width % 2 else f", or give a number that divides {width // 2}"
        raise UserError(
            f"A width of {width} cannot be split into {heads} attention heads of even width. Leave out "
            f"--speculator_attention_heads{other}."
        )
    step = math.gcd(most_ranks(config), heads or width)
    sizes = [size for size in _divisors(step) if _splits(_count(config, "num_key_value_heads") or step, size)]
    # GPUs come in powers of two.
    room = {size: _key_columns(config, size) for size in sizes if size.bit_count() == 1}
    if heads is None:
        # 128 and 64 are the widths that every engine's attention kernels take.
        head_width = next((n for n in (128, 64, 32, 16, 8, 4) if n <= min(widest, width, *room.values())), 2)
        heads = max([step, *(n for n in _divisors(width) if n % step == 0 and n * head_width <= width)])
    else:
        head_width = width // heads
    fitting = [
        count
        for count in _divisors(heads)
        if all(_splits(count, size) for size in sizes)
        and all(max(count // size, 1) * head_width <= columns for size, columns in room.items())
    ]
    key_heads = USUAL_KEY_HEADS if USUAL_KEY_HEADS in fitting else max(fitting, default=1)
    return {"heads": heads, "key_heads": key_heads, "head_width": head_width}


def _splits(key_heads: int, ranks: int) -> bool:
    """Engines give a key head to several ranks when there are too few to go round."""
    return key_heads % ranks == 0 or ranks % key_heads == 0


def _key_columns(config: Any, ranks: int) -> int:
    """What one rank keeps for a token's keys, in the attention layer that keeps least."""
    sizes = [cache.per_token // 2 for cache in layer_caches(config, ranks) if cache.per_token]
    return min(sizes, default=config.hidden_size)


def _count(config: Any, name: str) -> int:
    return math.gcd(*(first_number(layer, name) for layer in config.per_layer_config))


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]
