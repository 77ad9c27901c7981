"""Training rows and prompts as pure functions of their number: resuming needs one integer, on any number of ranks."""

import bisect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from fms_fsdp.arithmetic import ceil_div
from fms_fsdp.data.stream.corpus import Corpus
from fms_fsdp.data.stream.index import Part, answer_starts
from fms_fsdp.data.stream.order import Mixture, keyed, permute
from fms_fsdp.data.stream.packing import Piece, States, drafted
from fms_fsdp.errors import UserError


def prompt_bound(latest_answer: int, longest_text: int, length: int) -> int:
    """The most tokens in a prompt, given where a chat's answer starts at the latest and the longest plain document."""
    return max(latest_answer, min(longest_text, length))


class Stream:
    """Each data set's targets lie end to end in a ring, which every epoch cuts into rows and shuffles anew.

    A piece of running text comes alone, as in fms-fsdp. A chat's targets come with all the tokens before them.
    """

    def __init__(
        self,
        corpus: Corpus,
        length: int,
        seed: int,
        columns: dict[int, str] | None = None,
        held_out: bool = False,
        held: Mapping[Path, Sequence[States]] | None = None,
    ):
        """If states are wanted, `columns` are those of each layer, or they are `held` for each shard's documents."""
        self._corpus, self._seed, self._columns, self._held = corpus, seed, columns or {}, held
        # Tokens added to a row would have no values in the stored columns.
        self._bol, self._eol = (None, None) if columns else (corpus.options.bol_token, corpus.options.eol_token)
        self._body = length - (self._bol is not None) - (self._eol is not None)
        if self._body < 1:
            raise UserError(f"Rows of {length} tokens leave no room for data. Raise --seq_length.")
        self._parts = [corpus.part(dataset, held_out) for dataset in range(len(corpus.weights))]
        weights = [weight if len(part) else 0 for weight, part in zip(self._weights(), self._parts)]
        self._mixture = Mixture(weights)
        self._rows = [ceil_div(self._size(part), self._body) for part in self._parts]
        self.rows_in_all = sum(rows for rows, weight in zip(self._rows, weights) if weight)
        # The mixture's epoch ends where the first of its data sets starts over.
        self.rows_per_epoch = bisect.bisect(range(1, sum(self._rows) + 1), False, key=self._repeats) * any(weights)

    def _weights(self) -> Sequence[float]:
        return self._corpus.weights

    def _size(self, part: Part) -> int:
        return part.targets

    def _repeats(self, rows: int) -> bool:
        return any(taken > held for taken, held in zip(self._mixture.counts(rows), self._rows))

    def row(self, i: int) -> list[Piece]:
        dataset, taken = self._pick(i)
        epoch, place = divmod(taken, self._rows[dataset])
        key = keyed("row", self._seed, dataset, epoch)
        # Later epochs turn the ring, so that documents are not always cut in the same places.
        start = permute(place, self._rows[dataset], key) * self._body + (key if epoch else 0)
        pieces = list(self._pieces(dataset, start))
        if self._bol is not None and pieces:
            pieces[:1] = _with_token(pieces[0], self._bol, 0)
        if self._eol is not None and pieces:
            pieces[-1:] = _with_token(pieces[-1], self._eol, len(pieces[-1].tokens))
        return pieces

    def _pieces(self, dataset: int, start: int) -> Iterator[Piece]:
        part = self._parts[dataset]
        # A few chats are not read again and again to fill one row.
        size = part.targets if part.targets < min(self._body, part.tokens) else self._body
        for document, first, stop in _overlaps(part.target_ends, start, size):
            if not part.chats[document]:
                yield self._piece(dataset, document, first, stop)
                continue
            chat = self._piece(dataset, document)
            targets, index = drafted(chat.mask)[first:stop], np.arange(len(chat.mask))
            kept, mask = slice(targets[-1] + 1), chat.mask & (index >= targets[0] - 1)
            yield replace(chat, tokens=chat.tokens[kept], mask=mask[kept])

    def _piece(self, dataset: int, document: int, start: int = 0, stop: int | None = None) -> Piece:
        part = self._parts[dataset]
        text = self._corpus.read(dataset, part, document, (), start, stop)
        tokens, mask = text["tokens"], text.get("mask", np.ones(len(text["tokens"]), bool))
        cuts = self._corpus.prefixes.cuts(tokens[: mask.argmax()]) if part.chats[document] else ()

        def states(first: int, last: int) -> Mapping[int, torch.Tensor]:
            if self._held:
                shard, number = self._corpus.place_of(dataset, part, document)
                return self._held[shard][number](start + first, start + last)
            stored = self._corpus.read(dataset, part, document, [*self._columns.values()], start + first, start + last)
            return {layer: torch.tensor(stored[name]).view(torch.bfloat16) for layer, name in self._columns.items()}

        return Piece(tokens, mask, cuts, states if self._columns or self._held else None)

    def prompt(self, i: int, length: int) -> Piece:
        """A chat up to one of its assistant's turns, or up to `length` tokens from within a plain document."""
        dataset, taken = self._pick(i)
        epoch, place = divmod(taken, len(self._parts[dataset]))
        key = keyed("prompt", self._seed, dataset, epoch)
        number = permute(place, len(self._parts[dataset]), key)
        whole = self._piece(dataset, number)
        if len(turns := answer_starts({"mask": whole.mask})):
            span = slice(turns[epoch % len(turns)])  # later epochs go on to later turns
        else:  # nothing follows a document's closing delimiter, so a prompt stops short of it
            usable = max(len(whole.tokens) - 1, 1)
            start = keyed(key, number) % max(usable - length + 1, 1) if epoch else 0
            span = slice(start, min(start + length, usable))
        return Piece(whole.tokens[span], np.zeros_like(whole.mask[span]), whole.cuts)

    def longest_prompt(self, length: int) -> int:
        """No `prompt(i, length)` is longer than this."""
        return prompt_bound(self._corpus.latest_answer, self._corpus.longest_text, length)

    def _pick(self, i: int) -> tuple[int, int]:
        if not self.rows_per_epoch:
            raise IndexError("This part of the corpus is empty.")
        return self._mixture.pick(int(i))


