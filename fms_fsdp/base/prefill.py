"""Running text through the model's cache in slices, so that memory grows only as the text does, and keeping the keys,
values and hidden states of shared prefixes, so that each is run once."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fms_fsdp.backends.devices import upload
from fms_fsdp.base.models.cache import KVCache
from fms_fsdp.base.models.footprint import PREFIX_CACHE_BYTES, SLICE_TOKENS
from fms_fsdp.base.models.interface import BaseModel
from fms_fsdp.base.trace import FINAL, positions_in_documents

States = dict[int, Tensor]  # layer -> [tokens, width]


@dataclass(frozen=True)
class _Prefix:
    """Without the shorter prefixes that it continues."""

    saved: Any  # by the cache
    states: States
    nbytes: float


# Of each model, the least recently used first.
_KEPT: WeakKeyDictionary[BaseModel, OrderedDict[Any, _Prefix]] = WeakKeyDictionary()


def prefill(base: BaseModel, cache: KVCache, tokens: Tensor, documents: Tensor, layers: Iterable[int]) -> States:
    """Add one row of documents to the cache. Each continues the text that is there, and sees no other."""
    past, slots = cache.length, torch.arange(len(tokens), device=base.device)
    positions, parts = past + positions_in_documents(documents[None]), []
    starts = slots - upload(positions[0] - past, base.device)  # of each token's document
    for part in torch.arange(len(tokens)).tensor_split(-(-len(tokens) // SLICE_TOKENS[base.device.type])):
        new, visible = slice(int(part[0]), int(part[-1]) + 1), None
        if base.fast_path:
            keys = torch.arange(-past, new.stop, device=base.device)
            visible = ((keys < 0) | (keys >= starts[new, None]) & (keys <= slots[new, None]))[None]
        parts.append(base.run(tokens[None, new], positions[:, new], visible, cache, layers))
    return {layer: torch.cat([part[layer][0] for part in parts]) for layer in parts[0]}


def load_prefixes(
    base: BaseModel, cache: KVCache, tokens: Tensor, cuts: Sequence[int], layers: Iterable[int]
) -> list[States]:
    """Put the prefixes of `tokens` that end at `cuts` into an empty cache, and give the states of each.

    Each is computed on its own, so the numbers are the same whether it was kept or not.
    """
    kept, layers = _KEPT.setdefault(base, OrderedDict()), frozenset({FINAL, *layers})
    path: dict[Any, _Prefix] = {}
    for start, stop in pairwise([0, *cuts]):
        key = tokens[:stop].numpy().tobytes(), tuple(cut for cut in cuts if cut < stop), layers
        if key not in kept:
            own = base.new_cache(stop)
            for earlier in path.values():
                own.restore(earlier.saved)
            states = prefill(base, own, tokens[start:stop], torch.zeros_like(tokens[start:stop]), layers)
            saved_tokens = stop - start if base.fast_path else stop
            nbytes = base.footprint.cache(1, saved_tokens) + base.footprint.states(stop - start, len(layers))
            kept[key] = _Prefix(own.saved(start), states, nbytes)
        path[key] = kept[key]
        cache.restore(kept[key].saved)
    for key in reversed(path):
        kept.move_to_end(key)
    while len(kept) > len(path) and sum(x.nbytes for x in kept.values()) > PREFIX_CACHE_BYTES[base.device.type]:
        kept.popitem(last=False)
    return [prefix.states for prefix in path.values()]
