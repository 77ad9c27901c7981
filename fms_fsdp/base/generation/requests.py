"""What to generate, and the same as tables that a device can follow without the host."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fms_fsdp.backends.devices import upload

SAMPLED, FINISHED = -1, 0
# The columns of a script. The tokens that end the step's turn take up the rest.
GIVEN, COUNTS, FOLLOWING, AFTER_STOP, STOPS = range(5)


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

    @property
    def most_tokens(self) -> int:
        return len(self.prompt) + self.most_new_tokens


class Scripts:
    """The requests of a batch, each with a step for every token that it may have after its first.

    Step FINISHED adds nothing. The rest of a prompt is given like any other tokens, so a row can run it while its
    neighbours decode.
    """

    def __init__(self, requests: Sequence[Request], rows: int, end_tokens: frozenset[int], device: torch.device):
        self._requests, self._end_tokens = requests, end_tokens
        stops = max(len(end_tokens | turn.stop) for request in requests for turn in request.turns)
        shape = rows, max(request.most_tokens for request in requests) + 1
        self._steps = torch.zeros(*shape, STOPS + stops, dtype=torch.int32, device=device)
        self._temperatures, self._uniforms = torch.zeros(2, *shape, device=device)
        self._rows: dict[int, int] = {}  # of the tables, by the request's number

    def hold(self, numbers: Sequence[int]) -> dict[int, int]:
        """Load these requests in place of all others. Gives the row of each."""
        self._rows = {number: self._rows[number] for number in numbers if number in self._rows}
        free = set(range(len(self._steps))).difference(self._rows.values())
        for number in numbers:
            if number not in self._rows:
                self._rows[number] = row = free.pop()
                tables = self._steps, self._temperatures, self._uniforms
                for table, values in zip(tables, self._script(self._requests[number])):
                    table[row, : len(values)] = upload(torch.from_numpy(values), table.device)
        return self._rows

    def _script(self, request: Request) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        size = request.most_tokens + 1
        steps = np.full((size, self._steps.shape[2]), SAMPLED, np.int32)
        steps[:, COUNTS], steps[:, FOLLOWING], steps[:, AFTER_STOP] = False, FINISHED, FINISHED
        temperatures, uniforms = np.zeros((2, size), np.float32)
        at = 0
        for number, turn in enumerate(request.turns):
            steps[at : at + len(turn.given), GIVEN] = turn.given
            sampled = slice(at + len(turn.given), at + len(turn.given) + turn.limit)
            ends, at = sorted(self._end_tokens | turn.stop), sampled.stop
            steps[sampled, COUNTS], steps[sampled, STOPS : STOPS + len(ends)] = turn.counts, ends
            temperatures[sampled] = turn.temperature
            if any(len(later.given) for later in request.turns[number + 1 : number + 2]):
                steps[sampled, AFTER_STOP] = at
        steps[FINISHED, GIVEN], steps[1 : at - 1, FOLLOWING] = SAMPLED, np.arange(2, at)
        uniforms[len(request.prompt) :] = np.random.default_rng(list(request.seed)).random(size - len(request.prompt))
        return steps, temperatures, uniforms

    def chances(self, rows: Tensor, steps: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The temperature, and the uniform number, for the tokens at these positions."""
        return self._temperatures[rows, steps], self._uniforms[rows, positions]

    def advance(self, rows: Tensor, steps: Tensor, samples: Tensor) -> Tensor:
        """[3, rows]: each row's next token, whether it counts, and the row's next step."""
        here = self._steps[rows, steps].long()
        stopped = (here[:, STOPS:] == samples[:, None]).any(-1)
        there = self._steps[rows, torch.where(stopped, here[:, AFTER_STOP], steps)].long()
        sampled = there[:, GIVEN] == SAMPLED
        tokens = torch.where(sampled, samples, there[:, GIVEN])
        return torch.stack([tokens, sampled * here[:, COUNTS], there[:, FOLLOWING]])
