"""EAGLE-3's settings, which the `speculators` and `sglang` formats spell alike."""

from typing import Any

from speculator.drafters.eagle3 import Eagle3, Eagle3Shape, eagle3_layers
from speculator.export.formats.aux_layers import build_drafter
from speculator.export.formats.layers import read_layers
from speculator.export.source import Fields, Source

EAGLE3_NORMS = ("fc_norm", "norm_before_fc", "norm_before_residual", "norm_output")


def eagle3_config(shape: Eagle3Shape) -> dict[str, Any]:
    return {
        "draft_vocab_size": shape.draft_vocab_size,
        "eagle_aux_hidden_state_layer_ids": list(shape.taps),
        # Also where false: the loaders' defaults differ.
        **{norm: getattr(shape, norm) for norm in EAGLE3_NORMS},
    }


def read_eagle3(source: Source, layers: Fields, settings: Fields, taps: list[int], depth: int) -> Eagle3:
    layers.expect("num_hidden_layers", 1)
    settings.expect("use_aux_hidden_state", True)
    shape = Eagle3Shape(
        **read_layers(source, layers),
        **{norm: settings.flag(norm, False) for norm in EAGLE3_NORMS},  # type: ignore[arg-type]
        depth=depth,
        taps=tuple(taps) or eagle3_layers(source.base_config.num_hidden_layers),
    )
    # A trained head that went missing must not pass for a borrowed one.
    return build_drafter(source, Eagle3, shape, may_borrow_head=source.config.get("draft_vocab_size") is None)
