"""What the base model gives a learner: tokens with their hidden states."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fms_fsdp.backends.devices import upload

# Layer `k` means the input of block `k`, as in transformers' `hidden_states[k]`. FINAL is what the head reads.
FINAL = -1
# The document that fills a row up to the length of the others. The model does not run it.
PADDING = -1


class Span(NamedTuple):
    """A document's slots, and those of the shared prefixes that it continues, with the rows laid end to end."""

    own: range
    prefixes: tuple[range, ...]
    is_prefix: bool

    @property
    def slots(self) -> Tensor:
        """Of its whole text, from position 0."""
        return torch.cat([torch.arange(part.start, part.stop) for part in (*self.prefixes, self.own)])

    @property
    def cuts(self) -> tuple[int, ...]:
        """The positions at which its prefixes end."""
        return tuple(accumulate(map(len, self.prefixes)))


@dataclass
class Trace:
    """Rows of text as the base model saw them. Nothing downstream knows if they were read, generated or replayed.

    A prefix that several of a row's chats share is there once, as a document that is followed by all that continue it.
    The four small tensors stay on the host, so that choosing positions needs no host sync.
    """

    tokens: Tensor  # [rows, length]
    documents: Tensor  # [rows, length]; equal within a document, different between neighbours
    mask: Tensor  # [rows, length]; true where predicting this token counts
    states: dict[int, Tensor]  # layer -> [rows, length, width], on the device
    # [rows, length]; a token is seen from its own slot up to this one. Unset: where its document ends.
    ends: Any = None

    def __post_init__(self) -> None:
        if self.ends is None:
            self.ends = document_ends(self.documents)

    @property
    def positions(self) -> Tensor:
        """Each token's distance from the start of its chat."""
        rows, length = self.ends.shape
        ended = self.ends.new_zeros(rows, length + 1).scatter_add_(1, self.ends, torch.ones_like(self.ends))
        return torch.arange(length, device=ended.device) - ended[:, :-1].cumsum(1)

    def spans(self) -> Iterator[Span]:
        length = self.documents.shape[1]
        for row, (documents, ends) in enumerate(zip(self.documents, self.ends)):
            numbers, sizes = documents.unique_consecutive(return_counts=True)
            stops = sizes.cumsum(0)
            prefixes: dict[range, int] = {}
            for number, size, stop, end in zip(*(x.tolist() for x in (numbers, sizes, stops, ends[stops - 1]))):
                prefixes = {prefix: reach for prefix, reach in prefixes.items() if reach >= stop}
                own = range(row * length + stop - size, row * length + stop)
                if number != PADDING:
                    yield Span(own, tuple(prefixes), end > stop)
                prefixes[own] = end

    def to(self, device: torch.device) -> "Trace":
        return replace(self, states={layer: upload(state, device) for layer, state in self.states.items()})

    def select(self, rows: slice | list[int], length: int | None = None) -> "Trace":
        """A list of rows is copied, so that the others can be freed."""
        index = rows if isinstance(rows, slice) else torch.tensor(rows)
        states = {
            layer: state[index if isinstance(index, slice) else upload(index, state.device), :length]
            for layer, state in self.states.items()
        }
        tokens, documents, mask, ends = (x[rows, :length] for x in (self.tokens, self.documents, self.mask, self.ends))
        return Trace(tokens, documents, mask, states, ends.clamp(max=tokens.shape[1]))

    def in_one_row(self, slots: Tensor) -> "Trace":
        """These slots of the rows laid end to end, as one document."""
        tokens, mask = self.tokens.flatten()[None, slots], self.mask.flatten()[None, slots]
        states = {k: x.flatten(0, 1)[upload(slots, x.device)][None] for k, x in self.states.items()}
        return Trace(tokens, torch.zeros_like(tokens), mask, states)

    @classmethod
    def padded(cls, texts: list["Trace"]) -> "Trace":
        """A row for each of these traces of one document, with its padding as document 1."""
        lengths = torch.tensor([text.tokens.shape[1] for text in texts], dtype=torch.long)
        documents = (torch.arange(int(F.pad(lengths, (0, 1)).max())) >= lengths[:, None]).long()
        trace = cls(torch.zeros_like(documents), documents, documents < 0, {})
        for layer, like in texts[0].states.items() if texts else ():
            trace.states[layer] = like.new_zeros(*documents.shape, like.shape[2])
        for row, (text, length) in enumerate(zip(texts, lengths.tolist())):
            trace.tokens[row, :length], trace.mask[row, :length] = text.tokens[0], text.mask[0]
            for layer, states in trace.states.items():
                states[row, :length] = text.states[layer][0]
        return trace

    @classmethod
    def joined(cls, traces: list["Trace"], dim: int = 0) -> "Trace":
        """Of traces without shared prefixes."""
        tokens, documents, mask = (torch.cat(x, dim) for x in zip(*((t.tokens, t.documents, t.mask) for t in traces)))
        states = {layer: torch.cat([trace.states[layer] for trace in traces], dim) for layer in traces[0].states}
        return cls(tokens, documents, mask, states)


def positions_in_documents(documents: Tensor) -> Tensor:
    """Each token's distance from the start of its document."""
    index = torch.arange(documents.shape[1], device=documents.device).expand_as(documents)
    starts = torch.diff(documents, dim=1, prepend=documents[:, :1]) != 0
    return index - torch.where(starts, index, 0).cummax(dim=1).values


def document_ends(documents: Tensor) -> Tensor:
    """The slot after the last of each token's document."""
    after = torch.arange(1, documents.shape[1] + 1, device=documents.device)
    return after + positions_in_documents(documents.flip(1)).flip(1)
