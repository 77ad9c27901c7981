"""IBM's layout of the MLP speculator, for vLLM and Text Generation Inference, and Arctic Inference's form of it."""

import torch
from torch import Tensor

from speculator.drafters.interface import Drafter
from speculator.drafters.mlp import MLP, MLPShape
from speculator.drafters.stored import Speculator
from speculator.export.formats.common import Contents, base_architectures, plain_config, whole_head
from speculator.export.source import Count, Few, Source

ARCHITECTURES = FMS, ARCTIC = "MLPSpeculatorPreTrainedModel", "ArcticMLPSpeculatorPreTrainedModel"
PREFIX = "speculator."


def for_fms(speculator: Speculator) -> Contents:
    drafter, shape = speculator.drafter, speculator.drafter.shape
    config = plain_config(speculator, FMS) | {
        "model_type": "mlp_speculator",
        "vocab_size": shape.vocab_size,
        "emb_dim": shape.base_width,
        "inner_dim": shape.width,
        "n_predict": shape.depth,
        "top_k_tokens_per_head": [max(5 - depth, 2) for depth in range(shape.depth)],
        "n_candidates": 5,
        # Loaders refuse to tie a single head.
        "tie_weights": shape.tie_weights and shape.depth > 1,
        "scale_input": shape.scale_input,
    }
    weights = drafter.exported_weights().items()
    return config, {PREFIX + name: whole_head(drafter, x) if name.startswith("head.") else x for name, x in weights}


def for_arctic(speculator: Speculator) -> Contents:
    config, tensors = for_fms(speculator)
    return config | {"architectures": [ARCTIC], "base_model_archs": base_architectures(speculator)}, tensors


def load(source: Source) -> Drafter:
    config = source.config
    vocab_size, base_width = config.read("vocab_size", Count), config.read("emb_dim", Count)
    source.check_base(vocab_size=vocab_size, hidden_size=base_width)
    shape = MLPShape(
        depth=config.read("n_predict", Few),
        vocab_size=vocab_size,
        draft_vocab_size=vocab_size,
        base_width=base_width,
        width=config.read("inner_dim", Count) if config.get("inner_dim") else base_width,
        tie_weights=config.read("tie_weights", bool, False),
        scale_input=config.read("scale_input", bool, False),
    )
    source.rename(lambda name: name.removeprefix(PREFIX))
    if shape.tie_weights:
        _drop_tied_copies(source.tensors, shape.depth)
    return source.build(MLP, shape, torch.arange(vocab_size))


def _drop_tied_copies(tensors: dict[str, Tensor], depth: int) -> None:
    """Some writers repeat a tied tensor for every head. One that differs stays, to be refused as unexpected."""
    firsts = {"emb.{}.weight": 0, "head.{}.weight": 0, "ln.{}.weight": 0, "ln.{}.bias": 0, "proj.{}.weight": 1}
    for pattern, first in firsts.items():
        for name in map(pattern.format, range(first + 1, depth)):
            if name in tensors and torch.equal(tensors[name], tensors.setdefault(pattern.format(first), tensors[name])):
                del tensors[name]
