"""The plain layouts that SGLang loads. Its layer `k` is the output of block `k`, which is our `k+1`."""

import shlex
from functools import partial
from typing import Any

import torch.nn.functional as F

from fms_fsdp.errors import UserError
from speculator.drafters.dflash import DFlash
from speculator.drafters.interface import Drafter
from speculator.drafters.stored import Speculator
from speculator.export.converter import Contents, Converter
from speculator.export.formats.aux_layers import EMBEDDING, HEAD
from speculator.export.formats.dflash_config import CONFIDENCE, dspark_config, read_dflash
from speculator.export.formats.eagle3_config import eagle3_config, read_eagle3
from speculator.export.formats.layers import SLIDING, layer_config
from speculator.export.formats.vocabulary import is_reduced, vocabulary_maps, whole_head
from speculator.export.source import MOST_STEPS, Fields, Source
from speculator.export.targets import sglang_misreads
from speculator.settings.drafter import DEPTH

# The first name of each is the one that is written.
ARCHITECTURES = {
    "EAGLE3": ("LlamaForCausalLMEagle3", "Eagle3LlamaForCausalLM"),
    "DFLASH": ("DFlashDraftModel",),
    "DSPARK": ("Qwen3DSparkModel", "DSparkDraftModel"),
}
# Any other key of `dflash_config` selects a variant of the model.
DFLASH_KEYS = {
    *("block_size", "mask_token", "mask_token_id", "num_target_layers", "sample_from_anchor", "target_layer_ids"),
    *("markov_rank", "markov_head_type", "enable_confidence_head", "confidence_head_with_markov"),
    *("use_aux_hidden_state", "causal", "use_swa", "swa_window_size"),
    *("projector_type", "attention_mode", "confidence_head_alpha"),
}
MARKOV_IN, MARKOV_OUT = DFlash.export_name("markov_w1.weight"), DFlash.export_name("markov_w2.weight")
READS_EMBEDDING = "reads the base model's embedding as a layer"
VETO = 32.0  # its square is taken from the logit of a token that was left out


def _config(speculator: Speculator, algorithm: str) -> dict[str, Any]:
    """What every family's config starts with."""
    return {
        "architectures": [ARCHITECTURES[algorithm][0]],
        "base_model_name_or_path": speculator.base_model,
        # SGLang would run a float32 drafter in float16, beside a base model in bfloat16.
        "dtype": _dtype(speculator),
        **layer_config(speculator),
    }


def _command(speculator: Speculator, path: str, algorithm: str, more: dict[str, int]) -> str:
    options = {
        "model-path": speculator.base_model,
        **({"revision": speculator.base_revision} if speculator.base_revision else {}),
        "dtype": _dtype(speculator),
        "speculative-algorithm": algorithm,
        "speculative-draft-model-path": path,
        **more,
        # SGLang counts the token that the draft starts from.
        "speculative-num-draft-tokens": speculator.drafter.shape.depth + 1,
    }
    return shlex.join(["python", "-m", "sglang.launch_server", *(f"--{key}={x}" for key, x in options.items())])


def _algorithm_in(config: Fields) -> str | None:
    architectures = set(config.items("architectures", str))
    # The authors of EAGLE-3 publish it as a plain Llama with a draft vocabulary.
    if "LlamaForCausalLM" in architectures and config.get("draft_vocab_size"):
        return "EAGLE3"
    return next((algorithm for algorithm, names in ARCHITECTURES.items() if architectures & set(names)), None)


def _dtype(speculator: Speculator) -> str:
    return "float16" if str(speculator.base_config.dtype).removeprefix("torch.") == "float16" else "bfloat16"


def _eagle3(speculator: Speculator) -> Contents:
    drafter, shape = speculator.drafter, speculator.drafter.shape
    config = {
        **_config(speculator, "EAGLE3"),
        **eagle3_config(shape),  # vLLM reads these layers, and SGLang those below
        "eagle_config": {
            "eagle_aux_hidden_state_layer_ids": [layer - 1 for layer in shape.taps],
            "use_aux_hidden_state": True,
        },
        "speculative_tokens": shape.depth,
    }
    tensors = {name.replace("layers.0.", "midlayer."): tensor for name, tensor in drafter.exported_weights().items()}
    return config, tensors | vocabulary_maps(drafter)


def _eagle3_faults(shape: Any, base_config: Any) -> dict[str, bool]:
    return {
        READS_EMBEDDING: 0 in shape.taps,
        "reads a single layer": len(shape.taps) == 1,
        "norms its queries and keys": shape.qk_norm,
        "norms its residual": shape.norm_before_residual,
        "has a sliding window": bool(shape.sliding_layers),
        "does not start at layer 2 of this architecture": sglang_misreads(shape.taps, base_config),
    }


def chain_command(algorithm: str, speculator: Speculator, path: str) -> str:
    chain = {"speculative-num-steps": speculator.drafter.shape.depth, "speculative-eagle-topk": 1}
    return _command(speculator, path, algorithm, chain)


