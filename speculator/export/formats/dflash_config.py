"""DFlash's and DSpark's settings, which the `speculators` and `sglang` formats spell alike."""

from typing import Any

import torch
import torch.nn.functional as F

from speculator.drafters.dflash import DFlash, DFlashShape
from speculator.export.formats.aux_layers import build_drafter
from speculator.export.formats.layers import read_layers
from speculator.export.source import MOST_STEPS, Fields, Source

CONFIDENCE = DFlash.export_name("confidence.weight")


def dspark_config(shape: DFlashShape) -> dict[str, Any]:
    if not shape.previous_token_rank:
        return {}
    return {
        "markov_rank": shape.previous_token_rank,
        "markov_head_type": "vanilla",
        "enable_confidence_head": shape.confidence_head,
        "confidence_head_with_markov": True,
    }


def read_dflash(
    source: Source, layers: Fields, settings: Fields, taps: list[int], dspark: bool, causal: bool | None
) -> DFlash:
    """`causal` is about the block, in every layer. None: only in the sliding layers."""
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
        causal_layers=fields["sliding_layers"] if causal is None else tuple(range(fields["layers"] * causal)),
        previous_token_rank=settings.count("markov_rank") if dspark else 0,
        confidence_head=dspark and settings.flag("enable_confidence_head", CONFIDENCE in source.tensors),
    )
    if CONFIDENCE in source.tensors and not settings.flag("confidence_head_with_markov", True):
        source.tensors[CONFIDENCE] = F.pad(source.tensors[CONFIDENCE], (0, shape.previous_token_rank))
    source.tensors["feature_scale"] = torch.ones(len(taps) * shape.width)
    return build_drafter(source, DFlash, shape, may_borrow_head=True)
