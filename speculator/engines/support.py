"""What each engine serves: which families, for which base models, and which variants of them.

Read from the source of these releases. A model's name is that of config.json's `architectures`, up to its "For".
"""

import logging
import re
from typing import Any

from fms_fsdp.errors import UserError
from speculator.drafters import BLOCK_DRAFTERS

log = logging.getLogger(__name__)
RELEASES = {"vllm": "vLLM 0.35", "sglang": "SGLang 1.0", "llama.cpp": "llama.cpp f5e6915c2"}
# Each engine's families, the best for a short run first, with their formats.
_TAPPING = "eagle3", "dspark", "dflash2", "dflash"
ENGINES = {
    "vllm": {"mtp": "mtp", **dict.fromkeys(_TAPPING, "speculators"), "llama": "transformers", "mlp": "fms"},
    "sglang": {"mtp": "mtp", **dict.fromkeys(_TAPPING, "sglang"), "llama": "transformers"},
    "llama.cpp": dict.fromkeys([*_TAPPING, "llama"], "gguf"),
    "transformers": {"llama": "transformers"},
}
# EAGLE-3 and the block drafters need a base model whose auxiliary hidden states the engine gives.
# Its models that declare `SupportsEagle3`, which serves them all.
_VLLM = """
    AXK1 Afmoe Apertus Arcee Aria Beam Cohere2Moe CohereCompass Cwm DeepseekV2 DeepseekV3 DeepseekV32 DeepseekV4 Emu3
    Ernie4_5 Exaone4_5 FlexOlmo GPTBigCode GPTJ GPTNeoX Gemma Gemma4 Gemma4Unified Glm Glm5Next GlmMoeDsa GptOss Granite
    GraniteDocling GraniteMoe GraniteMoeSWA GraniteMoeShared GraniteSWA HunYuanDenseV1 HunYuanMoEV1 HunYuanVL Inkling2
    Inkling2Loop Jais2 KimiK25 KimiLinear Kolibri1 Laguna Lfm3 Llama Llama4 Llava Mellum MiMoV2Flash MiniCPM3 MiniCPMOcr
    MiniCPMV4_6 MiniCPMV4_7 MiniMaxM2 MiniMaxM3Sparse Ministral3 Mistral Mistral3 ModernBertDecoder MuseGlimmer
    MuseSpark NemotronH Olmo Olmo2 Olmo3 Olmoe Phi Phi3 Qwen2 Qwen2Moe Qwen2_5_VL Qwen3 Qwen3Moe Qwen3Next
    Qwen3OmniMoeThinker Qwen3VL Qwen3VLMoe Qwen3_5 Qwen3_5Moe Qwen4Exp SeedOss SmolLM3 StableLm Starcoder2 VaultGemma
    Youtu
"""
# Its models that have `set_eagle3_layers_to_capture`, and those that have `set_dflash_layers_to_capture`.
_SGLANG_EAGLE3 = """
    Apertus DeepseekV2 DeepseekV3 DeepseekV32 ExaoneMoe Flint Gemma3 Gemma4 Gemma4Unified Glm4Moe Glm4MoeLite Glm5Next
    GlmMoeDsa GptOss KimiK25 Llama Llama4 LongcatFlash Mellum MiniMaxM2 MiniMaxM3Sparse Ministral3 Mistral Phi3 Qwen2
    Qwen2Moe Qwen2_5_VL Qwen3 Qwen3Moe Qwen3Next Qwen3VL Qwen3VLMoe Qwen3_5 Qwen3_5Moe Qwen4Exp
"""
_SGLANG_DFLASH = """
    Beam DeepseekV2 DeepseekV3 DeepseekV32 Ergo Flint Gemma4 Gemma4Unified Glm4MoeLite Glm5Next GlmMoeDsa GptOss Inkling
    KimiK25 Laguna Lfm2 Lfm2Moe Lfm2Vl Llama Mellum MiMoV2Flash MiniMaxM3Sparse Ministral3 Mistral MuseGlimmer MuseSpark
    NemotronH Phi3 Qwen3 Qwen3Moe Qwen3Next Qwen3VL Qwen3VLMoe Qwen3_5 Qwen3_5Moe Qwen4Exp
"""
# Its models whose graphs set `t_layer_inp`.
_LLAMA_CPP = """
    DeepseekV4 Flint Gemma4 GptOss Granite GraniteMoe GraniteMoeHybrid HunYuanDenseV1 HunYuanVL Lfm2 Lfm2Moe Lfm3 Llama
    MiniMax MiniMaxM2 Mistral Mixtral MuseGlimmer MuseSpark NemotronH Qwen3 Qwen3Moe Qwen3Next Qwen3VL Qwen3_5
    Qwen3_5Moe Qwen4Exp
"""
TARGETS = {
    "eagle3": {"vllm": _VLLM.split(), "sglang": _SGLANG_EAGLE3.split(), "llama.cpp": _LLAMA_CPP.split()},
    **{
        family: {"vllm": _VLLM.split(), "sglang": _SGLANG_DFLASH.split(), "llama.cpp": _LLAMA_CPP.split()}
        for family in BLOCK_DRAFTERS
    },
}
VLLM_OMITS_LAST_LAYER = "DeepseekV32", "GlmMoeDsa"
# For these, SGLang takes EAGLE-3's layer ids as the outputs of blocks only if the first is 1.
SGLANG_GUESSES_LAYERS = "DeepseekV2", "DeepseekV3", "DeepseekV32", "Glm4MoeLite", "GlmMoeDsa", "KimiK25"


