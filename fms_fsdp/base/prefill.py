"""The hidden states of given text. Every token's are those of the model after its whole prompt.

Long text goes through the KV cache in slices, so that memory grows only as the text does. The keys, values and hidden
states of shared prefixes are kept, so that each is run once.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fms_fsdp.arithmetic import ceil_div
from fms_fsdp.backends.devices import upload
from fms_fsdp.base.models.cache import KVCache
from fms_fsdp.base.models.interface import BaseModel, States
from fms_fsdp.base.trace import FINAL, PADDING, Span, Trace, document_ends, positions_in_documents
from fms_fsdp.data.stream.images import has_images


@dataclass(frozen=True)
class Prefix:
    """Without the shorter prefixes that it continues."""

    saved: Any  # by the cache
    states: States  # [tokens, width]
    nbytes: float


# Of each model, the least recently used first.
_KEPT: WeakKeyDictionary[BaseModel, OrderedDict[Any, Prefix]] = WeakKeyDictionary()


def prefill(base: BaseModel, cache: KVCache, tokens: Tensor, documents: Tensor, layers: Iterable[int]) -> States:
    """Add one row of documents to the cache. Each continues the text that is there, and sees no other."""
    past, slots = cache.length, torch.arange(len(tokens), device=base.device)
    positions, parts = past + positions_in_documents(documents[None]), []
    starts = slots - upload(positions[0] - past, base.device)  # of each token's document
    for part in torch.arange(len(tokens)).tensor_split(ceil_div(len(tokens), base.backend.prefill_tokens)):
        new, visible = slice(int(part[0]), int(part[-1]) + 1), None
        if base.fast_path:
            keys = torch.arange(-past, new.stop, device=base.device)
            visible = ((keys < 0) | (keys >= starts[new, None]) & (keys <= slots[new, None]))[None]
        parts.append(base.run(tokens[None, new], positions[:, new], visible, cache, layers))
    return {layer: torch.cat([part[layer][0] for part in parts]) for layer in parts[0]}


def shared_prefixes(base: BaseModel, tokens: Tensor, cuts: Sequence[int], layers: Iterable[int]) -> list[Prefix]:
    """Those of `tokens` that end at `cuts`.

    Each is computed on its own, so the numbers are the same whether it was kept or not.
    """
    kept, layers = _KEPT.setdefault(base, OrderedDict()), frozenset({FINAL, *layers})
    path: dict[Any, Prefix] = {}
    for start, stop in pairwise([0, *cuts]):
        key = tokens[:stop].numpy().tobytes(), tuple(cut for cut in cuts if cut < stop), layers
        if key not in kept:
            own = base.new_cache(stop)
            for earlier in path.values():
                own.restore(earlier.saved)
            states = prefill(base, own, tokens[start:stop], torch.zeros_like(tokens[start:stop]), layers)
            saved_tokens = stop - start if base.fast_path else stop
            nbytes = base.footprint.cache(1, saved_tokens) + base.footprint.states(stop - start, len(layers))
            kept[key] = Prefix(own.saved(start), states, nbytes)
        path[key] = kept[key]
    for key in reversed(path):
        kept.move_to_end(key)
    while len(kept) > len(path) and sum(x.nbytes for x in kept.values()) > base.backend.prefix_cache_bytes:
        kept.popitem(last=False)
    return [*path.values()]


@torch.no_grad()
def read(base: BaseModel, text: Trace, layers: Iterable[int] = ()) -> Trace:
    """`text` with its states. Under a sharded model every rank must call this together."""
    base = base.seeing(has_images(text.tokens.numpy()))
    layers, longest = {FINAL, *layers}, base.longest_read
    is_plain = torch.equal(text.ends, document_ends(text.documents)) and not (text.documents == PADDING).any()
    with base.in_step():
        if is_plain and text.tokens.shape[1] <= longest:
            return base.read(text.tokens, text.documents, text.mask, layers)
        states = {k: base.embedding.new_zeros(text.tokens.numel(), base.head.weight.shape[1]) for k in layers}
        for slots, found in _read_spans(base, text, layers):
            for layer in layers:
                states[layer][upload(slots, base.device)] = found[layer]
    return replace(text, states={layer: flat.unflatten(0, text.tokens.shape) for layer, flat in states.items()})


def _read_spans(base: BaseModel, text: Trace, layers: set[int]) -> Iterator[tuple[Tensor, States]]:
    """Slots, and their states."""
    tokens, after = text.tokens.flatten(), defaultdict(list)
    for span in text.spans():
        if not span.is_prefix:
            after[span.prefixes if base.continues_cache else ()].append(span)
    for prefixes, spans in after.items():
        # Only our own cache can hide one document from the next.
        after_prefix = base.backend.prefill_tokens if base.fast_path else 0
        most = after_prefix if prefixes else base.longest_read
        for batch in _batches(spans, most, shared=sum(map(len, prefixes))):
            slots = torch.cat(batch)
            documents = torch.arange(len(batch)).repeat_interleave(torch.tensor([len(own) for own in batch]))
            if not base.continues_cache or (not prefixes and len(slots) <= most):
                trace = base.read(tokens[None, slots], documents[None], documents[None] >= 0, layers)
                yield slots, {layer: states[0] for layer, states in trace.states.items()}
                continue
            cuts = spans[0].cuts
            cache = base.new_cache(max(cuts, default=0) + len(slots))
            for own, prefix in zip(prefixes, shared_prefixes(base, tokens[spans[0].slots], cuts, layers)):
                cache.restore(prefix.saved)
                yield torch.arange(own.start, own.stop), prefix.states
            yield slots, prefill(base, cache, tokens[slots], documents, layers)


def _batches(spans: list[Span], most: int, shared: int) -> Iterator[list[Tensor]]:
    """Each text's slots after the `shared` ones, in batches of `most` slots, or of one text."""
    batch: list[Tensor] = []
    for own in (span.slots[shared:] for span in spans):
        if batch and sum(map(len, batch)) + len(own) > most:
            yield batch
            batch = []
        batch.append(own)
    yield batch
