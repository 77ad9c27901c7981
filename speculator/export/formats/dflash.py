"""The block drafters for vLLM and for SGLang, whose layer `k` is the output of block `k`, and so our `k+1`."""

import re
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import Field

from speculator.drafters.dflash import DFlash, DFlashShape, DSpark, scale_writes
from speculator.drafters.dflash2 import DFlash2, DFlash2Shape
from speculator.drafters.interface import Drafter
from speculator.drafters.stored import Speculator
from speculator.engines.sglang import sglang_dtype
from speculator.export.formats import common
from speculator.export.formats.layers import SLIDING, layer_config, read_layers
from speculator.export.serving import method_of
from speculator.export.source import Count, Few, Fields, Positive, Source

# Of each method. The first is the one that we write.
ARCHITECTURES = {
    "dflash": ("DFlashDraftModel", "MuseGlimmerAssistantModel"),
    "dspark": ("Qwen3DSparkModel", "DSparkDraftModel", "Qwen3OmniDSparkModel"),
    "dflash2": ("DFlash2DraftModel",),
}
OTHER_NAMES = {"midlayer.": "layers.0.", "encoder.fc.": "fc.", "encoder.output_norm_enc.": "hidden_norm."}
DFLASH2_SIZES = "conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k"
CAP = "final_logit_softcapping"
# Any other key of `dflash_config` selects a variant of the model.
KNOWN_KEYS = {
    *("block_size", "mask_token", "mask_token_id", "num_target_layers", "sample_from_anchor", "target_layer_ids"),
    *("markov_rank", "markov_head_type", "enable_confidence_head", "confidence_head_with_markov"),
    *("use_aux_hidden_state", "causal", "use_swa", "swa_window_size"),
    *("projector_type", "attention_mode", "confidence_head_alpha"),
    *("attention_value_scale", "input_embedding_scale", "output_multiplier", CAP, *DFLASH2_SIZES),
}
MARKOV_IN, MARKOV_OUT = DFlash.export_name("markov_w1.weight"), DFlash.export_name("markov_w2.weight")
CONFIDENCE = DFlash.export_name("confidence.weight")
USUAL_BLOCK = 16
VETO = 32.0  # its square is taken from the logit of a token that was left out


def _settings(shape: DFlashShape) -> dict[str, Any]:
    settings: dict[str, Any] = {"block_size": shape.block, "sample_from_anchor": shape.sample_from_anchor}
    if shape.previous_token_rank:
        settings |= {"markov_rank": shape.previous_token_rank, "markov_head_type": "vanilla"}
        settings |= {"enable_confidence_head": shape.confidence_head, "confidence_head_with_markov": True}
    return settings


def dflash2_settings(shape: DFlashShape) -> dict[str, Any]:
    if not isinstance(shape, DFlash2Shape):
        return {}
    return {key: getattr(shape, key) for key in DFLASH2_SIZES} | ({CAP: shape.logit_cap} if shape.logit_cap else {})


def for_speculators(speculator: Speculator) -> common.Contents:
    shape = speculator.drafter.shape
    settings = _settings(shape) | dflash2_settings(shape)
    settings |= {
        "draft_vocab_size": shape.draft_vocab_size,
        "aux_hidden_state_layer_ids": list(shape.taps),
        "mask_token_id": shape.mask_token,
        # Where it is false, vLLM makes the block causal in every layer, sliding or not.
        "sliding_window_non_causal": not shape.causal_layers,
    }
    # vLLM reads the type here alone. Only bfloat16 keeps it out of a base model's float16, where it may overflow.
    return common.speculators_contents(speculator, settings, {"dtype": "bfloat16"})


def for_sglang(speculator: Speculator) -> common.Contents:
    """SGLang uses the base model's embedding, and has no draft vocabulary for this family."""
    drafter, shape = speculator.drafter, speculator.drafter.shape
    rank = shape.previous_token_rank
    config = {
        **common.plain_config(speculator, ARCHITECTURES[method_of(speculator)][0]),
        **common.base_width(shape),
        "dtype": sglang_dtype(speculator.base_config),
        **layer_config(speculator),
        **_settings(shape),
        "num_target_layers": speculator.base_config.num_hidden_layers,
        "dflash_config": {"mask_token_id": shape.mask_token, "target_layer_ids": [k - 1 for k in shape.taps]},
    }
    config["dflash_config"] |= dflash2_settings(shape)
    if shape.causal_layers != shape.sliding_layers:  # which is what SGLang assumes
        config["is_causal"] = bool(shape.causal_layers)
    tensors = drafter.exported_weights()
    del tensors[common.EMBEDDING]
    head = tensors.pop(common.HEAD)
    if isinstance(drafter, DFlash2):
        return config, tensors
    if not rank:
        return config | {"has_own_lm_head": True}, tensors | {common.HEAD: common.whole_head(drafter, head)}
    if shape.draft_vocab_size < shape.vocab_size:
        # DSpark gets the base model's whole LM head too, so one more column of the bias rules out the tokens that
        # were left out. The rank stays a power of two, for the kernels.
        config["markov_rank"] = wider = 1 << rank.bit_length()
        for name in {MARKOV_IN, CONFIDENCE} & tensors.keys():
            tensors[name] = F.pad(tensors[name], (0, wider - rank))
        bias = tensors[MARKOV_OUT].new_zeros(shape.vocab_size, wider)
        tensors[MARKOV_IN][:, rank], bias[:, rank] = VETO, -VETO
        bias[drafter.vocabulary] = F.pad(tensors[MARKOV_OUT], (0, wider - rank))
        tensors[MARKOV_OUT] = bias
    return config, tensors