def check_extraction(config: Any) -> None:
    """vLLM extracts hidden states through its interface for EAGLE-3, whatever the family that they are for."""
    if _name(config) in VLLM_OMITS_LAST_LAYER or "eagle3" not in families_served("vllm", config):
        raise UserError(
            f"{RELEASES['vllm']} cannot extract all the hidden states of {config.architectures[0]}. Serve it without "
            "extraction and give that as --server: the trainer then loads the model too."
        )


def families_served(engine: str, config: Any) -> list[str]:
    """For a base model with this config. One that names no architecture rules none out."""
    name = _name(config)
    return [family for family in ENGINES[engine] if family not in TARGETS or name in (None, *TARGETS[family][engine])]


def check_family(engine: str, family: str, config: Any) -> None:
    served = families_served(engine, config)
    if family in served:
        return
    if family in ENGINES[engine]:
        fault = f"{RELEASES[engine]} cannot give the hidden states of {config.architectures[0]} to {family}"
    else:
        fault = f"--engine={engine} serves no {family} drafter"
    flags = " or ".join(f"--drafter={name}" for name in served if name != "mtp")
    raise UserError(f"{fault}. Train with {flags}, or without --engine.")


def check_servable(engine: str, family: str, shape: Any, config: Any) -> None:
    check_family(engine, family, config)
    if variant := unsupported_variant(ENGINES[engine][family], family, shape, config):
        raise UserError(
            f"This {family} drafter {variant}, which {engine} cannot run. Change that, choose another --drafter, or "
            "leave out --engine."
        )


def warn_if_unservable(family: str, config: Any) -> None:
    """Without --engine it is no error: the drafter runs here all the same, and engines add models every month."""
    served = {engine: families_served(engine, config) for engine in ("vllm", "sglang")}
    unable = [engine for engine in served if family not in served[engine]]
    if family not in TARGETS or not unable:
        return
    if able := [engine for engine in served if engine not in unable]:
        cure = f"{RELEASES[able[0]]} can."
    else:
        others = [other for other in TARGETS if any(other in families for families in served.values())]
        flags = " or ".join(f"--drafter={other}" for other in (*others, "llama"))
        cure = f"Before a long run, check a newer release or vLLM's `--model-impl transformers`, or use {flags}."
    log.warning(
        "%s cannot give the hidden states of %s to a drafter of the %s family. %s",
        " and ".join(RELEASES[engine] for engine in unable),
        config.architectures[0],
        family,
        cure,
    )


def unsupported_variant(format: str, family: str, shape: Any, config: Any) -> str | None:
    """What the format's engine cannot run of this shape, to complete "This drafter ..."."""
    found = {}
    if family == "dflash2":
        found["caps its logits"] = bool(shape.logit_cap) and format != "sglang"
        found["samples from the anchor"] = shape.sample_from_anchor
        is_narrow = shape.width < shape.selector_top_k * (shape.selector_top_k + 1)
        found["is too narrow for its selector_top_k"] = is_narrow and format == "gguf"
    family = "dflash" if family in BLOCK_DRAFTERS else family
    if getattr(shape, "latent", None):
        found["has latent attention"] = (family, format) != ("eagle3", "sglang")
    if format == "gguf":
        found["turns only some of a head by RoPE"] = bool(shape.rotary_width)
        found["has biases"] = (shape.attention_bias or shape.mlp_bias) and (family != "llama" or shape.qk_norm)
        found["scales its RoPE by YaRN"] = (shape.rope_scaling or {}).get("rope_type") == "yarn"
    if format == "sglang":
        found["reads the base model's embedding as a layer"] = 0 in shape.taps
    match family, format:
        case "eagle3", "sglang":
            found["reads a single layer"] = len(shape.taps) == 1
            found["norms its residual"] = shape.norm_before_residual
            guesses = _name(config) in SGLANG_GUESSES_LAYERS
            found["does not start at layer 2 of this architecture"] = guesses and shape.taps[0] != 2
        case "eagle3", "gguf":
            found["does not read exactly three layers"] = len(shape.taps) != 3
        case "dflash", "sglang":
            found["is not as wide as its base model"] = bool(shape.base_width)
        case "dflash", "speculators":
            causal = shape.causal_layers
            found["has a causal block in a layer that does not slide"] = causal not in ((), shape.sliding_layers)
        case "dflash", "gguf":
            found["is not as wide as its base model"] = bool(shape.base_width)
            found["has a causal block in only some layers"] = 0 < len(shape.causal_layers) < shape.layers
        case "llama", "gguf":
            found["is a Qwen3 with scaled RoPE"] = shape.qk_norm and bool(shape.rope_scaling)
    if family == "eagle3" and format != "speculators":
        found["has several layers"] = shape.layers > 1
        found["norms its queries and keys"] = shape.qk_norm
        found["has a sliding window"] = bool(shape.sliding_layers)
    if family == "dflash" and format != "speculators" and not shape.previous_token_rank:
        found["samples from the anchor without a Markov head"] = shape.sample_from_anchor
    return next((variant for variant, present in found.items() if present), None)


def _name(config: Any) -> str | None:
    return re.sub(r"_?For[A-Z]\w*$", "", config.architectures[0]) if config.architectures else None
