"""The tensors of EAGLE-3 and DFlash, the drafters that tap the base model's layers. Two formats share them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from speculator.drafters.dflash import DFlash, DFlashShape
from speculator.drafters.eagle3 import Eagle3, Eagle3Shape, eagle3_taps
from speculator.export.layers import read_layers
from speculator.export.source import MOST_STEPS, Fields, Source
from speculator.export.vocabulary import take_vocabulary

EAGLE3_NORMS = ("fc_norm", "norm_before_fc", "norm_before_residual", "norm_output")
EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"
MARKOV_IN, MARKOV_OUT = "markov_head.markov_w1.weight", "markov_head.markov_w2.weight"
CONFIDENCE = "confidence_head.proj.weight"
# The first part of each name of ours that the engines spell otherwise.
NAMES = {
    "embedding": EMBEDDING,
    "head": HEAD,
    "midlayer": "layers.0",
    "markov_w1": "markov_head.markov_w1",
    "markov_w2": "markov_head.markov_w2",
    "confidence": "confidence_head.proj",
}


def engine_name(name: str) -> str:
    first, dot, rest = name.partition(".")
    return NAMES.get(first, first) + dot + rest


def engine_tensors(drafter: Any) -> dict[str, Tensor]:
    tensors = {engine_name(name): tensor for name, tensor in drafter.state_dict().items() if name != "vocabulary"}
    if isinstance(drafter, Eagle3):
        tensors.pop("lm_head.frozen", None)
        tensors[HEAD] = drafter.lm_head.multiplied_out()
    else:
        tensors["fc.weight"] = tensors["fc.weight"] * tensors.pop("feature_scale")
    return tensors


def eagle3_config(shape: Eagle3Shape) -> dict[str, Any]:
    return {
        "draft_vocab_size": shape.draft_vocab_size,
        "eagle_aux_hidden_state_layer_ids": list(shape.taps),
        # Also where false: the loaders' defaults differ.
        **{norm: getattr(shape, norm) for norm in EAGLE3_NORMS},
    }


def dspark_config(shape: DFlashShape) -> dict[str, Any]:
    if not shape.previous_token_rank:
        return {}
    return {
        "markov_rank": shape.previous_token_rank,
        "markov_head_type": "vanilla",
        "enable_confidence_head": shape.confidence_head,
        "confidence_head_with_markov": True,
    }


def read_eagle3(source: Source, layers: Fields, settings: Fields, taps: list[int], depth: int) -> Eagle3:
    layers.expect("num_hidden_layers", 1)
    settings.expect("use_aux_hidden_state", True)
    shape = Eagle3Shape(
        **read_layers(source, layers),
        **{norm: settings.flag(norm, False) for norm in EAGLE3_NORMS},  # type: ignore[arg-type]
        depth=depth,
        taps=tuple(taps) or eagle3_taps(source.base_config.num_hidden_layers),
    )
    return _build(source, Eagle3, shape)


def read_dflash(source: Source, layers: Fields, settings: Fields, taps: list[int], dspark: bool) -> DFlash:
    settings.expect("markov_head_type", "vanilla")
    settings.expect("use_aux_hidden_state", True)
    if (source.folder / "mask_embedding.pt").exists():
        raise source.damaged("keeps its mask embedding in a pickle, which is never opened since it can run code")
    fields = {**read_layers(source, layers), "qk_norm": True}
    from_anchor = settings.flag("sample_from_anchor", dspark)
    shape = DFlashShape(
        **fields,
        depth=settings.count("block_size", least=2 - from_anchor, most=MOST_STEPS) - (not from_anchor),
        taps=tuple(taps),
        mask_token=settings.count("mask_token_id", least=0, most=fields["vocab_size"] - 1),
        sample_from_anchor=from_anchor,
        previous_token_rank=settings.count("markov_rank") if dspark else 0,
        confidence_head=dspark and settings.flag("enable_confidence_head", CONFIDENCE in source.tensors),
    )
    if CONFIDENCE in source.tensors and not settings.flag("confidence_head_with_markov", True):
        source.tensors[CONFIDENCE] = F.pad(source.tensors[CONFIDENCE], (0, shape.previous_token_rank))
    source.tensors["feature_scale"] = torch.ones(len(taps) * shape.width)
    return _build(source, DFlash, shape)


def _build(source: Source, family: type[Eagle3 | DFlash], shape: Any) -> Any:
    source.check_base(hidden_size=shape.width)
    source.config.expect("target_hidden_size", shape.width)
    layers, taps = source.base_config.num_hidden_layers, list(shape.taps)
    if not taps or taps != sorted(set(taps)) or taps[0] < 0 or taps[-1] >= layers:
        raise source.damaged(f"reads the inputs of layers {taps}, which must ascend and lie among the base's {layers}")
    source.rename(lambda name: engine_name(name.removeprefix("model.")))
    # Some trainers leave in their copies of the teacher's last layers.
    for name in "verifier_lm_head.weight", "verifier_norm.weight":
        source.tensors.pop(name, None)
    vocabulary = take_vocabulary(source, shape.draft_vocab_size, shape.vocab_size)
    if EMBEDDING not in source.tensors:
        source.tensors[EMBEDDING] = source.base_tables()[0]
    # A trained head that went missing must not pass for a borrowed one.
    borrows_head = family is DFlash or source.config.get("draft_vocab_size") is None
    if HEAD not in source.tensors and borrows_head and not source.config.flag("has_own_lm_head", False):
        source.tensors[HEAD] = source.base_tables()[1][vocabulary]
    return source.build(family, shape, vocabulary, engine_name)
