"""Attention of many draft paths to one shared text, and of each path to the few keys of its own.

Keys and values travel together as `keys_values`, [..., key heads, 2 * head width].
"""

from dataclasses import dataclass, replace
from functools import cache, cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from fms_fsdp.base.flash import PackedRows, sample_rows, suits_flash
from fms_fsdp.devices import upload
from fms_fsdp.fast_paths import agrees
from speculator.drafters.flash_attention import FlashToText

# Fused kernels want head widths and lengths that are multiples of this.
ALIGNMENT = 8
# A CPU's kernel works through every key, masked or not. So there the queries go in blocks, each with the keys up to the
# last one that it sees, which halves the work on a long row. Those are rounded up, to make few shapes.
CPU_QUERIES, CPU_KEY_STEP = 256, 64
# For so few, a GPU is sooner done with the plain formula than with preparing a fused kernel for a new shape.
FEW_PATHS = 64


@dataclass(frozen=True)
class Visibility:
    """An entry of packed rows sees its own position, and what came before it in its document."""

    positions: Tensor  # [rows, entries]
    rows: PackedRows
    window: int | None = None  # the most positions that it sees

    @cached_property
    def mask(self) -> Tensor:
        """[rows, entries, length]"""
        positions, documents = self.positions, upload(self.rows.documents, self.positions.device)
        index = torch.arange(documents.shape[1], device=documents.device)
        last = positions[:, :, None]
        seen = (documents.gather(1, positions)[:, :, None] == documents[:, None]) & (index <= last)
        return seen & (index > last - self.window) if self.window else seen


def visible_from(positions: Tensor, documents: Tensor) -> Visibility:
    """Give the trace's own `documents`, which are on the host."""
    return Visibility(positions, PackedRows(documents.cpu(), positions.device))


def attend(
    query: Tensor,
    shared: Tensor,
    own: Tensor | None = None,
    visible: Visibility | Tensor | None = None,
    window: int | None = None,
    causal: bool = False,
) -> Tensor:
    """[rows, paths, slots, heads * head width], from

    query    [rows, paths, slots, heads, head width]
    shared   [rows, length, key heads, 2 * head width]
    own      [rows, paths, keys, key heads, 2 * head width], which every slot of the path sees
    visible  a Visibility, or a mask [rows, paths or 1, length]; None where every path sees the whole text
    window   how many of the last visible positions a path sees, if not all. Only with `visible`
    causal   the slots are the last of the path's own keys, and each sees no later one
    """
    if isinstance(visible, Visibility):
        visible = replace(visible, window=window) if window else visible
        width, windowed = query.shape[-1], bool(window)
        if suits_flash(query.device, query.dtype) and _flash_agrees(query.device, query.dtype, width, windowed):
            return _flash(query, shared, own, visible, causal)
        return _masked(query, shared, own, visible.mask, causal)
    if visible is not None and window:
        visible = visible & (visible.cumsum(-1) > visible.sum(-1, keepdim=True) - window)
    if visible is None or visible.shape[1] <= (FEW_PATHS if query.is_cuda else 1):
        return _plain(query, shared, own, visible, causal)
    return _masked(query, shared, own, visible, causal)


@torch.compiler.disable
def _flash(query: Tensor, shared: Tensor, own: Tensor | None, visible: Visibility, causal: bool = False) -> Tensor:
    """A path's slots all see the same keys, so the kernel takes them as further heads."""
    grouped, from_own, own_total = _grouped(query, shared), None, None
    if own is not None:
        scores = _own_scores(grouped, own, causal)
        from_own = _as_heads(_own_values(scores.softmax(dim=-1), own)).to(query.dtype)
        own_total = _as_heads(scores.logsumexp(dim=-1))
    layout = visible.rows, visible.window, visible.positions
    mixed = FlashToText.apply(*layout, _as_heads(grouped), shared, from_own, own_total)
    return mixed.unflatten(2, (shared.shape[2], query.shape[2], -1)).transpose(2, 3).flatten(3)


def _as_heads(grouped: Tensor) -> Tensor:
    """[rows, paths, slots, key heads, group, ...] -> [rows, paths, key heads * slots * group, ...]"""
    return grouped.transpose(2, 3).flatten(2, 4)


@torch.compiler.disable
@cache
def _flash_agrees(device: torch.device, dtype: torch.dtype, width: int, windowed: bool) -> bool:
    random, rows = torch.Generator().manual_seed(0), sample_rows(device)
    shapes = (2, 12, 2, 4, width), (2, 24, 2, 2 * width), (2, 12, 2, 2, 2 * width), (2, 12, 2, 4 * width)
    *inputs, direction = (torch.randn(shape, generator=random).to(device, dtype) for shape in shapes)
    visible = Visibility(torch.arange(1, 24, 2, device=device).expand(2, -1), rows, 3 if windowed else None)

    def with_gradients(fast: bool) -> list[Tensor]:
        # The check may run inside a checkpointed pass, whose record of saved tensors it must stay out of.
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(torch.detach, torch.detach):
            query, shared, own = leaves = [tensor.clone().requires_grad_() for tensor in inputs]
            output = _flash(query, shared, own, visible) if fast else _plain(query, shared, own, visible.mask)
            return [output.detach(), *torch.autograd.grad(output, leaves, direction)]

    return agrees("Flash attention in the drafter", lambda: with_gradients(True), lambda: with_gradients(False))


