"""Faster stand-ins for a frozen model's attention and linear layers."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.pytorch_utils import Conv1D

from fms_fsdp.backends.batch_attention import attend_in_place, is_laid_out
from fms_fsdp.backends.fast_paths import agrees
from fms_fsdp.backends.flash import PackedRows
from fms_fsdp.backends.layers import set_forwards
from fms_fsdp.backends.plain import Linear
from fms_fsdp.backends.x86.cache_attention import attend, suits_attention
from fms_fsdp.backends.x86.linear import Int8Linear, panel_linear, suits_int8

GROUPED_ATTENTION = "grouped"
# Up to this many queries, attention is bound by reading the cache, not by arithmetic.
FEW_QUERIES = 64


def additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """[rows, queries, keys] as the mask that attention takes, which is added to the scores of all heads."""
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min)[:, None]


@torch.compiler.disable
def grouped_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    packed_rows: PackedRows | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Attention that never copies the cache for a few queries."""
    rows, heads, queries, size = query.shape
    if packed_rows is not None:
        query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
        return packed_rows.attend(query, key, value, scaling or size**-0.5, sliding_window)[0], None
    if suits_attention(query, key, value, attention_mask):
        assert attention_mask is not None
        return attend(query, key, value, attention_mask, scaling or size**-0.5), None
    groups, key, value = heads // key.shape[1], key.to(query.dtype), value.to(query.dtype)
    if queries > 1 and (attention_mask is None or queries > FEW_QUERIES):
        if groups > 1:  # CUDA's fused kernels take either a mask or grouped heads
            key, value = key.repeat_interleave(groups, dim=1), value.repeat_interleave(groups, dim=1)
        output = F.scaled_dot_product_attention(
            query, key, value, attention_mask, is_causal=attention_mask is None, scale=scaling
        )
    elif key.is_cuda and _products_agree(key.device, key.dtype):
        output = _by_products(query, key, value, attention_mask, scaling or size**-0.5)
    elif not is_laid_out(key):
        output = F.scaled_dot_product_attention(query, key, value, attention_mask, scale=scaling, enable_gqa=True)
    else:  # query heads that share a key head are stacked as more queries
        if attention_mask is not None and queries > 1:
            attention_mask = attention_mask.repeat(1, 1, groups, 1)
        stacked = query.reshape(rows, key.shape[1], groups * queries, size)
        output = attend_in_place(stacked * (scaling or size**-0.5), key, value, attention_mask)
    return output.reshape(rows, heads, queries, -1).transpose(1, 2).contiguous(), None


def _by_products(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """The plain formula. CUDA's fused kernels give each head's few queries to one multiprocessor, which then reads a
    long cache alone."""
    rows, heads, queries, size = query.shape
    stacked = query.reshape(rows * key.shape[1], -1, size)  # query heads that share a key head, as more queries
    scores = torch.bmm(stacked, key.flatten(0, 1).mT, torch.float32).view(rows, heads, queries, -1)
    weights = (scores * scale if mask is None else torch.add(mask, scores, alpha=scale)).softmax(-1)
    return weights.to(value.dtype).view(*stacked.shape[:2], -1) @ value.flatten(0, 1)


@cache
def _products_agree(device: torch.device, dtype: torch.dtype) -> bool:
    random = torch.Generator().manual_seed(0)
    shapes = (2, 4, 3, 16), (2, 2, 8, 16), (2, 2, 8, 16), (2, 1, 3, 8)
    query, key, value, mask = (torch.randn(shape, generator=random).to(device, dtype) for shape in shapes)
    return agrees(
        "Attention by matrix products",
        lambda: [_by_products(query, key, value, mask, 0.3).view_as(query)],
        lambda: [F.scaled_dot_product_attention(query, key, value, mask, scale=0.3, enable_gqa=True)],
    )


AttentionInterface.register(GROUPED_ATTENTION, grouped_attention)


def packed_linear(weight: Tensor, bias: Tensor | None = None) -> Linear:
    """A frozen linear map, laid out once for the CPU's kernels.

    The stock kernel repacks the weights on every call with two rows or more, which doubles the cost of verifying a
    draft. Packed once, a few rows cost about as much as one: the time to read the weights.
    """
    weight, bias = weight.detach().contiguous(), None if bias is None else bias.detach()
    if own := panel_linear(weight, bias):
        return own
    reordered = torch.ops.mkldnn._reorder_linear_weight(weight, 8)
    return lambda values: torch.ops.mkldnn._linear_pointwise.default(values, reordered, bias, "none", [], "")


def can_pack(device: torch.device) -> bool:
    return device.type == "cpu" and torch.backends.mkldnn.is_available()


def rounded_linear(weight: Tensor, bias: Tensor | None = None) -> Linear:
    """In 8 bits where a kernel suits, for work that need not be exact."""
    if not suits_int8(weight):
        return packed_linear(weight, bias)
    return Int8Linear(weight.detach(), None if bias is None else bias.detach())


def packed_layers(module: nn.Module, pack: Callable[..., Linear] = packed_linear) -> dict[nn.Module, Linear]:
    every: Iterator[Any] = module.modules()
    return {
        layer: pack(layer.weight.T if type(layer) is Conv1D else layer.weight, layer.bias)
        for layer in every
        if type(layer) in (nn.Linear, Conv1D)
    }


@contextmanager
def with_forwards(forwards: Mapping[nn.Module, Callable[..., Any] | None]) -> Iterator[None]:
    """These modules run these functions, or their own for None, until the block ends."""
    before = {module: vars(module).get("forward") for module in forwards}
    set_forwards(forwards)
    try:
        yield
    finally:
        set_forwards(before)
