"""Shuffling and mixing as functions of a position, so that neither has any state to save."""

import hashlib
from collections.abc import Sequence
from fractions import Fraction

_WORD = 2**64 - 1


def keyed(*key: object) -> int:
    """64 random bits that follow from the key alone."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest())


def _scramble(value: int) -> int:
    """SplitMix64's mixing step, which is far cheaper than a hash."""
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _WORD
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _WORD
    return value ^ value >> 31


def permute(position: int, size: int, key: int) -> int:
    """Where `position` goes in a shuffle of range(size): a Feistel network, repeated until it lands in range."""
    half = max((size - 1).bit_length() + 1, 4) // 2
    low = (1 << half) - 1
    while True:
        left, right = position >> half, position & low
        for turn in range(4):
            left, right = right, left ^ (_scramble(key + (turn << 48) + right) & low)
        position = left << half | right
        if position < size:
            return position


class Mixture:
    """Deals positions out to sources in proportion to their weights, evenly at every scale."""

    def __init__(self, weights: Sequence[float]):
        exact = [Fraction(weight) for weight in weights]
        # Each source takes its share of the positions that those before it left.
        self._shares = [(weight and weight / sum(exact[k:])).as_integer_ratio() for k, weight in enumerate(exact)]

    def counts(self, positions: int) -> list[int]:
        """How many of the first `positions` each source gets."""
        counts = []
        for numerator, denominator in self._shares:
            counts.append(positions * numerator // denominator)
            positions -= counts[-1]
        return counts

    def pick(self, position: int) -> tuple[int, int]:
        """The source that gets this position, and how many it had before."""
        pairs = enumerate(zip(self.counts(position), self.counts(position + 1)))
        return next((source, before) for source, (before, after) in pairs if after > before)