def _masked(query: Tensor, shared: Tensor, own: Tensor | None, visible: Tensor, causal: bool = False) -> Tensor:
    slots, heads, width = query.shape[2:]
    key, value = shared.repeat_interleave(heads // shared.shape[2], dim=2).chunk(2, dim=-1)
    visible = visible.repeat_interleave(slots, dim=1)
    if own is None:
        return _fused(query, key, value, visible, width).flatten(-2)

    # Laying every path's keys beside the text would square the count of paths. Instead one extra key stands for them
    # all: extra columns give it the score of their log-sum-exp, and read back the weight that it won.
    scores = _own_scores(_grouped(query, own), own, causal)
    from_own = _own_values(scores.softmax(dim=-1), own).flatten(3, 4)
    total = scores.logsumexp(dim=-1, keepdim=True).flatten(3, 4) * width**0.5
    coarse = total.to(query.dtype)
    # Two columns, since one bfloat16 holds a score too roughly.
    query = F.pad(torch.cat([query, coarse, (total - coarse).to(query.dtype)], dim=-1), (0, ALIGNMENT - 2))
    key, value = (F.pad(half, (0, ALIGNMENT, 0, 0, ALIGNMENT, 0)) for half in (key, value))
    key[:, 0, :, width:] = value[:, 0, :, width:] = 1
    visible = F.pad(visible, (ALIGNMENT, 0))
    visible[:, :, 0] = True
    from_shared, weight, _ = _fused(query, key, value, visible, width).split([width, 1, ALIGNMENT - 1], dim=-1)
    return torch.addcmul(from_shared, weight, from_own).flatten(-2)


def _fused(query: Tensor, key: Tensor, value: Tensor, visible: Tensor, width: int) -> Tensor:
    query_heads, key, value = (tensor.transpose(1, 2) for tensor in (query.flatten(1, 2), key, value))
    size = CPU_QUERIES if query.is_cpu else visible.shape[1]
    blocks = []
    for queries, mask in zip(query_heads.split(size, dim=2), visible[:, None].split(size, dim=2)):
        last = int(mask.flatten(0, 2).any(0).nonzero()[-1]) if size < visible.shape[1] else mask.shape[-1]
        seen = slice((last // CPU_KEY_STEP + 1) * CPU_KEY_STEP)
        pair = key[:, :, seen], value[:, :, seen]
        blocks.append(F.scaled_dot_product_attention(queries, *pair, mask[..., seen], scale=width**-0.5))
    return torch.cat([block.transpose(1, 2) for block in blocks], dim=1).unflatten(1, query.shape[1:3])


def _plain(query: Tensor, shared: Tensor, own: Tensor | None, visible: Tensor | None, causal: bool = False) -> Tensor:
    """The plain formula, which is the faster one for the few queries of a decoding step."""
    query = _grouped(query, shared)
    key, value = shared.chunk(2, dim=-1)
    scores = torch.einsum("rpskgd,rlkd->rpskgl", query, key).float() * query.shape[-1] ** -0.5
    if visible is not None:
        scores = scores.masked_fill(~visible[:, :, None, None, None], -torch.inf)
    if own is not None:
        scores = torch.cat([scores, _own_scores(query, own, causal)], dim=-1)
    weights, length = scores.softmax(dim=-1).to(value.dtype), shared.shape[1]
    mixed = torch.einsum("rpskgl,rlkd->rpskgd", weights[..., :length], value)
    return (mixed if own is None else mixed + _own_values(weights[..., length:], own)).flatten(-3)


def _grouped(query: Tensor, keys_values: Tensor) -> Tensor:
    """Split the heads by the key head that they share."""
    return query.unflatten(3, (keys_values.shape[-2], -1))


def _own_scores(query: Tensor, own: Tensor, causal: bool) -> Tensor:
    slots, keys, width = query.shape[2], own.shape[2], query.shape[-1]
    scores = torch.einsum("rpskgd,rpokd->rpskgo", query, own[..., :width]).float() * width**-0.5
    if not causal:
        return scores
    index = torch.arange(keys, device=own.device)
    return scores.masked_fill(index > index[-slots:, None, None, None], -torch.inf)


def _own_values(weights: Tensor, own: Tensor) -> Tensor:
    return torch.einsum("rpskgo,rpokd->rpskgd", weights.to(own.dtype), own.chunk(2, dim=-1)[1])
