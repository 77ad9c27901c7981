"""Attention for generating many rows on a CPU that has no kernel of ours. Reading the cache is most of the work.

torch's matrix products are slow on thousands of tiny matrices, and copy any slice of the cache first. But both of
attention's products are weighted sums of stored vectors, which `embedding_bag` reads in place at the memory's speed.
For the scores, that needs keys stored with their slots, not their features, side by side.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

# From this many rows on, it pays.
MANY_ROWS = 16
# Scores are made for this many slots at a time.
BLOCK = 32


def reads_in_place(keys: Tensor) -> bool:
    return keys.is_cpu and len(keys) >= MANY_ROWS


def key_storage(like: Tensor, capacity: int) -> Tensor:
    """Room for [rows, heads, capacity, size] keys, laid out for `attend_in_place`."""
    rows, heads, _, size = like.shape
    return like.new_empty(rows, heads, size, -(-capacity // BLOCK) * BLOCK).mT


def is_laid_out(keys: Tensor) -> bool:
    return keys.is_cpu and keys.stride(2) == 1 and keys.stride(3) % BLOCK == 0


def attend_in_place(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    """`query` is [rows, key heads, queries, size], and scaled. The keys and values are the cache's filled slots."""
    rows, heads, queries, size = query.shape
    length, blocks = keys.shape[2], -(-keys.shape[2] // BLOCK)
    # Strides in units of what a bag sums: a block of one feature of the keys, and one slot's value.
    block_step, slot_step = keys.stride(3) // BLOCK, values.stride(1) // values.shape[3]
    features = _grid((rows * heads, size * block_step), (queries, 0), (blocks, 1), (size, block_step))
    scores = _weighted_sums(keys, BLOCK, features, query[:, :, :, None].expand(-1, -1, -1, blocks, -1))
    scores = scores.view(rows, heads, queries, -1)[..., :length]
    weights = (scores if mask is None else scores + mask).softmax(-1)
    slots = _grid((rows * heads, slot_step), (queries, 0), (length, 1))
    return _weighted_sums(values, values.shape[3], slots, weights).view(rows, heads, queries, -1)


def _weighted_sums(stored: Tensor, width: int, indices: Tensor, weights: Tensor) -> Tensor:
    table = stored.as_strided((len(stored) * stored.stride(0) // width, width), (width, 1))
    return F.embedding_bag(indices, table, mode="sum", per_sample_weights=weights.reshape(indices.shape))


@functools.lru_cache(2)  # every layer of a pass asks for the same two
def _grid(*axes: tuple[int, int]) -> Tensor:
    """The offsets of a grid whose axes have these counts and steps, with a row for each line along the last."""
    offsets = torch.zeros((), dtype=torch.int32)
    for count, step in axes:
        offsets = offsets[..., None] + step * torch.arange(count, dtype=torch.int32)
    return offsets.flatten(0, -2)