def method_in(config: Fields) -> str | None:
    """If it is a block drafter's."""
    architectures = set(config.read("architectures", list[str], []))
    method = next((method for method, names in ARCHITECTURES.items() if architectures & set(names)), None)
    return "dspark" if method == "dflash" and config.section("dflash_config").get("projector_type") else method


def load(source: Source) -> Drafter:
    config, nested = source.config, source.config.section("dflash_config")
    source.rename(lambda name: re.sub("|".join(map(re.escape, OTHER_NAMES)), lambda x: OTHER_NAMES[x[0]], name))
    if method := config.get("speculators_model_type"):
        aux_layers = config.read("aux_hidden_state_layer_ids", list[int], [])
        causal = False if config.read("sliding_window_non_causal", bool, method == "dflash2") else None
        return _build(source, config.section("transformer_layer_config"), config, aux_layers, method, causal)
    for key in nested.values.keys() - KNOWN_KEYS:
        nested.expect(key, False)
    nested.expect("projector_type", "dspark")
    nested.expect("attention_mode", "gqa", "mha")
    settings = config | nested.values
    causal = next((settings.read(key, bool) for key in ("is_causal", "causal") if settings.get(key) is not None), None)
    layers = config | {"sliding_window": nested.get("swa_window_size", config.get("sliding_window"))}
    if nested.read("use_swa", bool, False) and SLIDING not in config.read("layer_types", list[str], []):
        layers |= {"layer_types": [SLIDING] * config.read("num_hidden_layers", Few)}
        causal = bool(causal)
    aux_layers = [layer + 1 for layer in settings.read("target_layer_ids", list[int], [])]
    return _build(source, layers, settings, aux_layers, str(method_in(config)), causal)


def _build(
    source: Source, layers: Fields, settings: Fields, aux_layers: list[int], method: str, causal: bool | None
) -> Drafter:
    """`causal` is about the block, in every layer. None: only in the sliding layers."""
    settings.expect("markov_head_type", "vanilla")
    settings.expect("use_aux_hidden_state", True)
    layers.expect("logit_scale", 1)
    if (source.folder / "mask_embedding.pt").exists():
        raise source.damaged("keeps its mask embedding in a pickle, which is never opened since it can run code")
    fields: dict[str, Any] = read_layers(source, layers) | {"qk_norm": True}
    family, dspark = {"dflash": DFlash, "dspark": DSpark, "dflash2": DFlash2}[method], method == "dspark"
    source.scale("v_proj.weight", scale := settings.read("attention_value_scale", Positive, 1))
    source.scale("v_proj.bias", scale)
    if method == "dflash2":
        fields |= _read_dflash2(source, settings, fields)
    from_anchor = settings.read("sample_from_anchor", bool, dspark)
    idle_slots = 0 if from_anchor else 1
    causal_layers = tuple(range(fields["layers"])) if causal else ()
    shape = family.Shape(
        **fields,
        depth=settings.read("block_size", Annotated[Few, Field(gt=idle_slots)], USUAL_BLOCK) - idle_slots,
        taps=tuple(aux_layers),
        mask_token=settings.read("mask_token_id", Annotated[int, Field(ge=0, lt=fields["vocab_size"])]),
        sample_from_anchor=from_anchor,
        causal_layers=fields["sliding_layers"] if causal is None else causal_layers,
        previous_token_rank=settings.read("markov_rank", Count) if dspark else 0,
        confidence_head=dspark and settings.read("enable_confidence_head", bool, CONFIDENCE in source.tensors),
    )
    if CONFIDENCE in source.tensors and not settings.read("confidence_head_with_markov", bool, True):
        source.tensors[CONFIDENCE] = F.pad(source.tensors[CONFIDENCE], (0, shape.previous_token_rank))
    source.tensors["feature_scale"] = torch.ones(len(aux_layers) * source.base_config.hidden_size)
    return common.build_with_aux_layers(source, family, shape, may_borrow_head=True)


def _read_dflash2(source: Source, settings: Fields, layers: dict[str, Any]) -> dict[str, Any]:
    sizes = {key: settings.read(key, Count) for key in DFLASH2_SIZES}
    if layers["width"] % sizes["conv_group_size"] or sizes["selector_top_k"] > layers["draft_vocab_size"]:
        raise source.damaged("has a conv_group_size that does not divide its width, or too large a selector_top_k")
    source.config.expect("draft_vocab_size", layers["vocab_size"])
    # Every reader of the state norms it, so a larger embedding is the same as smaller writes.
    if (scale := settings.read("input_embedding_scale", Positive, 1)) != 1:
        scale_writes(source.tensors, 1 / scale)
    source.scale("norm.weight", scale := settings.read("output_multiplier", Positive, 1))
    source.scale("hidden_projection.weight", 1 / scale)
    return sizes | {"logit_cap": settings.read(CAP, Annotated[float, Field(ge=0)], 0) or None}
