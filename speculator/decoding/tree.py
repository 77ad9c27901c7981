"""A tree of draft tokens, the forward pass that verifies it, and what that pass costs on this machine."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fms_fsdp.arithmetic import round_up
from fms_fsdp.backends import backend_of
from fms_fsdp.backends.timing import now
from fms_fsdp.base.models.cache import KVCache
from fms_fsdp.base.models.interface import BaseModel
from fms_fsdp.base.trace import FINAL

TIMED_CONTEXT, TIMED_ROUNDS = 128, 9


@dataclass(frozen=True)
class Tree:
    """Node 0 is the last accepted token. Parents come before their children. A chain is a tree with one branch."""

    tokens: list[int]
    parents: list[int]
    depths: list[int]

    def run(self, base: BaseModel, cache: KVCache, layers: Iterable[int]) -> dict[int, Tensor]:
        """The hidden states at the nodes, and then at any padding."""
        size, past = padded_size(base, len(self.tokens)), cache.length
        sees = np.eye(size, dtype=bool)  # each node sees itself and its ancestors
        for node, parent in enumerate(self.parents[1:], 1):
            sees[node] |= sees[parent]
        visible = F.pad(torch.from_numpy(sees), (past, 0), value=True)[None] if size > 1 else None
        padding = [0] * (size - len(self.tokens))
        tokens, depths = torch.tensor([self.tokens + padding]), torch.tensor([self.depths + padding])
        return base.run(tokens, past + depths, visible, cache, layers)

    def verify(self, next_token: Callable[[int], int]) -> tuple[list[int], list[int]]:
        """The accepted nodes, and the model's own token after each.

        At each node the model picks its token as it would with no draft, and we descend if a child holds it. So the
        output has the model's distribution whatever the tree is.
        """
        children = {(parent, token): node for node, (parent, token) in enumerate(zip(self.parents, self.tokens))}
        path, tokens = [0], [next_token(0)]
        while (child := children.get((path[-1], tokens[-1]))) is not None:
            path.append(child)
            tokens.append(next_token(child))
        return path, tokens


def padded_size(base: BaseModel, nodes: int) -> int:
    """On a GPU, and wherever passes are captured, a few more tokens cost little and each new shape a lot."""
    backend = backend_of(base.device)
    if not (base.fast_path if backend.is_asynchronous else base.graphs):
        return nodes
    return next((size + 1 for size in backend.tree_sizes if size + 1 >= nodes), round_up(nodes, 64))


def measure_costs(base: BaseModel, layers: Iterable[int] = ()) -> list[float]:
    """The time of a forward pass with 0, 1, 2, ... draft tokens, relative to one with none. The same on every rank.

    Decoding with these `layers` then finds its passes captured.
    """
    sizes = backend_of(base.device).tree_sizes
    warm_up = base.graphs.plain_runs + 1 if base.graphs else 0
    context = max(min(TIMED_CONTEXT, base.context_length - sizes[-1] - 1), 1)
    seconds = np.empty((warm_up + TIMED_ROUNDS, len(sizes)))
    with base.inference_mode(), base.borrowed_cache(TIMED_CONTEXT + sizes[-1] + 1) as cache:
        base.run(torch.zeros(1, context).long(), torch.arange(context)[None], None, cache)
        for repeat, index in np.ndindex(seconds.shape):
            nodes = range(sizes[index] + 1)
            depths = [min(node, base.context_length - context - 1) for node in nodes]
            chain = Tree([0] * len(nodes), [node - 1 for node in nodes], depths)
            start = now(base.device)
            base.logits(chain.run(base, cache, layers)[FINAL]).max(-1)
            seconds[repeat, index] = now(base.device) - start
            cache.keep_slots(context, [])
    # The machine's speed drifts between rounds, and a smaller tree never truly costs more than a larger.
    typical = np.median((seconds / seconds.mean(1, keepdims=True))[warm_up:], axis=0)
    typical = np.minimum.accumulate(typical[::-1])[::-1]
    drafted = [padded_size(base, nodes) - 1 for nodes in range(1, sizes[-1] + 2)]
    costs = np.interp(drafted, sizes, typical / typical[0]).tolist()
    return base.layout.world.gather(costs)[0] if base.layout.lockstep else costs
