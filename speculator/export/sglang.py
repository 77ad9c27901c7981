"""The plain layouts that SGLang loads. Its layer `k` is the output of block `k`, which is our `k+1`."""

import shlex
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fms_fsdp.errors import UserError
from speculator.drafters.eagle3 import Eagle3
from speculator.drafters.interface import Drafter
from speculator.drafters.stored import Speculator
from speculator.export.layers import layer_config
from speculator.export.source import MOST_STEPS, Fields, Source
from speculator.export.tapping import (
    CONFIDENCE,
    EMBEDDING,
    HEAD,
    MARKOV_IN,
    MARKOV_OUT,
    dspark_config,
    eagle3_config,
    engine_tensors,
    read_dflash,
    read_eagle3,
)
from speculator.export.vocabulary import is_reduced, vocabulary_maps, whole_head

FAMILIES = ("eagle3", "dflash")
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
    *("use_aux_hidden_state", "causal"),
}
VETO = 32.0  # its square is taken from the logit of a token that was left out


def contents(speculator: Speculator) -> tuple[dict[str, Any], dict[str, Tensor]]:
    algorithm = _algorithm(speculator.drafter)
    _check_servable(speculator.drafter.shape, algorithm)
    settings, tensors = _eagle3(speculator) if algorithm == "EAGLE3" else _dflash(speculator)
    config = {
        "architectures": [ARCHITECTURES[algorithm][0]],
        "base_model_name_or_path": speculator.base_name,
        # SGLang would run a float32 drafter in float16, beside a base model in bfloat16.
        "dtype": _dtype(speculator),
        **layer_config(speculator),
        **settings,
    }
    return config, tensors


def _check_servable(shape: Any, algorithm: str) -> None:
    faults = {
        "reads the base model's embedding as a layer": shape.taps[0] == 0,
        "reads a single layer": algorithm == "EAGLE3" and len(shape.taps) == 1,
        "norms its queries and keys": algorithm == "EAGLE3" and shape.qk_norm,
        "norms its residual": algorithm == "EAGLE3" and shape.norm_before_residual,
        "samples from the anchor with no previous-token bias": algorithm == "DFLASH" and shape.sample_from_anchor,
    }
    for fault, present in faults.items():
        if present:
            raise UserError(f"This drafter {fault}, which SGLang cannot run. Use --format=speculators, for vLLM.")


def _eagle3(speculator: Speculator) -> tuple[dict[str, Any], dict[str, Tensor]]:
    drafter = speculator.drafter
    settings = {
        **eagle3_config(drafter.shape),  # vLLM reads these layers, and SGLang those below
        "eagle_config": {
            "eagle_aux_hidden_state_layer_ids": [layer - 1 for layer in drafter.taps],
            "use_aux_hidden_state": True,
        },
        "speculative_tokens": drafter.shape.depth,
    }
    tensors = {name.replace("layers.0.", "midlayer."): tensor for name, tensor in engine_tensors(drafter).items()}
    return settings, tensors | vocabulary_maps(drafter)


def _dflash(speculator: Speculator) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """SGLang lends the embedding, and knows no reduced vocabulary here."""
    drafter, shape = speculator.drafter, speculator.drafter.shape
    settings = {
        "block_size": shape.block,
        "num_target_layers": speculator.base_config.num_hidden_layers,
        "sample_from_anchor": shape.sample_from_anchor,
        "dflash_config": {"mask_token_id": shape.mask_token, "target_layer_ids": [k - 1 for k in shape.taps]},
        **dspark_config(shape),
    }
    tensors = engine_tensors(drafter)
    del tensors[EMBEDDING]
    head = tensors.pop(HEAD)
    if not shape.previous_token_rank:
        return {**settings, "has_own_lm_head": True}, {**tensors, HEAD: whole_head(drafter, head)}
    if is_reduced(drafter):
        # To DSpark it lends the whole head too, so one more column of the bias rules out the tokens that were left
        # out. The rank stays a power of two, for the kernels.
        rank = shape.previous_token_rank
        settings["markov_rank"] = wider = 1 << rank.bit_length()
        for name in {MARKOV_IN, CONFIDENCE} & tensors.keys():
            tensors[name] = F.pad(tensors[name], (0, wider - rank))
        bias = tensors[MARKOV_OUT].new_zeros(shape.vocab_size, wider)
        tensors[MARKOV_IN][:, rank], bias[:, rank] = VETO, -VETO
        bias[drafter.vocabulary] = F.pad(tensors[MARKOV_OUT], (0, wider - rank))
        tensors[MARKOV_OUT] = bias
    return settings, tensors


def command(speculator: Speculator, path: str) -> str:
    algorithm, depth = _algorithm(speculator.drafter), speculator.drafter.shape.depth
    options = {
        "model-path": speculator.base_name,
        "dtype": _dtype(speculator),
        "speculative-algorithm": algorithm,
        "speculative-draft-model-path": path,
        **({"speculative-num-steps": depth, "speculative-eagle-topk": 1} if algorithm == "EAGLE3" else {}),
        # SGLang counts the token that the draft starts from.
        "speculative-num-draft-tokens": depth + 1,
    }
    return shlex.join(["python", "-m", "sglang.launch_server", *(f"--{key}={x}" for key, x in options.items())])


def recognises(config: Fields) -> bool:
    return _algorithm_of(config) is not None


def load(source: Source) -> Drafter:
    config, algorithm = source.config, _algorithm_of(source.config)
    if algorithm == "EAGLE3":
        return _load_eagle3(source)
    nested = config.section("dflash_config")
    for key in nested.values.keys() - DFLASH_KEYS:
        nested.expect(key, False)
    settings = Fields({**config.values, **nested.values}, config.file)
    for key in "causal", "is_causal":
        settings.expect(key, False)
    taps = [layer + 1 for layer in settings.items("target_layer_ids", int)]
    return read_dflash(source, config, settings, taps, algorithm == "DSPARK")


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
    depth = config.count("speculative_tokens", Eagle3.default_depth, most=MOST_STEPS)
    settings = Fields({**config.values, **nested.values}, config.file)
    return read_eagle3(source, config, settings, for_vllm or for_sglang, depth)


def _algorithm(drafter: Drafter) -> str:
    if isinstance(drafter, Eagle3):
        return "EAGLE3"
    return "DSPARK" if drafter.shape.previous_token_rank else "DFLASH"


def _algorithm_of(config: Fields) -> str | None:
    architectures = set(config.items("architectures", str))
    # The authors of EAGLE-3 publish it as a plain Llama with a draft vocabulary.
    if "LlamaForCausalLM" in architectures and config.get("draft_vocab_size"):
        return "EAGLE3"
    return next((algorithm for algorithm, names in ARCHITECTURES.items() if architectures & set(names)), None)


def _dtype(speculator: Speculator) -> str:
    return "float16" if str(speculator.base_config.dtype).removeprefix("torch.") == "float16" else "bfloat16"
