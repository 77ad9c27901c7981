"""The pass that verifies a tree, and its cost on this machine, which decides how large a tree pays."""

from collections.abc import Iterable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fms_fsdp.backends.timing import now
from fms_fsdp.base.models.cache import KVCache
from fms_fsdp.base.models.interface import BaseModel
from fms_fsdp.base.trace import FINAL
from speculator.decoding.tree import Tree

SIZES = {"cpu": (0, 3, 5, 7, 11, 17, 23), "cuda": (0, 15, 47)}
CONTEXT, ROUNDS = 128, 9


def padded_size(base: BaseModel, nodes: int) -> int:
    """On a GPU, and wherever passes are captured, a few more tokens cost little and each new shape a lot."""
    if not (base.fast_path if base.device.type == "cuda" else base.graphs):
        return nodes
    return next((size + 1 for size in SIZES[base.device.type] if size + 1 >= nodes), -(-nodes // 64) * 64)


def run_tree(base: BaseModel, tree: Tree, cache: KVCache, layers: Iterable[int] = ()) -> dict[int, Tensor]:
    """The states at the tree's nodes, and then at any padding."""
    size, past = padded_size(base, len(tree.tokens)), cache.length
    padding, visible = [0] * (size - len(tree.tokens)), None
    if size > 1:
        visible = F.pad(tree.ancestry(size), (past, 0), value=True)[None]
    return base.run(
        torch.tensor([tree.tokens + padding]), past + torch.tensor([tree.depths + padding]), visible, cache, layers
    )


def measure_costs(base: BaseModel, layers: Iterable[int] = ()) -> list[float]:
    """The time of a pass with 0, 1, 2, ... drafted tokens, relative to one with none. The same on every rank.

    Decoding with these `layers` then finds its passes captured.
    """
    with base.inference_mode(), base.borrowed_cache(CONTEXT + SIZES[base.device.type][-1] + 1) as cache:
        return _measure(base, cache, layers)


def _measure(base: BaseModel, cache: KVCache, layers: Iterable[int]) -> list[float]:
    sizes, warm_up = SIZES[base.device.type], base.graphs.plain_runs + 1 if base.graphs else 0
    context = max(min(CONTEXT, base.context_length - sizes[-1] - 1), 1)
    base.run(torch.zeros(1, context).long(), torch.arange(context)[None], None, cache)
    seconds = np.empty((warm_up + ROUNDS, len(sizes)))
    for repeat, index in np.ndindex(seconds.shape):
        nodes = range(sizes[index] + 1)
        chain = Tree(
            [0] * len(nodes),
            [node - 1 for node in nodes],
            [min(node, base.context_length - context - 1) for node in nodes],
        )
        start = now(base.device)
        states = run_tree(base, chain, cache, layers)
        base.logits(states[FINAL]).max(-1)
        seconds[repeat, index] = now(base.device) - start
        cache.keep_slots(context, [])
    # The machine's speed drifts between rounds, and a smaller tree never truly costs more than a larger.
    typical = np.median((seconds / seconds.mean(1, keepdims=True))[warm_up:], axis=0)
    typical = np.minimum.accumulate(typical[::-1])[::-1]
    drafted = [padded_size(base, nodes) - 1 for nodes in range(1, sizes[-1] + 2)]
    costs = np.interp(drafted, sizes, typical / typical[0]).tolist()
    return base.layout.world.from_leader(costs) if base.layout.lockstep else costs
