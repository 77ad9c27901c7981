"""DFlash and DSpark for vLLM and for SGLang, whose layer `k` is the output of block `k`, and so our `k+1`."""

from typing import Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import Field

from speculator.drafters.dflash import DFlash, DFlashShape
from speculator.drafters.interface import Drafter
from speculator.drafters.stored import Speculator
from speculator.engines.sglang import sglang_dtype
from speculator.export.formats import common
from speculator.export.formats.layers import SLIDING, layer_config, read_layers
from speculator.export.source import Count, Few, Fields, Source

DSPARK_ARCHITECTURES = "Qwen3DSparkModel", "DSparkDraftModel"
ARCHITECTURES = "DFlashDraftModel", *DSPARK_ARCHITECTURES
# Any other key of `dflash_config` selects a variant of the model.
KNOWN_KEYS = {
    *("block_size", "mask_token", "mask_token_id", "num_target_layers", "sample_from_anchor", "target_layer_ids"),
    *("markov_rank", "markov_head_type", "enable_confidence_head", "confidence_head_with_markov"),
    *("use_aux_hidden_state", "causal", "use_swa", "swa_window_size"),
    *("projector_type", "attention_mode", "confidence_head_alpha"),
}
MARKOV_IN, MARKOV_OUT = DFlash.export_name("markov_w1.weight"), DFlash.export_name("markov_w2.weight")
CONFIDENCE = DFlash.export_name("confidence.weight")
VETO = 32.0  # its square is taken from the logit of a token that was left out


def _settings(shape: DFlashShape) -> dict[str, Any]:
    settings: dict[str, Any] = {"block_size": shape.block, "sample_from_anchor": shape.sample_from_anchor}
    if shape.previous_token_rank:
        settings |= {"markov_rank": shape.previous_token_rank, "markov_head_type": "vanilla"}
        settings |= {"enable_confidence_head": shape.confidence_head, "confidence_head_with_markov": True}
    return settings


def for_speculators(speculator: Speculator) -> common.Contents:
    shape = speculator.drafter.shape
    settings = _settings(shape) | {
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
        **common.plain_config(speculator, DSPARK_ARCHITECTURES[0] if rank else ARCHITECTURES[0]),
        "dtype": sglang_dtype(speculator.base_config),
        **layer_config(speculator),
        **_settings(shape),
        "num_target_layers": speculator.base_config.num_hidden_layers,
        "dflash_config": {"mask_token_id": shape.mask_token, "target_layer_ids": [k - 1 for k in shape.taps]},
    }
    if shape.causal_layers != shape.sliding_layers:  # which is what SGLang assumes
        config["is_causal"] = bool(shape.causal_layers)
    tensors = drafter.exported_weights()
    del tensors[common.EMBEDDING]
    head = tensors.pop(common.HEAD)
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


def load(source: Source) -> Drafter:
    config, nested = source.config, source.config.section("dflash_config")
    if method := config.get("speculators_model_type"):
        aux_layers = config.read("aux_hidden_state_layer_ids", list[int], [])
        causal = False if config.read("sliding_window_non_causal", bool, False) else None
        layers = config.section("transformer_layer_config")
        return _build(source, layers, config, aux_layers, method == "dspark", causal)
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
    dspark = ARCHITECTURES[0] not in config.get("architectures") or bool(nested.get("projector_type"))
    return _build(source, layers, settings, aux_layers, dspark, causal)


def _build(
    source: Source, layers: Fields, settings: Fields, aux_layers: list[int], dspark: bool, causal: bool | None
) -> Drafter:
    """`causal` is about the block, in every layer. None: only in the sliding layers."""
    settings.expect("markov_head_type", "vanilla")
    settings.expect("use_aux_hidden_state", True)
    if (source.folder / "mask_embedding.pt").exists():
        raise source.damaged("keeps its mask embedding in a pickle, which is never opened since it can run code")
    fields: dict[str, Any] = read_layers(source, layers) | {"qk_norm": True}
    from_anchor = settings.read("sample_from_anchor", bool, dspark)
    idle_slots = 0 if from_anchor else 1
    causal_layers = tuple(range(fields["layers"])) if causal else ()
    shape = DFlashShape(
        **fields,
        depth=settings.read("block_size", Annotated[Few, Field(gt=idle_slots)]) - idle_slots,
        taps=tuple(aux_layers),
        mask_token=settings.read("mask_token_id", Annotated[int, Field(ge=0, lt=fields["vocab_size"])]),
        sample_from_anchor=from_anchor,
        causal_layers=fields["sliding_layers"] if causal is None else causal_layers,
        previous_token_rank=settings.read("markov_rank", Count) if dspark else 0,
        confidence_head=dspark and settings.read("enable_confidence_head", bool, CONFIDENCE in source.tensors),
    )
    if CONFIDENCE in source.tensors and not settings.read("confidence_head_with_markov", bool, True):
        source.tensors[CONFIDENCE] = F.pad(source.tensors[CONFIDENCE], (0, shape.previous_token_rank))
    source.tensors["feature_scale"] = torch.ones(len(aux_layers) * shape.width)
    return common.build_with_aux_layers(source, DFlash, shape, may_borrow_head=True)
