"""What to generate, and following many such requests at once on the device."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fms_fsdp.backends.devices import upload

SAMPLED = -1


@dataclass(frozen=True)
class Turn:
    """Tokens that are given, then tokens that the model samples until it ends them or reaches the limit.

    The next turn's given tokens take the place of the token that ended this one. If it has none, the request ends.
    """

    given: Sequence[int]
    limit: int
    temperature: float = 1.0
    counts: bool = True  # whether the sampled tokens are training targets
    stop: frozenset[int] = frozenset()  # tokens that end it, besides the model's end tokens


@dataclass(frozen=True)
class Request:
    """One row to generate. Its samples depend on its seed alone, not on its batch or its rank."""

    turns: Sequence[Turn]
    seed: Sequence[int]
    cuts: tuple[int, ...] = ()  # where the prefixes end that its prompt shares with many others

    @property
    def prompt(self) -> Sequence[int]:
        return self.turns[0].given

    @property
    def most_new_tokens(self) -> int:
        return sum(len(turn.given) + turn.limit for turn in self.turns) - len(self.prompt)


class RequestTable:
    """The requests laid out as steps, one for each token that they may add, so that the host decides nothing.

    A row's `step` indexes its steps. Past its last come steps that add nothing.
    """

    def __init__(self, requests: Sequence[Request], end_tokens: frozenset[int], device: torch.device) -> None:
        self.finished = max(request.most_new_tokens for request in requests)
        shape = len(requests), self.finished + 1
        stops = [sorted(end_tokens | turn.stop) for request in requests for turn in request.turns]
        given, counts, temperature = np.full(shape, SAMPLED), np.zeros(shape, bool), np.ones(shape, np.float32)
        following, after_stop = np.full(shape, self.finished), np.full(shape, self.finished)
        stop = np.full((*shape, max(map(len, stops))), SAMPLED)
        for row, request in enumerate(requests):
            at = 0
            for number, turn in enumerate(request.turns):
                tokens, ends = turn.given if number else (), sorted(end_tokens | turn.stop)
                sampled = row, slice(at + len(tokens), at + len(tokens) + turn.limit)
                given[row, at : at + len(tokens)], at = tokens, sampled[1].stop
                counts[sampled], temperature[sampled], stop[sampled][:, : len(ends)] = (
                    turn.counts,
                    turn.temperature,
                    ends,
                )
                if any(len(later.given) for later in request.turns[number + 1 : number + 2]):
                    after_stop[sampled] = at
            following[row, : at - 1] = np.arange(1, at)
        uniform = np.stack([np.random.default_rng(list(request.seed)).random(shape[1]) for request in requests])
        arrays = given, counts, temperature, following, after_stop, stop, uniform.astype(np.float32)
        self.given, self.counts, self.temperature, self.following, self.after_stop, self.stop, self.uniform = (
            upload(torch.from_numpy(array), device) for array in arrays
        )

    def advance(self, rows: Tensor, step: Tensor, samples: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's next token, whether it counts, and the row's next step."""
        stopped = (self.stop[rows, step] == samples[:, None]).any(-1)
        jumped = torch.where(stopped, self.after_stop[rows, step], step)
        given = self.given[rows, jumped]
        sampled = given == SAMPLED
        return torch.where(sampled, samples, given), sampled & self.counts[rows, step], self.following[rows, jumped]
