"""Faster stand-ins for a frozen model's attention and linear layers."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.pytorch_utils import Conv1D

from fms_fsdp.base.batch_attention import attend_in_place, is_laid_out

GROUPED_ATTENTION = "grouped"
# Up to this many queries, attention is bound by reading the cache, not by arithmetic.
FEW_QUERIES = 64

# AMD's cores run fbgemm's AVX-512 kernels at 0.6 of the speed of its AVX2 ones. It reads this before its first product.
if torch.cpu.get_capabilities().get("cpu_name", "").startswith("AMD") and torch.cpu._is_avx512_supported():
    os.environ.setdefault("FBGEMM_ENABLE_INSTRUCTIONS", "AVX2")


def grouped_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Attention that never copies the cache: query heads that share a key head are stacked as more queries."""
    rows, heads, queries, size = query.shape
    groups = heads // key.shape[1]
    if queries > 1 and (attention_mask is None or queries > FEW_QUERIES):
        if groups > 1:  # CUDA's fused kernels take either a mask or grouped heads
            key, value = key.repeat_interleave(groups, dim=1), value.repeat_interleave(groups, dim=1)
        output = F.scaled_dot_product_attention(
            query, key, value, attention_mask, is_causal=attention_mask is None, scale=scaling
        )
    else:
        if attention_mask is not None and queries > 1:
            attention_mask = attention_mask.repeat(1, 1, groups, 1)
        stacked = query.reshape(rows, key.shape[1], groups * queries, size)
        if is_laid_out(key):
            output = attend_in_place(stacked * (scaling or size**-0.5), key, value, attention_mask)
        else:
            output = F.scaled_dot_product_attention(stacked, key, value, attention_mask, scale=scaling)
    return output.reshape(rows, heads, queries, -1).transpose(1, 2).contiguous(), None


AttentionInterface.register(GROUPED_ATTENTION, grouped_attention)


class PackedLinear:
    """A frozen linear map, laid out once for the CPU's kernels.

    The stock kernel repacks the weights on every call with two rows or more, which doubles the cost of verifying a
    draft. Packed once, a few rows cost about as much as one: the time to read the weights. Most models are published
    in 16 bits, and those are kept in 16 bits, which halves that time. The arithmetic stays in float32.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        weight, self.bias = weight.detach().contiguous(), None if bias is None else bias.detach()
        self.halved = torch.backends.quantized.engine in ("x86", "fbgemm") and _fits_float16(weight)
        if self.halved:
            self.weight = torch.ops.quantized.linear_prepack_fp16(weight, self.bias)
        else:
            self.weight = torch.ops.mkldnn._reorder_linear_weight(weight, 8)

    def __call__(self, values: Tensor) -> Tensor:
        if self.halved:
            return torch.ops.quantized.linear_dynamic_fp16.default(values, self.weight)
        return torch.ops.mkldnn._linear_pointwise.default(values, self.weight, self.bias, "none", [], "")


def _fits_float16(weight: Tensor) -> bool:
    """Whether float16 holds these weights to within float32's rounding of the largest."""
    if weight.dtype != torch.float32:
        return False
    return bool((weight.half().float() - weight).abs().max() <= weight.abs().max() * torch.finfo(torch.float32).eps)


def can_pack(device: torch.device) -> bool:
    return device.type == "cpu" and torch.backends.mkldnn.is_available()


class Packing:
    """Gives the linear layers of a frozen module packed weights, and can lend the stock ones back."""

    def __init__(self, module: nn.Module) -> None:
        every: Iterator[Any] = module.modules()
        self.layers = {
            layer: PackedLinear(layer.weight.T if type(layer) is Conv1D else layer.weight, layer.bias)
            for layer in every
            if type(layer) in (nn.Linear, Conv1D)
        }
        self._apply()

    def _apply(self) -> None:
        for layer, packed in self.layers.items():
            vars(layer)["forward"] = packed

    @contextmanager
    def suspended(self) -> Iterator[None]:
        for layer in self.layers:
            del vars(layer)["forward"]
        try:
            yield
        finally:
            self._apply()