class WholeChats(Stream):
    """For storing hidden states. Rows count tokens and never wrap, and a chat goes whole to its first row."""

    def _weights(self) -> Sequence[float]:
        return [weight * part.tokens / part.targets for weight, part in zip(self._corpus.weights, self._parts)]

    def _size(self, part: Part) -> int:
        return part.tokens

    def _pieces(self, dataset: int, start: int) -> Iterator[Piece]:
        part, start = self._parts[dataset], start % self._parts[dataset].tokens
        for document, first, stop in _overlaps(part.ends, start, min(self._body, part.tokens - start)):
            if not part.chats[document]:
                yield self._piece(dataset, document, first, stop)
            elif first == 0:
                yield self._piece(dataset, document)


def _overlaps(ends: np.ndarray, start: int, size: int) -> Iterator[tuple[int, int, int]]:
    """The documents under a span of the ring, each with the span's start and stop within it."""
    start %= int(ends[-1])
    document = int(ends.searchsorted(start, "right"))
    while size:
        begins = int(ends[document - 1]) if document else 0
        taken = min(int(ends[document]) - start, size)
        yield document, start - begins, start - begins + taken
        document, start, size = (document + 1) % len(ends), (start + taken) % int(ends[-1]), size - taken


def _with_token(piece: Piece, token: int, at: int) -> list[Piece]:
    """fms-fsdp's tokens at a row's ends join its text. They stay out of a chat, whose positions they would move."""
    if not piece.mask[1:].all():
        alone = Piece(np.array([token]), np.zeros(1, bool))
        return [piece, alone] if at else [alone, piece]
    return [Piece(np.insert(piece.tokens, at, token), np.insert(piece.mask, at, False))]


class DummyStream:
    """fms-fsdp's dummy data: token ids that count upwards, for timing a run without any files."""

    def __init__(self, vocab_size: int, length: int, seed: int):
        self._vocab_size, self._length, self._seed = vocab_size, length, seed
        self.rows_per_epoch = ceil_div(vocab_size, length)

    def row(self, i: int) -> list[Piece]:
        return [Piece(self._count(i, self._length), np.ones(self._length, bool))]

    def prompt(self, i: int, length: int) -> Piece:
        return Piece(self._count(i, length), np.zeros(length, bool))

    def longest_prompt(self, length: int) -> int:
        return length

    def _count(self, i: int, length: int) -> np.ndarray:
        return (np.arange(length, dtype=np.int64) + (self._seed + i * length) % self._vocab_size) % self._vocab_size
