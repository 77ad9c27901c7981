"""Attention of many draft paths to one shared text, and of each path to the few keys of its own.

Keys and values travel together as `keys_values`, [..., key heads, 2 * head width].
"""

import copy
from collections.abc import Callable
from functools import cache, cached_property, partial
from itertools import repeat

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fms_fsdp.arithmetic import round_up
from fms_fsdp.backends import backend_of
from fms_fsdp.backends.devices import upload
from fms_fsdp.backends.fast_paths import agrees
from fms_fsdp.backends.flash import suits_flash
from fms_fsdp.base.trace import Trace
from speculator.drafters.layers.flash_attention import FlashLayout, FlashToText

# Fused kernels want head widths and lengths that are multiples of this.
ALIGNMENT = 8
# A block's keys are rounded up to a multiple of this, to make few shapes.
KEY_STEP = 64
# With more pairs of a query and a key, the blocks' masks are not kept for the backward pass.
MOST_KEPT_PAIRS = 2**25
# From a slice of the paths, their mask [rows, paths, length].
Masks = Callable[[slice], Tensor]


class Visibility:
    """A query in packed rows sees its own slot, and what came before it in its chat."""

    def __init__(self, trace: Trace, slots: Tensor, asked: Tensor | None = None) -> None:
        """Queries are at `slots` [rows, queries], on the device. The results of those outside `asked` [rows, length],
        which is on the host, count for nothing. By default those are the anchors that a target follows."""
        self.trace, self.slots = trace, slots
        self.asked = trace.mask.roll(-1, dims=1) if asked is None else asked
        self.positions, self._ends = upload(trace.positions, slots.device), upload(trace.ends, slots.device)

    @classmethod
    def of_every_slot(cls, trace: Trace, device: torch.device) -> "Visibility":
        return cls(trace, torch.arange(trace.tokens.shape[1], device=device).expand_as(trace.tokens), trace.ends > 0)

    @cached_property
    def flash_layout(self) -> FlashLayout:
        return FlashLayout(self.trace, self.asked, self.slots.device)

    def of(self, queries: slice) -> "Visibility":
        """For only some of each row's queries. It shares a layout that has been made already."""
        some = copy.copy(self)
        some.slots = self.slots[:, queries]
        return some

    def mask(self, window: int | None, queries: slice) -> Tensor:
        """`window` is the most positions that a query sees."""
        slots = self.slots[:, queries]
        index = torch.arange(self._ends.shape[1], device=slots.device)
        seen = (index <= slots[..., None]) & (slots[..., None] < self._ends[:, None])
        return (
            seen & (self.positions[:, None] > self.positions.gather(1, slots)[..., None] - window) if window else seen
        )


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
    backend = backend_of(query.device)
    if isinstance(visible, Visibility):
        width, windowed = query.shape[-1], bool(window)
        if suits_flash(query.device, query.dtype) and _flash_agrees(query.device, query.dtype, width, windowed):
            return _flash(query, shared, own, visible, window, causal)
        in_blocks = _by_matmuls if backend.drops_hidden_keys else _masked
        return in_blocks(query, shared, own, partial(visible.mask, window), causal)
    if visible is not None and window:
        visible = visible & (visible.cumsum(-1) > visible.sum(-1, keepdim=True) - window)
    if visible is None or visible.shape[1] <= backend.few_queries:
        return _plain(query, shared, own, visible, causal)
    # Finding the hidden keys reads the mask's values, which a captured step must not.
    drops_keys = backend.drops_hidden_keys and visible.shape[1] > backend.attention_queries
    return (_by_matmuls if drops_keys else _masked)(query, shared, own, lambda paths: visible[:, paths], causal)


@torch.compiler.disable
def _flash(
    query: Tensor, shared: Tensor, own: Tensor | None, visible: Visibility, window: int | None, causal: bool = False
) -> Tensor:
    """A path's slots all see the same keys, so the kernel takes them as further heads."""
    grouped, from_own, own_total = _grouped(query, shared), None, None
    if own is not None:
        scores = _own_scores(grouped, own, causal)
        from_own = _as_heads(_own_values(scores.softmax(dim=-1), own)).to(query.dtype)
        own_total = _as_heads(scores.logsumexp(dim=-1))
    layout = visible.flash_layout, window, visible.slots
    mixed = FlashToText.apply(*layout, _as_heads(grouped), shared, from_own, own_total)
    return mixed.unflatten(2, (shared.shape[2], query.shape[2], -1)).transpose(2, 3).flatten(3)


def _as_heads(grouped: Tensor) -> Tensor:
    """[rows, paths, slots, key heads, group, ...] -> [rows, paths, key heads * slots * group, ...]"""
    return grouped.transpose(2, 3).flatten(2, 4)


