"""The shape of a transformer drafter. Engines split it over the base model's ranks, and give each of its layers the
cache of one of the base model's, so a new one's heads and sizes follow from those."""

import math
from dataclasses import dataclass
from typing import Any, Self

from fms_fsdp.arithmetic import ceil_div, round_up
from fms_fsdp.base.models.architecture import first_number, layer_caches
from fms_fsdp.errors import UserError
from speculator.drafters.interface import FamilyShape
from speculator.settings.drafter import DrafterSettings

# So large that RoPE hardly turns three quarters of a head, which then match tokens at any distance.
SLOW_ROPE_THETA = 1e12
# Copying takes two. Where the base model's cache has room for fewer, only SGLang is held to it.
FEWEST_KEY_HEADS = 3
USUAL_KEY_HEADS = 8  # one for each GPU of a node


@dataclass(frozen=True, kw_only=True)
class TransformerShape(FamilyShape):
    inner_width: int  # of the feed-forward network
    layers: int
    heads: int
    key_heads: int
    head_width: int
    qk_norm: bool = False
    eps: float = 1e-6
    rope_theta: float = 1e6  # slow turns leave most of a head free to match tokens at any distance
    rope_scaling: dict[str, Any] | None = None  # transformers' parameters, where a published drafter has them
    rotary_width: int | None = None  # of a head, where RoPE turns only some of its columns
    attention_bias: bool = False
    mlp_bias: bool = False
    latent: dict[str, int] | None = None  # DeepSeek's sizes, where the attention is theirs
    # In these layers a draft sees only so many of the text's last positions.
    sliding_layers: tuple[int, ...] = ()
    sliding_window: int | None = None

    @classmethod
    def new(cls, config: Any, settings: DrafterSettings, width: int, widest: int | None = None, **own: Any) -> Self:
        """With the family's `own` fields. `widest` is the head size that the family likes."""
        if settings.speculator_width not in (None, width):
            raise UserError(f"This drafter is as wide as its base model, {width}. Leave out --speculator_width.")
        widest = widest or (128 if width >= max(2048, 128 * most_ranks(config)) else 64)
        heads = _choose_heads(config, width, settings.speculator_attention_heads, widest)
        if heads["key_heads"] < FEWEST_KEY_HEADS and settings.engine in ("vllm", "llama.cpp"):
            heads = _choose_heads(config, width, settings.speculator_attention_heads, widest, any_cache=True)
        step, most = math.lcm(64, _splitting(config)), settings.speculator_units or 2**31
        inner_width = min(round_up(ceil_div(8 * width, 3), step), max(most - most % step, step))
        sliding_layers = tuple(range(own["layers"])) if own.get("sliding_window") else ()
        fields: dict[str, Any] = settings.common(config) | heads | own
        return cls(**fields, width=width, inner_width=inner_width, sliding_layers=sliding_layers)

    def window(self, layer: int) -> int | None:
        return self.sliding_window if layer in self.sliding_layers else None

    def settings(self) -> dict[str, Any]:
        return super().settings() | {
            "speculator_width": self.width,
            "speculator_layers": self.layers,
            "speculator_attention_heads": self.heads,
            "speculator_units": self.inner_width,
        }


@dataclass(frozen=True, kw_only=True)
class TappingShape(TransformerShape):
    """Of a drafter that reads the base model's auxiliary layers."""

    taps: tuple[int, ...]
    base_width: int | None = None  # where a published drafter's own is another

    @property
    def tap_width(self) -> int:
        return self.base_width or self.width

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"sliding_window": self.sliding_window or 0}


def late_layers(layers: int) -> tuple[int, ...]:
    """What a new drafter reads. They know more than the papers' of what comes next, and of what is being copied."""
    return clamped_layers(layers, (2, 2 * layers // 3, layers - 1))


def clamped_layers(layers: int, wanted: tuple[int, ...]) -> tuple[int, ...]:
    """Engines give a layer's states once and in the model's order, and not all can give the embedding's."""
    return tuple(sorted({min(max(layer, 1), layers - 1) for layer in wanted}))


def most_ranks(config: Any) -> int:
    """Every tensor-parallel size of the base model divides this. Its width is the drafter's too, and transformers
    wants the heads to divide that."""
    heads = _count(config, "num_attention_heads") or USUAL_KEY_HEADS
    return math.gcd(heads, config.hidden_size)


def most_ranks_within(config: Any, gpus: int) -> int:
    """The largest tensor-parallel size of the base model that so many GPUs hold."""
    sizes = _divisors(_splitting(config))
    return max(size for size in sizes if size <= gpus and _splits(_count(config, "num_key_value_heads") or size, size))


def _splitting(config: Any) -> int:
    """The base model splits only where its own feed-forward network does."""
    return math.gcd(most_ranks(config), _count(config, "intermediate_size"))


def _choose_heads(config: Any, width: int, heads: int | None, widest: int, any_cache: bool = False) -> dict[str, int]:
    """`heads` is the user's count, if any."""
    if heads is not None and (heads < 1 or width % (2 * heads)):
        other = "" if width % 2 else f", or give a number that divides {width // 2}"
        raise UserError(
            f"A width of {width} cannot be split into {heads} attention heads of even width. Leave out "
            f"--speculator_attention_heads{other}."
        )
    step = math.gcd(_splitting(config), heads or width)
    sizes = [size for size in _divisors(step) if _splits(_count(config, "num_key_value_heads") or step, size)]
    # GPUs come in powers of two.
    room = {size: width if any_cache else _key_columns(config, size) for size in sizes if size.bit_count() == 1}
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
