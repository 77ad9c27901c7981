"""Growing the tree of the most probable paths, from the drafter and from lookup."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from speculator.decoding.frozen_drafter import OBSERVED, FrozenDrafter, Guesser, Guesses, Path
from speculator.decoding.lookup import Lookup, Matches
from speculator.decoding.tree import Tree

# Paths, each with the probability that all of it is accepted.
Nodes = dict[Path, float]
# A further step of the drafter pays only if its nodes together have so many times the least probability.
STEP_NODES = 8
# A drafter none of whose first guesses was right in this many passes on end is then asked in only one pass of as many.
PATIENCE = 8


@dataclass(frozen=True)
class Strategy:
    """Where drafts come from, and how many are worth verifying. The default drafts nothing."""

    drafter: FrozenDrafter | None = None
    lookup: bool = False
    costs: Sequence[float] = (1.0,)  # of a forward pass with 0, 1, 2, ... draft tokens
    breadth: int = 6  # the drafter's guesses at each node
    min_probability: float = 0.04  # a less likely node does not repay the drafter's work on it
    branches: bool = True  # false for a model that can verify only a chain

    @classmethod
    def chain(cls, drafter: FrozenDrafter) -> "Strategy":
        """As serving engines draft: the best token at each depth, however unlikely."""
        return cls(drafter, costs=[1.0] * (drafter.depth + 1), breadth=1, min_probability=0.0)

    @property
    def aux_layers(self) -> tuple[int, ...]:
        return self.drafter.module.aux_layers if self.drafter else ()

    def features(self, states: dict[int, Tensor]) -> Tensor:
        return self.drafter.module.features(states) if self.drafter else next(iter(states.values()))[..., :0]


class Drafting:
    """One generation's drafting."""

    def __init__(self, strategy: Strategy) -> None:
        self.strategy = strategy
        self.lookup = Lookup()
        self.cache = strategy.drafter.lend_cache(self) if strategy.drafter else None
        self.features: list[Tensor] = []  # the latest
        self.unseen = 0  # how many of them the drafter has not been given yet
        self.guessed: tuple[int, Guesses] = 0, {}  # a place in the text, and the drafter's guesses for it
        self.misses = 0

    def propose(self, text: list[int], features: Tensor, deepest: int) -> Tree:
        """The tree to verify after `text`. `features` are those of the positions accepted since the last call."""
        strategy = self.strategy
        if strategy.lookup:
            self.lookup.extend(text[len(self.lookup.text) :])
        guesser = self._guesser(text, features)
        best: Nodes = {}
        frontier: Nodes = {(): 1.0}
        matches: dict[Path, Matches] = {(): self.lookup.matches}
        for depth in range(deepest):
            is_unlikely = depth and sum(frontier.values()) < STEP_NODES * strategy.min_probability
            if guesser and (is_unlikely or depth >= guesser.drafter.shape.depth):
                guesser = None
            drafted = guesser.after(list(frontier)) if guesser else [{}] * len(frontier)
            if guesser and not depth:
                self.guessed = len(text), drafted[0]
            children: Nodes = {}
            for (path, reach), guesses in zip(frontier.items(), drafted):
                children |= self._children(path, reach, guesses, self.lookup.guesses(matches[path]))
            best = self._worth_verifying(best | (children if strategy.branches else _likeliest(children, 1)))
            if not (frontier := {path: reach for path, reach in best.items() if len(path) > depth}):
                break
            matches = {path: self.lookup.follow(matches[path[:-1]], path[-1]) for path in frontier}
        return _tree(text[-1], best)

    def _guesser(self, text: list[int], features: Tensor) -> Guesser | None:
        drafter = self.strategy.drafter
        if drafter is None or self.cache is None:
            return None
        place, guesses = self.guessed
        self.misses = 0 if place < len(text) and text[place] in guesses else self.misses + 1
        self.guessed = 0, {}
        self.features.append(features)
        self.unseen += len(features)
        if self.strategy.min_probability and self.misses > PATIENCE and self.misses % PATIENCE:
            return None
        observed = max(self.unseen, OBSERVED) if drafter.backend.is_asynchronous else self.unseen
        self.features = [torch.cat(self.features)[-observed:]]
        self.unseen = 0
        return drafter.guesser(self.cache, text, self.features[0], self.strategy.breadth)

    def _children(self, path: Path, reach: float, drafted: Guesses, found: Guesses) -> Nodes:
        # The drafter's probabilities are for the cases where lookup's reason for a token does not hold.
        rest = 1 - sum(found.values())
        mixed = {token: min(found.get(token, 0) + rest * drafted.get(token, 0), 1) for token in found | drafted}
        return {(*path, token): reach * p for token, p in mixed.items() if reach * p >= self.strategy.min_probability}

    def _worth_verifying(self, nodes: Nodes) -> Nodes:
        """As many of the likeliest as give the most tokens for their cost; the most, among equals."""
        expected = accumulate(sorted(nodes.values(), reverse=True), initial=1.0)
        _, size = max((tokens / cost, size) for size, (tokens, cost) in enumerate(zip(expected, self.strategy.costs)))
        return _likeliest(nodes, size)


def _likeliest(nodes: Nodes, count: int) -> Nodes:
    """A child is never likelier than its parent, and the sort is stable, so those of a tree form a tree."""
    return dict(sorted(nodes.items(), key=lambda node: -node[1])[:count])


def _tree(root: int, nodes: Nodes) -> Tree:
    """Depth first, so that the likeliest path lies in a row, and its keys need not be moved once it is accepted."""
    rank = {path: number for number, path in enumerate(nodes)}
    paths = sorted(nodes, key=lambda path: [rank[path[: depth + 1]] for depth in range(len(path))])
    places = {path: place for place, path in enumerate([(), *paths])}
    parents = [places[path[:-1]] for path in paths]
    return Tree([root, *(path[-1] for path in paths)], [-1, *parents], [0, *map(len, paths)])
