"""Attention to a static cache, on the kernel in cache_attention.c."""

from typing import Any

from torch import Tensor

from fms_fsdp.backends.x86 import library

# Slots and head widths come in multiples of this, which is a whole number of vectors on every processor.
BLOCK = 16


def has_attention_kernel(config: Any, embedding: Tensor) -> bool:
    """Whether `suits_attention` will hold for this model, on a cache of whole blocks."""
    widths = (
        getattr(x, "head_dim", None) or x.hidden_size // getattr(x, "num_attention_heads", 1)
        for x in config.per_layer_config
    )
    suited = bool(library.KERNELS) and embedding.is_cpu and embedding.dtype in library.DTYPES
    return suited and all(width % BLOCK == 0 for width in widths)


def suits_attention(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> bool:
    if not (library.KERNELS and query.is_cpu and mask is not None and mask.is_floating_point()):
        return False
    rows, _, tokens, _ = query.shape
    return (
        len(mask) in (1, rows)
        and mask.shape[1:] == (1, tokens, keys.shape[2])
        and keys.dtype == values.dtype in library.DTYPES
        and query.stride(3) == mask.stride(3) == 1
        and all(
            x.stride()[2:] == (x.shape[3], 1) and x.shape[2] % BLOCK == x.shape[3] % BLOCK == 0 for x in (keys, values)
        )
    )


def attend(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float) -> Tensor:
    """[rows, tokens, heads, width], from tensors that are [rows, heads, tokens or slots, width]."""
    (rows, heads, tokens, _), (_, key_heads, slots, key_width) = query.shape, keys.shape
    dtype, query, mask = query.dtype, query.float(), mask.float()
    result = query.new_empty(rows, tokens, heads, values.shape[3])
    arguments: list[library.Argument] = [
        query,
        *query.stride()[:3],
        keys,
        *keys.stride()[:2],
        values,
        *values.stride()[:2],
    ]
    arguments += [mask, mask.stride(0) * (len(mask) > 1), mask.stride(2), library.constant(scale), result]
    sizes = rows, key_heads, heads // key_heads, tokens, slots, key_width, values.shape[3], keys.element_size()
    library.call("attend", *arguments, *sizes)
    return result.to(dtype)
