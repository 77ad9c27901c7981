"""The Llama layer, with Qwen3's norms of queries and keys as an option. Modules bear the names that engines load."""

import math
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.models.llama.modeling_llama import LlamaMLP

from speculator.drafters.layers.shapes import TransformerShape

Rotation = tuple[Tensor, Tensor]  # cosines and signed sines, [..., 1, head width]
LATENT_SIZES = "q_lora_rank", "kv_lora_rank", "v_head_dim"


def rope_frequencies(head_width: int, theta: float, scaling: dict[str, Any] | None) -> tuple[Tensor, float]:
    """Also gives the factor of the cosines and sines."""
    if not scaling or scaling["rope_type"] == "default":
        return theta ** -(torch.arange(0, head_width, 2) / head_width), 1.0
    longest = int(scaling["factor"] * scaling.get("original_max_position_embeddings", 2048))
    parameters = scaling | {"rope_theta": theta}
    config = LlamaConfig(head_dim=head_width, rope_parameters=parameters, max_position_embeddings=longest)
    return ROPE_INIT_FUNCTIONS[scaling["rope_type"]](config)


class Rotary:
    """No module, so that its frequencies stay float32 whatever the drafter is cast to."""

    def __init__(self, shape: TransformerShape) -> None:
        width = shape.rotary_width or shape.head_width
        with torch.device("cpu"):
            frequencies, self.gain = rope_frequencies(width, shape.rope_theta, shape.rope_scaling)
        self.frequencies = torch.cat([-frequencies, frequencies])

    def __call__(self, positions: Tensor) -> Rotation:
        if self.frequencies.device != positions.device:
            self.frequencies = self.frequencies.to(positions.device, non_blocking=True)
        angles = positions[..., None, None] * self.frequencies
        return angles.cos() * self.gain, angles.sin() * self.gain


