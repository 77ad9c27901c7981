"""The Llama layer, with Qwen3's norms of queries and keys as an option. Modules bear the names that engines load."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from fms_fsdp.errors import UserError
from speculator.drafters.interface import FamilyShape
from speculator.drafters.layers.heads import choose_heads, feed_forward_ranks, most_ranks
from speculator.settings.drafter import DrafterSettings

Rotation = tuple[Tensor, Tensor]  # cosines and signed sines, [..., 1, head width]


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
    # In these layers a draft sees only so many of the text's last positions.
    sliding_layers: tuple[int, ...] = ()
    sliding_window: int | None = None

    def window(self, layer: int) -> int | None:
        return self.sliding_window if layer in self.sliding_layers else None

    def settings(self) -> dict[str, Any]:
        return super().settings() | {
            "speculator_width": self.width,
            "speculator_layers": self.layers,
            "speculator_attention_heads": self.heads,
        }


def common_shape(config: Any, settings: DrafterSettings, width: int, widest: int | None = None) -> dict[str, Any]:
    """The fields of a new drafter's shape that every family chooses alike. `widest` is the width of a head."""
    if settings.speculator_width not in (None, width):
        raise UserError(f"This drafter is as wide as its base model, {width}. Leave out --speculator_width.")
    widest = widest or (128 if width >= max(2048, 128 * most_ranks(config)) else 64)
    return {
        **settings.common(config),
        **choose_heads(config, width, settings.speculator_attention_heads, widest),
        "width": width,
        "layers": settings.layers,
        "inner_width": rounded_up(8 * width / 3, math.lcm(64, feed_forward_ranks(config))),
    }


def rounded_up(size: float, step: int) -> int:
    return math.ceil(size / step) * step


def sliding_shape(window: int | None, layers: int) -> dict[str, Any]:
    return {"sliding_window": window, "sliding_layers": tuple(range(layers)) if window else ()}


def clamped_layers(layers: int, wanted: tuple[int, ...]) -> tuple[int, ...]:
    """Engines give a layer's states once and in the model's order, and not all can give the embedding's."""
    return tuple(sorted({min(max(layer, 1), layers - 1) for layer in wanted}))


class Rotary:
    """No module, so that its frequencies stay float32 whatever the drafter is cast to."""

    def __init__(self, shape: TransformerShape) -> None:
        with torch.device("cpu"):
            frequencies, self.gain = shape.rope_theta ** -(torch.arange(0, shape.head_width, 2) / shape.head_width), 1.0
            if shape.rope_scaling:
                parameters = {**shape.rope_scaling, "rope_theta": shape.rope_theta}
                longest = int(parameters["factor"] * parameters.get("original_max_position_embeddings", 2048))
                config = LlamaConfig(
                    head_dim=shape.head_width, rope_parameters=parameters, max_position_embeddings=longest
                )
                frequencies, self.gain = ROPE_INIT_FUNCTIONS[parameters["rope_type"]](config)
        self.frequencies = torch.cat([-frequencies, frequencies])

    def __call__(self, positions: Tensor) -> Rotation:
        if self.frequencies.device != positions.device:
            self.frequencies = self.frequencies.to(positions.device, non_blocking=True)
        angles = positions[..., None, None] * self.frequencies
        return angles.cos() * self.gain, angles.sin() * self.gain


def _rotated(heads: Tensor, rotation: Rotation) -> Tensor:
    cos, sin = rotation
    return torch.addcmul(heads * cos, heads.roll(heads.shape[-1] // 2, dims=-1), sin)


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, state: Tensor) -> Tensor:
        return F.rms_norm(state.float(), state.shape[-1:], self.weight.float(), self.eps).to(self.weight.dtype)


class Attention(nn.Module):
    def __init__(self, shape: TransformerShape, input_width: int) -> None:
        super().__init__()
        self.head_width = shape.head_width
        self.q_proj = nn.Linear(input_width, shape.heads * shape.head_width, bias=False)
        self.k_proj = nn.Linear(input_width, shape.key_heads * shape.head_width, bias=False)
        self.v_proj = nn.Linear(input_width, shape.key_heads * shape.head_width, bias=False)
        self.o_proj = nn.Linear(shape.heads * shape.head_width, shape.width, bias=False)
        self.q_norm = RMSNorm(shape.head_width, shape.eps) if shape.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(shape.head_width, shape.eps) if shape.qk_norm else nn.Identity()

    def query(self, inputs: Tensor, rotation: Rotation) -> Tensor:
        query = self.q_proj(inputs).unflatten(-1, (-1, self.head_width))
        return _rotated(self.q_norm(query), rotation).to(query.dtype)

    def keys_values(self, inputs: Tensor, rotation: Rotation) -> Tensor:
        key, value = (linear(inputs).unflatten(-1, (-1, self.head_width)) for linear in (self.k_proj, self.v_proj))
        return torch.cat([_rotated(self.k_norm(key), rotation).to(value.dtype), value], dim=-1)

    @torch.no_grad()
    def look_at_self(self, strength: float) -> None:
        """Start each query as a multiple of its own key, so that a position's input passes through from step one."""
        keys = self.k_proj.weight.unflatten(0, (-1, self.head_width))
        groups = self.q_proj.out_features // self.k_proj.out_features
        self.q_proj.weight.copy_(keys.repeat_interleave(groups, dim=0).flatten(0, 1) * strength)


class FeedForward(nn.Module):
    def __init__(self, shape: TransformerShape) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(shape.width, shape.inner_width, bias=False)
        self.up_proj = nn.Linear(shape.width, shape.inner_width, bias=False)
        self.down_proj = nn.Linear(shape.inner_width, shape.width, bias=False)

    def forward(self, state: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(state)) * self.up_proj(state))


class Layer(nn.Module):
    """The families differ in what they attend to, so they call its parts and then `finish`."""

    def __init__(self, shape: TransformerShape, input_width: int | None = None) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(shape.width, shape.eps)
        self.self_attn = Attention(shape, input_width or shape.width)
        self.post_attention_layernorm = RMSNorm(shape.width, shape.eps)
        self.mlp = FeedForward(shape)

    def finish(self, residual: Tensor, attended: Tensor) -> Tensor:
        state = residual + self.self_attn.o_proj(attended)
        return state + self.mlp(self.post_attention_layernorm(state))


def initialize_linears(drafter: nn.Module) -> None:
    for name, module in drafter.named_modules():
        if isinstance(module, nn.Linear):
            # Those that write to the state start small, so that what they learn soon outweighs their noise.
            size = 0.3 if name.endswith(("fc", "o_proj", "down_proj")) else 1.0
            nn.init.normal_(module.weight, std=size * module.in_features**-0.5)
