"""IBM's layout of the MLP speculator, for vLLM and Text Generation Inference."""

import torch
from torch import Tensor

from speculator.drafters.interface import Drafter
from speculator.drafters.mlp import MLP, MLPShape
from speculator.drafters.stored import Speculator
from speculator.export.converter import Contents, Converter
from speculator.export.formats.vllm_options import vllm_command
from speculator.export.formats.vocabulary import whole_head
from speculator.export.source import MOST_STEPS, Fields, Source

ARCHITECTURE = "MLPSpeculatorPreTrainedModel"
PREFIX = "speculator."


def contents(speculator: Speculator) -> Contents:
    drafter, shape = speculator.drafter, speculator.drafter.shape
    config = {
        "model_type": "mlp_speculator",
        "architectures": [ARCHITECTURE],
        "base_model_name_or_path": speculator.base_model,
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


def command(speculator: Speculator, path: str) -> str:
    return vllm_command(speculator, "mlp_speculator", path)


def recognises(config: Fields) -> bool:
    architectures = config.items("architectures", str) or [ARCHITECTURE]
    return config.get("model_type") == "mlp_speculator" and ARCHITECTURE in architectures


def load(source: Source) -> Drafter:
    config = source.config
    vocab_size, base_width = config.count("vocab_size"), config.count("emb_dim")
    source.check_base(vocab_size=vocab_size, hidden_size=base_width)
    shape = MLPShape(
        depth=config.count("n_predict", most=MOST_STEPS),
        vocab_size=vocab_size,
        draft_vocab_size=vocab_size,
        base_width=base_width,
        width=config.count("inner_dim", 0, least=0) or base_width,
        tie_weights=config.flag("tie_weights", False),
        scale_input=config.flag("scale_input", False),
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


CONVERTERS = {"mlp": Converter(contents, command, recognises, load)}
