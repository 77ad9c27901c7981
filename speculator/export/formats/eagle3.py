"""EAGLE-3 for vLLM and for SGLang, whose layer `k` is the output of block `k`, and so our `k+1`."""

import re
from typing import Any

from fms_fsdp.errors import UserError
from speculator.drafters.eagle3 import Eagle3, Eagle3Shape, eagle3_layers
from speculator.drafters.interface import Drafter
from speculator.drafters.stored import Speculator
from speculator.engines.sglang import sglang_dtype
from speculator.export.formats import common
from speculator.export.formats.layers import layer_config, read_layers
from speculator.export.source import Few, Fields, Positive, Source
from speculator.settings.drafter import DEPTH

_BASES = "Llama", "Qwen3", "Qwen2_5vl", "Qwen3vl", "MiniMaxM2", "DeepseekV3", "DeepseekV2"
ARCHITECTURES = PLAIN, *_, LATENT = "LlamaForCausalLMEagle3", *(f"Eagle3{name}ForCausalLM" for name in _BASES)
LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
# Written also where false: the loaders' defaults differ.
NORMS = "fc_norm", "norm_before_fc", "norm_before_residual", "norm_output"


def _settings(shape: Eagle3Shape) -> dict[str, Any]:
    return {LAYER_IDS: list(shape.taps), **{key: getattr(shape, key) for key in ("draft_vocab_size", *NORMS)}}


def for_speculators(speculator: Speculator) -> common.Contents:
    shape = speculator.drafter.shape
    # vLLM sizes `fc` by this count, not by the list of layers.
    return common.speculators_contents(speculator, _settings(shape), {"num_aux_hidden_states": len(shape.taps)})


def for_sglang(speculator: Speculator) -> common.Contents:
    drafter, shape = speculator.drafter, speculator.drafter.shape
    config = {
        **common.plain_config(speculator, LATENT if shape.latent else PLAIN),
        **common.base_width(shape),
        "dtype": sglang_dtype(speculator.base_config),
        **layer_config(speculator),
        **_settings(shape),  # vLLM reads these layers, and SGLang those below
        "eagle_config": {LAYER_IDS: [layer - 1 for layer in shape.taps], "use_aux_hidden_state": True},
        "speculative_tokens": shape.depth,
    }
    tensors = {name.replace("layers.0.", "midlayer."): tensor for name, tensor in drafter.exported_weights().items()}
    return config, tensors | common.vocabulary_maps(drafter)


def load(source: Source) -> Drafter:
    config, nested = source.config, source.config.section("eagle_config")
    if config.get("speculators_model_type"):
        config.read("norm_before_residual", bool)  # required, since vLLM and the package take its absence differently
        proposals = config.section("speculators_config").read("proposal_methods", list[dict], []) or [{}]
        depth = Fields(proposals[0], config.file).read("speculative_tokens", Few)
        layers = config.section("transformer_layer_config")
    else:
        config.expect("use_aux_norm", False)
        layers, depth = config, config.read("speculative_tokens", Few, DEPTH)
    for_vllm = config.read(LAYER_IDS, list[int], [])
    for_sglang = [layer + 1 for layer in nested.read(LAYER_IDS, list[int], [])]
    if for_vllm and for_sglang and for_vllm != for_sglang:
        raise UserError(
            f"{config.file} has vLLM read layers {for_vllm} and SGLang read {for_sglang}. Remove the list of "
            f"{LAYER_IDS} that it was not trained with."
        )
    settings = config | nested.values
    settings.expect("use_aux_hidden_state", True)
    source.scale(common.HEAD, layers.read("logit_scale", Positive, 1))
    for name in [name for name in source.tensors if re.search(r"layers\.[1-9]\d*\.hidden_norm", name)]:
        del source.tensors[name]  # which only the first layer uses
    shape = Eagle3Shape(
        **read_layers(source, layers),
        **{norm: settings.read(norm, bool, False) for norm in NORMS},
        depth=depth,
        taps=tuple(for_vllm or for_sglang or eagle3_layers(source.base_config.num_hidden_layers)),
    )
    # A trained LM head that went missing must not pass for a borrowed one.
    return common.build_with_aux_layers(source, Eagle3, shape, may_borrow_head=config.get("draft_vocab_size") is None)