@torch.compiler.disable
@cache
def _flash_agrees(device: torch.device, dtype: torch.dtype, width: int, windowed: bool) -> bool:
    random, slots, window = torch.Generator().manual_seed(0), torch.arange(24).expand(2, -1), 3 if windowed else None
    shapes = (2, 12, 2, 4, width), (2, 24, 2, 2 * width), (2, 12, 2, 2, 2 * width), (2, 12, 2, 4 * width)
    *inputs, direction = (torch.randn(shape, generator=random).to(device, dtype) for shape in shapes)
    # Short documents that continue a prefix, so that seeing a neighbour would change most of them.
    text = Trace(slots, slots // 6, slots >= 0, {}, torch.where(slots < 6, 24, (slots // 6 + 1) * 6))
    visible = Visibility(text, upload(slots[:, 1::2], device), slots % 2 == 1)

    def with_gradients(fast: bool) -> list[Tensor]:
        # The check may run inside a checkpointed pass, whose record of saved tensors it must stay out of.
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(torch.detach, torch.detach):
            query, shared, own = leaves = [tensor.clone().requires_grad_() for tensor in inputs]
            if fast:
                output = _flash(query, shared, own, visible, window)
            else:
                output = _plain(query, shared, own, visible.mask(window, slice(None)))
            return [output.detach(), *torch.autograd.grad(output, leaves, direction)]

    return agrees("Flash attention in the drafter", lambda: with_gradients(True), lambda: with_gradients(False))


def _by_matmuls(query: Tensor, shared: Tensor, own: Tensor | None, visible: Masks, causal: bool) -> Tensor:
    """The plain formula on a few paths at a time, and on the keys that those see. A CPU's fused kernel is slower."""

    def attend_block(span: slice, query: Tensor, own: Tensor | None, shared: Tensor) -> Tensor:
        seen = (mask := visible(span)).flatten(0, 1).any(0)
        kept = seen.byte().argsort(descending=True, stable=True)[: round_up(int(seen.sum()), KEY_STEP)]
        return _plain(query, shared.index_select(1, kept), own, mask.index_select(2, kept), causal)

    return _in_blocks(attend_block, query, own, shared, pairs=query.shape[:4].numel() * shared.shape[1])


def _in_blocks(
    attend_block: Callable[..., Tensor], query: Tensor, own: Tensor | None, *text: Tensor, pairs: int
) -> Tensor:
    """Each call gets a slice of the paths, their queries and their own keys, and the whole `text`."""
    size = max(backend_of(query.device).attention_queries // query.shape[2], 1)
    run = partial(checkpoint, attend_block, use_reentrant=False) if pairs > MOST_KEPT_PAIRS else attend_block
    parts = enumerate(zip(query.split(size, dim=1), repeat(None) if own is None else own.split(size, dim=1)))
    return torch.cat([run(slice(n * size, (n + 1) * size), *part, *text) for n, part in parts], dim=1)


def _masked(query: Tensor, shared: Tensor, own: Tensor | None, visible: Masks, causal: bool) -> Tensor:
    heads, width = query.shape[3:]
    key, value = shared.repeat_interleave(heads // shared.shape[2], dim=2).chunk(2, dim=-1)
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

    def with_extra_key(paths: slice) -> Tensor:
        return F.pad(F.pad(visible(paths), (ALIGNMENT - 1, 0)), (1, 0), value=True)

    output = _fused(query, key, value, with_extra_key, width)
    from_shared, weight, _ = output.split([width, 1, ALIGNMENT - 1], dim=-1)
    return torch.addcmul(from_shared, weight, from_own).flatten(-2)


def _fused(query: Tensor, key: Tensor, value: Tensor, visible: Masks, width: int) -> Tensor:
    rows, paths, slots = query.shape[:3]

    def attend_block(span: slice, queries: Tensor, _: None, key: Tensor, value: Tensor) -> Tensor:
        queries, key, value = (tensor.transpose(1, 2) for tensor in (queries.flatten(1, 2), key, value))
        mask = visible(span).repeat_interleave(slots, dim=1)[:, None]
        return F.scaled_dot_product_attention(queries, key, value, mask, scale=width**-0.5).transpose(1, 2)

    mixed = _in_blocks(attend_block, query, None, key, value, pairs=rows * paths * slots * key.shape[1])
    return mixed.unflatten(1, (paths, slots))


def _plain(query: Tensor, shared: Tensor, own: Tensor | None, visible: Tensor | None, causal: bool = False) -> Tensor:
    """The plain formula. The key head comes first in between, so that no matmul has to move the scores."""
    query, (key, value) = _grouped(query, shared), shared.transpose(1, 2).chunk(2, dim=-1)
    by_key_head, length = query.movedim(3, 1) * query.shape[-1] ** -0.5, shared.shape[1]
    scores = (by_key_head.flatten(2, 4) @ key.mT).unflatten(2, by_key_head.shape[2:5])
    if visible is not None:
        scores = scores + scores.new_zeros(visible.shape).masked_fill_(~visible, -torch.inf)[:, None, :, None, None]
    if own is not None:
        scores = torch.cat([scores, _own_scores(query, own, causal).movedim(3, 1).to(scores.dtype)], dim=-1)
    weights = scores.softmax(dim=-1).to(value.dtype)
    to_shared, to_own = (weights, weights) if own is None else weights.split([length, own.shape[2]], dim=-1)
    mixed = (to_shared.flatten(2, 4) @ value).unflatten(2, by_key_head.shape[2:5]).movedim(1, 3)
    return (mixed if own is None else mixed + _own_values(to_own.movedim(1, 3), own)).flatten(-3)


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
