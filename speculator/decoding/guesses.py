"""A drafter's likeliest next tokens after each path of a tree."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from fms_fsdp.backends.kernels import Linear
from fms_fsdp.backends.x86.likeliest import likeliest
from speculator.drafters.draft_cache import DraftCache
from speculator.drafters.interface import Drafter, State

Path = tuple[int, ...]  # the drafted tokens from the root to a node
Guesses = dict[int, float]  # tokens, with their probabilities
Run = Callable[..., State]  # takes a function of tensors, what kind of step it is, and the tensors
BEAM_WIDTH = 8


@dataclass(frozen=True)
class Steps:
    """A drafter's steps after one text."""

    drafter: Drafter
    heads: Sequence[Linear]
    cache: DraftCache
    breadth: int

    def begin(self, tokens: Tensor, features: Tensor) -> State:
        return self.drafter.begin(self.cache, tokens, features)

    def advance(self, state: State, rows: Tensor, tokens: Tensor, depth: int) -> State:
        """The state of path `rows[i]` followed by `tokens[i]`, for each `i`."""
        return self.drafter.advance(self.cache, {name: values[rows] for name, values in state.items()}, tokens, depth)

    def likeliest(self, state: State, depth: int) -> State:
        """For each path, the likeliest next tokens and their probabilities."""
        logits = self.heads[min(depth, len(self.heads) - 1)](state["output"])
        return dict(zip(("tokens", "probabilities"), likeliest(logits, self.drafter.vocabulary, self.breadth)))


class Stepwise:
    """Runs the drafter on just the paths that are asked for, a depth at a time. This suits a CPU."""

    def __init__(self, steps: Steps, run: Run, tokens: Tensor, features: Tensor) -> None:
        self.steps, self.run = steps, run
        self.rows: dict[Path, int] = {(): 0}
        self._step(steps.begin, 0, tokens, features)
        # All that later steps need, so that they come in fewer shapes.
        steps.cache.positions = steps.cache.positions[:, -2:]

    def after(self, paths: list[Path]) -> list[Guesses]:
        """Each path must extend one of the call before."""
        if depth := len(paths[0]):
            chosen = torch.tensor([[self.rows[path[:-1]] for path in paths], [path[-1] for path in paths]])

            def advance(chosen: Tensor, *state: Tensor) -> State:
                return self.steps.advance(dict(zip(self.state, state)), chosen[0], chosen[1], depth)

            self._step(advance, depth, chosen, *self.state.values())
            self.rows = {path: row for row, path in enumerate(paths)}
        return [dict(zip(*row)) for row in zip(self.found["tokens"].tolist(), self.found["probabilities"].tolist())]

    def _step(self, work: Callable[..., State], depth: int, *inputs: Tensor) -> None:
        def with_guesses(*inputs: Tensor) -> State:
            state = work(*inputs)
            return state | self.steps.likeliest(state, depth)

        self.state: State = self.run(with_guesses, depth, *inputs)
        self.found = {name: self.state.pop(name) for name in ("tokens", "probabilities")}


class Beam:
    """Runs the drafter to its full depth on its own likeliest paths, so that the host waits for a GPU only once."""

    def __init__(self, steps: Steps, run: Run, tokens: Tensor, features: Tensor) -> None:
        self.steps = steps
        self.found = run(self._search, "beam", tokens, features)

    def _search(self, tokens: Tensor, features: Tensor) -> State:
        """[depth, path, guess]: its token, its probability, and its place among the next depth's paths or -1."""
        state, depths = self.steps.begin(tokens, features), self.steps.drafter.shape.depth
        found, reach = [], features.new_ones(1, dtype=torch.float32)
        for depth in range(depths):
            tokens, probabilities = self.steps.likeliest(state, depth).values()
            reach, kept = (reach[:, None] * probabilities).flatten().topk(min(BEAM_WIDTH, tokens.numel()))
            places = kept.new_full([tokens.numel()], -1).scatter_(0, kept, torch.arange(len(kept), device=kept.device))
            guesses = torch.stack([tokens.float(), probabilities, places.view_as(tokens).float()])
            found.append(F.pad(guesses, (0, 0, 0, BEAM_WIDTH - len(tokens))))
            if depth + 1 < depths:
                rows = kept // tokens.shape[1]
                state = self.steps.advance(state, rows, tokens.flatten()[kept], depth + 1)
        return dict(zip(("tokens", "probabilities", "places"), torch.stack(found, dim=1)))

    def after(self, paths: list[Path]) -> list[Guesses]:
        return [self._guesses.get(path, {}) for path in paths]

    @cached_property
    def _guesses(self) -> dict[Path, Guesses]:
        guesses: dict[Path, Guesses] = {}
        paths: list[Path] = [()]
        for rows in torch.stack(list(self.found.values()), dim=-1).tolist():
            children = []
            for path, row in zip(paths, rows):
                guesses[path] = {int(token): probability for token, probability, _ in row}
                children += [(place, (*path, int(token))) for token, _, place in row if place >= 0]
            paths = [path for _, path in sorted(children)]
        return guesses
