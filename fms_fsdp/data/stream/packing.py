"""Packing documents into rows, with each shared prefix once, and rows into passes of bounded size."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from fms_fsdp.data.stream.prefixes import token_hash

# `tokens`, `mask`, `documents` and `ends`, as in a Trace.
Row = dict[str, np.ndarray]
# Hidden states from one position to another, by layer.
States = Callable[[int, int], Mapping[int, Any]]
# A pass may hold this many tokens for each target that it may hold, and always one whole chat.
TOKENS_PER_TARGET = 4
# Flash attention copies a shared prefix's keys for each chat. Those of so many tokens take one token's memory.
COPIES_PER_TOKEN = 16


@dataclass(frozen=True, eq=False)
class Piece:
    """A chat from its first token, or a stretch of running text."""

    tokens: np.ndarray
    mask: np.ndarray
    cuts: tuple[int, ...] = ()  # where its shared prefixes end
    states: States | None = None  # if they are known already

    @cached_property
    def prefixes(self) -> tuple[str, ...]:
        return tuple(token_hash(self.tokens[: cut + 1]) for cut in self.cuts)

    @property
    def shared(self) -> int:
        return max(self.cuts, default=0)

    @classmethod
    def blank(cls, states: States | None = None) -> "Piece":
        """Next to nothing, for a rank that must make as many passes as the others."""
        return cls(np.zeros(2, np.int64), np.zeros(2, bool), (), states)


@dataclass
class Stretch:
    """Tokens `start` to `stop` of a piece: a shared prefix, or what follows the last one."""

    piece: Piece
    start: int
    stop: int
    end: int = 0  # in the row, of the last stretch that continues it


def drafted(mask: np.ndarray) -> np.ndarray:
    """The targets that follow a target. An answer's first token comes from the prefill, and is never drafted."""
    return np.flatnonzero(mask[1:] & mask[:-1]) + 1


def stretches(pieces: Sequence[Piece]) -> list[Stretch]:
    """In the order of their row: each prefix once, and then all that continue it."""
    placed: dict[object, Stretch] = {}
    length = 0
    for piece in sorted(pieces, key=lambda piece: piece.prefixes):
        names = *piece.prefixes, object()
        for name, (start, stop) in zip(names, pairwise([0, *piece.cuts, len(piece.tokens)])):
            if name not in placed:
                placed[name] = Stretch(piece, start, stop)
                length += stop - start
        for name in names:
            placed[name].end = length
    return list(placed.values())


def pack(pieces: Sequence[Piece]) -> Row:
    parts = stretches(pieces)
    sizes = [part.stop - part.start for part in parts]
    return {
        "tokens": np.concatenate([part.piece.tokens[part.start : part.stop] for part in parts], dtype=np.int64),
        "mask": np.concatenate([part.piece.mask[part.start : part.stop] for part in parts]),
        "documents": np.repeat(np.arange(len(parts), dtype=np.int32), sizes),
        "ends": np.repeat([part.end for part in parts], sizes),
    }


def packed_length(pieces: Sequence[Piece]) -> int:
    return sum(part.stop - part.start for part in stretches(pieces))


def split_row(pieces: Sequence[Piece], most_targets: int) -> Iterator[list[Piece]]:
    """Into shorter rows, if long prompts or many answers make it too large for a pass. No piece is cut."""
    row: list[Piece] = []
    targets, tokens = 0, 0.0
    for piece in sorted(pieces, key=lambda piece: piece.prefixes):
        shared = max(
            (cut for cut, name in zip(piece.cuts, piece.prefixes) if row and name in row[-1].prefixes), default=0
        )
        own_targets, own_tokens = len(drafted(piece.mask)), len(piece.tokens) - shared + shared / COPIES_PER_TOKEN
        if row and (targets + own_targets > most_targets or tokens + own_tokens > TOKENS_PER_TARGET * most_targets):
            yield row
            row, targets, tokens = [], 0, 0.0
        # The first piece's prefix is free, or a long one would never be shared.
        targets, tokens = targets + own_targets, tokens + (own_tokens if row else len(piece.tokens) - piece.shared)
        row.append(piece)
    yield row
