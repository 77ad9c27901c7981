"""Small drafters with lively weights, and the two ways of running them."""

import torch
from tiny import VOCAB_SIZE

from speculator.drafters import FAMILIES, FROM_SCRATCH
from speculator.drafters.interface import Anchors
from speculator.settings.drafter import DrafterSettings

# Every family as it comes, and each option that takes another path through one.
VARIANTS = {
    **{family: (family, {}) for family in FROM_SCRATCH},
    "mlp": ("mlp", {"width": 48}),
    "mlp-untied": ("mlp", {"width": 24, "tables": "random", "tie_weights": False, "scale_input": False}),
    "eagle3-own-head": ("eagle3", {"tables": "random", "attention_heads": 16}),
    "dspark": ("dspark", {"confidence_head": True}),
    "dflash-markov-unwindowed": ("dflash", {"previous_token_rank": 4, "sliding_window": 0}),
    "eagle3-two-layers": ("eagle3", {"layers": 2}),
    "eagle3-one-norm-sliding": ("eagle3", {"fc_norm": False, "sliding_window": 4}),
    "dflash-sliding": ("dflash", {"sliding_window": 5}),
    "llama-own-tables": ("llama", {"tables": "random", "layers": 3, "width": 24}),
}


def shape_of(variant, base, **changes):
    """`changes` are flags, without any `speculator_` in front, and `depth`."""
    name, options = VARIANTS[variant]
    values = {"depth": 3, "draft_vocab_size": 100, "attention_heads": 4, **options, **changes}
    flags = {
        f"speculator_{key}" if hasattr(DrafterSettings, f"speculator_{key}") else key: x for key, x in values.items()
    }
    flags["n_speculator_heads"] = flags.pop("depth")
    return FAMILIES[name].shape_for(base.config, DrafterSettings(**flags))


def make_drafter(variant, base, **changes):
    return enliven(FAMILIES[VARIANTS[variant][0]](shape_of(variant, base, **changes)), base)


@torch.no_grad()
def enliven(drafter, base):
    """Initialise it, and move every weight off its start, so that no two can be swapped unnoticed."""
    torch.manual_seed(0)
    drafter.vocabulary = torch.randperm(VOCAB_SIZE)[: drafter.shape.draft_vocab_size].sort().values
    drafter.initialize(base.embedding, base.head.weight[drafter.vocabulary])
    drafter.prime(read(base, drafter, random_tokens(4, 40, seed=9)))
    for parameter in drafter.parameters():
        parameter.add_(torch.randn_like(parameter) * (0.2 if parameter.ndim == 1 else 0.03))
    return drafter.eval()


def random_tokens(*shape, seed=0):
    return torch.randint(2, VOCAB_SIZE, shape, generator=torch.Generator().manual_seed(seed))


def read(base, drafter, tokens, documents=None):
    documents = torch.zeros_like(tokens) if documents is None else documents
    return base.read(tokens, documents, documents >= 0, layers=drafter.aux_layers)


def anchors_at(tokens, positions, depth):
    positions = torch.as_tensor(positions).expand(len(tokens), -1)
    fed = (positions[..., None] + 1 + torch.arange(depth)).clamp(max=tokens.shape[1] - 1)
    return Anchors(positions, tokens.gather(1, fed.flatten(1)).view_as(fed))


def unrolled_logits(drafter, trace, positions=None, depth=None):
    """[rows, anchors, depth, draft vocabulary], as training computes them."""
    depth = depth or drafter.shape.depth
    positions = range(trace.tokens.shape[1] - depth) if positions is None else positions
    outputs = drafter.unroll(trace, anchors_at(trace.tokens, positions, depth))
    return torch.stack([drafter.logits(outputs[:, :, d], d) for d in range(depth)], dim=2)


def begin(drafter, cache, text, features):
    cache.move_to(len(text), features)
    return drafter.begin(cache, text[-len(features) - 1 :], features)


def decoded_logits(drafter, cache, tokens, features, paths):
    """[paths, depth, draft vocabulary], as decoding computes them after `tokens` for paths of drafted tokens."""
    state = begin(drafter, cache, tokens, features)
    state = {name: tensor[[0] * len(paths)] for name, tensor in state.items()}
    logits = [drafter.logits(state["output"], 0)]
    for depth, fed in enumerate(paths.T, start=1):
        state = drafter.advance(cache, state, fed, depth)
        logits.append(drafter.logits(state["output"], depth))
    return torch.stack(logits, dim=1)


def attend_path_by_path(query, shared, own, visible):
    """The textbook formula, on each path's own list of keys."""
    mixed = []
    for row, path in torch.cartesian_prod(torch.arange(len(query)), torch.arange(query.shape[1])):
        pairs = torch.cat([shared[row][visible[row, path]], own[row, path]])
        key, value = pairs.repeat_interleave(query.shape[3] // pairs.shape[1], dim=1).chunk(2, dim=-1)
        scores = torch.einsum("shd,khd->shk", query[row, path], key) / query.shape[-1] ** 0.5
        mixed.append(torch.einsum("shk,khd->shd", scores.softmax(-1), value).flatten(1))
    return torch.stack(mixed).unflatten(0, query.shape[:2])
