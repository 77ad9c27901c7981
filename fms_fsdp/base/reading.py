"""The hidden states of packed rows: every token's are those of the model after its whole prompt."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from fms_fsdp.backends.devices import upload
from fms_fsdp.base.models.footprint import SLICE_TOKENS
from fms_fsdp.base.models.interface import BaseModel
from fms_fsdp.base.prefill import States, load_prefixes, prefill
from fms_fsdp.base.trace import FINAL, PADDING, Span, Trace, document_ends


@torch.no_grad()
def read(base: BaseModel, text: Trace, layers: Iterable[int] = ()) -> Trace:
    """`text` with its states. Under a sharded model every rank must call this together."""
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
        most = base.longest_read if not prefixes else SLICE_TOKENS[base.device.type] if base.fast_path else 0
        for batch in _batches(spans, most, shared=sum(map(len, prefixes))):
            slots = torch.cat(batch)
            documents = torch.arange(len(batch)).repeat_interleave(torch.tensor([len(own) for own in batch]))
            if not base.continues_cache or (not prefixes and len(slots) <= most):
                trace = base.read(tokens[None, slots], documents[None], documents[None] >= 0, layers)
                yield slots, {layer: states[0] for layer, states in trace.states.items()}
                continue
            cuts = spans[0].cuts
            cache = base.new_cache(max(cuts, default=0) + len(slots))
            for prefix, states in zip(prefixes, load_prefixes(base, cache, tokens[spans[0].slots], cuts, layers)):
                yield torch.arange(prefix.start, prefix.stop), states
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