def _load_eagle3(source: Source) -> Drafter:
    config, nested = source.config, source.config.section("eagle_config")
    config.expect("use_aux_norm", False)
    config.expect("tie_word_embeddings", False)
    for_vllm = config.items("eagle_aux_hidden_state_layer_ids", int)
    for_sglang = [layer + 1 for layer in nested.items("eagle_aux_hidden_state_layer_ids", int)]
    if for_vllm and for_sglang and for_vllm != for_sglang:
        raise UserError(
            f"{config.file} has vLLM read layers {for_vllm} and SGLang read {for_sglang}. Remove the list of "
            "eagle_aux_hidden_state_layer_ids that it was not trained with."
        )
    depth = config.count("speculative_tokens", DEPTH, most=MOST_STEPS)
    settings = Fields({**config.values, **nested.values}, config.file)
    return read_eagle3(source, config, settings, for_vllm or for_sglang, depth)


def _dflash_algorithm(speculator: Speculator) -> str:
    return "DSPARK" if speculator.drafter.shape.previous_token_rank else "DFLASH"


def _dflash(speculator: Speculator) -> Contents:
    """SGLang uses the base model's embedding, and has no draft vocabulary for this family."""
    drafter, shape = speculator.drafter, speculator.drafter.shape
    config = {
        **_config(speculator, _dflash_algorithm(speculator)),
        "block_size": shape.block,
        "num_target_layers": speculator.base_config.num_hidden_layers,
        "sample_from_anchor": shape.sample_from_anchor,
        "dflash_config": {"mask_token_id": shape.mask_token, "target_layer_ids": [k - 1 for k in shape.taps]},
        **dspark_config(shape),
    }
    if shape.causal_layers != shape.sliding_layers:  # which is what SGLang assumes
        config["is_causal"] = bool(shape.causal_layers)
    tensors = drafter.exported_weights()
    del tensors[EMBEDDING]
    head = tensors.pop(HEAD)
    if not shape.previous_token_rank:
        return {**config, "has_own_lm_head": True}, {**tensors, HEAD: whole_head(drafter, head)}
    if is_reduced(drafter):
        # DSpark gets the base model's whole LM head too, so one more column of the bias rules out the tokens that
        # were left out. The rank stays a power of two, for the kernels.
        rank = shape.previous_token_rank
        config["markov_rank"] = wider = 1 << rank.bit_length()
        for name in {MARKOV_IN, CONFIDENCE} & tensors.keys():
            tensors[name] = F.pad(tensors[name], (0, wider - rank))
        bias = tensors[MARKOV_OUT].new_zeros(shape.vocab_size, wider)
        tensors[MARKOV_IN][:, rank], bias[:, rank] = VETO, -VETO
        bias[drafter.vocabulary] = F.pad(tensors[MARKOV_OUT], (0, wider - rank))
        tensors[MARKOV_OUT] = bias
    return config, tensors


def _dflash_faults(shape: Any, base_config: Any) -> dict[str, bool]:
    unbiased = shape.sample_from_anchor and not shape.previous_token_rank
    return {READS_EMBEDDING: 0 in shape.taps, "samples from the anchor without a Markov head": unbiased}


def _load_dflash(source: Source) -> Drafter:
    config, nested = source.config, source.config.section("dflash_config")
    for key in nested.values.keys() - DFLASH_KEYS:
        nested.expect(key, False)
    nested.expect("projector_type", "dspark")
    nested.expect("attention_mode", "gqa", "mha")
    settings = Fields({**config.values, **nested.values}, config.file)
    causal = next((settings.flag(key) for key in ("is_causal", "causal") if settings.get(key) is not None), None)
    layers = config.values | {"sliding_window": nested.get("swa_window_size", config.get("sliding_window"))}
    if nested.flag("use_swa", False) and SLIDING not in config.items("layer_types", str):
        layers["layer_types"], causal = [SLIDING] * config.count("num_hidden_layers", most=MOST_STEPS), bool(causal)
    taps = [layer + 1 for layer in settings.items("target_layer_ids", int)]
    dspark = _algorithm_in(config) == "DSPARK" or bool(nested.get("projector_type"))
    return read_dflash(source, Fields(layers, config.file), settings, taps, dspark, causal)


CONVERTERS = {
    "eagle3": Converter(
        _eagle3,
        command=partial(chain_command, "EAGLE3"),
        recognises=lambda config: _algorithm_in(config) == "EAGLE3",
        load=_load_eagle3,
        faults=_eagle3_faults,
    ),
    "dflash": Converter(
        _dflash,
        command=lambda speculator, path: _command(speculator, path, _dflash_algorithm(speculator), {}),
        recognises=lambda config: _algorithm_in(config) in ("DFLASH", "DSPARK"),
        load=_load_dflash,
        faults=_dflash_faults,
    ),
}
