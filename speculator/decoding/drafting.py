"""Growing the tree of the most probable paths, from the drafter and from lookup."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from torch import Tensor

from speculator.decoding.frozen_drafter import OBSERVED, FrozenDrafter
from speculator.decoding.guesses import Beam, Guesses, Path, Stepwise
from speculator.decoding.lookup import Lookup, Matches
from speculator.decoding.tree import Tree

__all__ = ["Drafting", "FrozenDrafter", "Strategy"]
# A node less likely than this does not repay the drafter's work on it.
MIN_PROBABILITY = 0.04
# Nor does a further step of the drafter, unless its nodes together are this many times as likely.
STEP_NODES = 8
# A drafter none of whose first guesses was right in this many passes on end is then asked in only one pass of as many.
PATIENCE = 8


@dataclass(frozen=True)
class Strategy:
    """Where drafts come from, and how many are worth verifying. The default drafts nothing."""

    drafter: FrozenDrafter | None = None
    lookup: bool = False
    costs: Sequence[float] = (1.0,)  # of a pass with 0, 1, 2, ... drafted tokens
    breadth: int = 6  # the drafter's guesses at each node
    min_probability: float = MIN_PROBABILITY
    branches: bool = True  # false for a model that can verify only a chain

    @classmethod
    def chain(cls, drafter: FrozenDrafter) -> "Strategy":
        """As serving engines draft: the best token at each depth, however unlikely."""
        return cls(drafter, costs=[1.0] * (drafter.module.shape.depth + 1), breadth=1, min_probability=0.0)

    @property
    def aux_layers(self) -> tuple[int, ...]:
        return self.drafter.module.aux_layers if self.drafter else ()

    def features(self, states: dict[int, Tensor]) -> Tensor:
        return self.drafter.module.features(states) if self.drafter else next(iter(states.values()))[..., :0]


@dataclass(eq=False)
class _Node:
    path: Path
    parent: "_Node | None"
    probability: float  # that the whole path to here is accepted
    matches: Matches = field(default_factory=dict)


class Drafting:
    """One generation's drafting."""

    def __init__(self, strategy: Strategy) -> None:
        self.strategy, self.lookup = strategy, Lookup()
        self.cache = strategy.drafter.lend_cache(self) if strategy.drafter else None
        self.features: list[Tensor] = []  # the latest
        self.unseen = 0  # how many of them the drafter has not been given yet
        self.guessed: tuple[int, Guesses] = 0, {}  # a place in the text, and the drafter's guesses for it
        self.misses = 0

    def propose(self, text: list[int], features: Tensor, deepest: int) -> Tree:
        """The tree to verify after `text`. `features` are those of the positions accepted since the last call."""
        strategy, drafter = self.strategy, self.strategy.drafter
        if strategy.lookup:
            self.lookup.extend(text[len(self.lookup.text) :])
        root, guesser = _Node((), None, 1.0, self.lookup.matches), self._guesser(text, features)
        best: list[_Node] = []
        frontier = [root]
        for depth in range(deepest):
            reach = sum(node.probability for node in frontier)
            if (
                depth
                and drafter
                and (depth >= drafter.module.shape.depth or reach < STEP_NODES * strategy.min_probability)
            ):
                guesser = None
            drafted = guesser.after([node.path for node in frontier]) if guesser else [{}] * len(frontier)
            if guesser and not depth:
                self.guessed = len(text), drafted[0]
            children = [child for node, guesses in zip(frontier, drafted) for child in self._children(node, guesses)]
            if not strategy.branches:
                children = sorted(children, key=lambda node: -node.probability)[:1]
            # A child is never likelier than its parent, and the sort is stable, so the best nodes form a tree.
            best = sorted(best + children, key=lambda node: -node.probability)[: len(strategy.costs) - 1]
            best = best[: self._worth_verifying(best)]
            frontier = [node for node in best if len(node.path) == depth + 1]
            if not frontier:
                break
            for node in frontier:
                assert node.parent is not None
                node.matches = self.lookup.follow(node.parent.matches, node.path[-1])
        # Depth first, so that the likeliest path lies in a row, and its keys need not be moved once it is accepted.
        rank = {node.path: number for number, node in enumerate(best)}
        best.sort(key=lambda node: [rank[node.path[: depth + 1]] for depth in range(len(node.path))])
        nodes = [root, *best]
        index = {node: number for number, node in enumerate(nodes)}
        parents = [index[node.parent] if node.parent else -1 for node in nodes]
        return Tree([text[-1], *(node.path[-1] for node in best)], parents, [len(node.path) for node in nodes])

    def _guesser(self, text: list[int], features: Tensor) -> Stepwise | Beam | None:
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
        features = torch.cat(self.features)[-max(self.unseen, OBSERVED * features.is_cuda) :]
        self.features, self.unseen = [features], 0
        return drafter.guesser(self.cache, text, features, self.strategy.breadth)

    def _children(self, node: _Node, drafted: Guesses) -> list[_Node]:
        found = self.lookup.guesses(node.matches)
        # The drafter's probabilities are for the cases where lookup's reason for a token does not hold.
        rest = 1 - sum(found.values())
        probabilities = {token: min(found.get(token, 0) + rest * drafted.get(token, 0), 1) for token in found | drafted}
        children = (
            _Node((*node.path, token), node, node.probability * probability)
            for token, probability in probabilities.items()
        )
        return [child for child in children if child.probability >= self.strategy.min_probability]

    def _worth_verifying(self, nodes: list[_Node]) -> int:
        """How many of the best nodes give the most tokens for their cost; the most, among equals."""
        expected = list(accumulate((node.probability for node in nodes), initial=1.0))
        return max(range(len(expected)), key=lambda size: (expected[size] / self.strategy.costs[size], size))
