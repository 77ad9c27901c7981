"""Finding the prefixes that many prompts share, such as a system prompt, so that each is run and stored once."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import takewhile

import numpy as np
import xxhash

# A shared prefix costs a forward pass and a file of its own. It must have so many tokens, or add so many to a shorter
# one, and must spare the model so many in all.
SHORTEST, SHORTEST_ADDITION, LEAST_SAVING = 64, 16, 1024


def common_length(texts: Iterable[Iterable[int]]) -> int:
    """Of the start that all share."""
    return sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, zip(*texts)))


def token_hash(tokens: np.ndarray) -> str:
    return xxhash.xxh3_128_hexdigest(np.ascontiguousarray(tokens, np.int64).data)


class Prefixes:
    """A radix tree of the prompts that it is given. Prefixes nest: a passage may follow a system prompt."""

    def __init__(self, prompts: Iterable[np.ndarray]) -> None:
        self._by_opening: dict[str, tuple[int, str]] = {}  # the length and the hash of the prefix that opens so
        waiting = [(list(prompts), 0)]
        while waiting:
            members, start = waiting.pop()
            groups = defaultdict(list)
            for prompt in members:
                if len(prompt) >= _opening(start):
                    groups[token_hash(prompt[: _opening(start)])].append(prompt)
            for opening, group in groups.items():
                end = min(_agreement(group[0], other) for other in group)
                if (len(group) - 1) * (end - start) >= LEAST_SAVING:
                    self._by_opening[opening] = end, token_hash(group[0][:end])
                    waiting.append((group, end))

    def cuts(self, prompt: np.ndarray) -> tuple[int, ...]:
        """Where its shared prefixes end. Each stops a token short, since a drafter's key holds the next token too."""
        cuts, end = [], 0
        while len(prompt) >= _opening(end) and (found := self._by_opening.get(token_hash(prompt[: _opening(end)]))):
            end, whole = found
            if token_hash(prompt[:end]) != whole:
                break
            cuts.append(end - 1)
        return tuple(cuts)


def _opening(start: int) -> int:
    return start + SHORTEST_ADDITION if start else SHORTEST


def _agreement(one: np.ndarray, other: np.ndarray) -> int:
    """How many first tokens they have in common."""
    length = min(len(one), len(other))
    return int(np.flatnonzero(one[:length] != other[:length]).min(initial=length))