def _rotated(heads: Tensor, rotation: Rotation) -> Tensor:
    cos, sin = rotation
    if (width := cos.shape[-1]) < heads.shape[-1]:
        return torch.cat([_rotated(heads[..., :width], rotation), heads[..., width:]], dim=-1)
    return torch.addcmul(heads * cos, heads.roll(heads.shape[-1] // 2, dims=-1), sin)


def in_halves(columns: Tensor) -> Tensor:
    """For a RoPE that turns neighbouring columns together, where ours turns the two halves."""
    return torch.cat([columns[..., ::2], columns[..., 1::2]], dim=-1)


class RMSNorm(nn.RMSNorm):
    def forward(self, state: Tensor) -> Tensor:
        return F.rms_norm(state.float(), state.shape[-1:], self.weight.float(), self.eps).to(self.weight.dtype)


class Attention(nn.Module):
    def __init__(self, shape: TransformerShape, input_width: int) -> None:
        super().__init__()
        self.head_width = shape.head_width
        self.q_proj = nn.Linear(input_width, shape.heads * shape.head_width, shape.attention_bias)
        self.k_proj = nn.Linear(input_width, shape.key_heads * shape.head_width, shape.attention_bias)
        self.v_proj = nn.Linear(input_width, shape.key_heads * shape.head_width, shape.attention_bias)
        self.o_proj = nn.Linear(shape.heads * shape.head_width, shape.width, shape.attention_bias)
        self.q_norm = RMSNorm(shape.head_width, shape.eps) if shape.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(shape.head_width, shape.eps) if shape.qk_norm else nn.Identity()

    def query(self, inputs: Tensor, rotation: Rotation) -> Tensor:
        query = self.q_proj(inputs).unflatten(-1, (-1, self.head_width))
        return _rotated(self.q_norm(query), rotation).to(query.dtype)

    def keys_values(self, inputs: Tensor, rotation: Rotation) -> Tensor:
        key, value = (linear(inputs).unflatten(-1, (-1, self.head_width)) for linear in (self.k_proj, self.v_proj))
        return torch.cat([_rotated(self.k_norm(key), rotation).to(value.dtype), value], dim=-1)

    def output(self, attended: Tensor) -> Tensor:
        return self.o_proj(attended)

    @torch.no_grad()
    def look_at_self(self, strength: float) -> None:
        """Start each query as a multiple of its own key, so that a position's input passes through from step one."""
        keys = self.k_proj.weight.unflatten(0, (-1, self.head_width))
        groups = self.q_proj.out_features // self.k_proj.out_features
        self.q_proj.weight.copy_(keys.repeat_interleave(groups, dim=0).flatten(0, 1) * strength)


class LatentAttention(nn.Module):
    """DeepSeek's, with each head's key and value spelled out. A head's rotated columns come first here."""

    def __init__(self, shape: TransformerShape, input_width: int) -> None:
        super().__init__()
        assert shape.latent and shape.rotary_width
        query_rank, self.rank, self.value_width = (shape.latent[key] for key in LATENT_SIZES)
        self.head_width, self.still_width = shape.head_width, shape.head_width - shape.rotary_width
        self.q_a_proj = nn.Linear(input_width, query_rank, bias=False)
        self.q_a_layernorm = RMSNorm(query_rank, shape.eps)
        self.q_b_proj = nn.Linear(query_rank, shape.heads * shape.head_width, bias=False)
        self.kv_a_proj_with_mqa = nn.Linear(input_width, self.rank + shape.rotary_width, bias=False)
        self.kv_a_layernorm = RMSNorm(self.rank, shape.eps)
        self.kv_b_proj = nn.Linear(self.rank, shape.heads * (self.still_width + self.value_width), bias=False)
        self.o_proj = nn.Linear(shape.heads * self.value_width, shape.width, bias=False)
        scaling = shape.rope_scaling or {}
        self.sharpness = (1 + 0.1 * scaling.get("mscale_all_dim", 0) * math.log(scaling.get("factor", 1))) ** 2  # YaRN

    def query(self, inputs: Tensor, rotation: Rotation) -> Tensor:
        query = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(inputs))).unflatten(-1, (-1, self.head_width))
        return self.sharpness * self._head(query[..., self.still_width :], query[..., : self.still_width], rotation)

    def keys_values(self, inputs: Tensor, rotation: Rotation) -> Tensor:
        latent = self.kv_a_proj_with_mqa(inputs)
        spelled = self.kv_b_proj(self.kv_a_layernorm(latent[..., : self.rank]))
        spelled = spelled.unflatten(-1, (-1, self.still_width + self.value_width))
        turned = latent[..., None, self.rank :].expand(*spelled.shape[:-1], -1)
        return F.pad(self._head(turned, spelled, rotation), (0, self.head_width - self.value_width))

    def output(self, attended: Tensor) -> Tensor:
        return self.o_proj(attended.unflatten(-1, (-1, self.head_width))[..., : self.value_width].flatten(-2))

    @staticmethod
    def _head(turned: Tensor, rest: Tensor, rotation: Rotation) -> Tensor:
        return torch.cat([_rotated(in_halves(turned), rotation).to(rest.dtype), rest], dim=-1)


class Layer(nn.Module):
    """The families differ in what they attend to, so they call its parts and then `finish`."""

    def __init__(self, shape: TransformerShape, input_width: int | None = None) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(shape.width, shape.eps)
        self.self_attn: Any = (LatentAttention if shape.latent else Attention)(shape, input_width or shape.width)
        self.post_attention_layernorm = RMSNorm(shape.width, shape.eps)
        sizes = {"hidden_size": shape.width, "intermediate_size": shape.inner_width}
        self.mlp = LlamaMLP(SimpleNamespace(**sizes, hidden_act="silu", mlp_bias=shape.mlp_bias))

    def finish(self, residual: Tensor, attended: Tensor) -> Tensor:
        state = residual + self.self_attn.output(attended)
        return state + self.mlp(self.post_attention_layernorm(state))


def initialize_linears(drafter: nn.Module) -> None:
    for name, module in drafter.named_modules():
        if isinstance(module, nn.Linear):
            # Those that write to the state start small, so that what they learn soon outweighs their noise.
            size = 0.3 if name.endswith(("fc", "o_proj", "down_proj")) else 1.0
            nn.init.normal_(module.weight, std=size * module.in_features**-0.5)
