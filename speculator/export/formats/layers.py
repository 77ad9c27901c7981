"""A transformer drafter's shape as a transformers config, which three formats hold."""

import re
from typing import Annotated, Any

import torch
from pydantic import Field

from speculator.drafters.layers.shapes import TransformerShape
from speculator.drafters.layers.transformer import LATENT_SIZES, Rotary, in_halves
from speculator.drafters.stored import Speculator
from speculator.export.source import Count, Few, Fields, Positive, Source

FULL, SLIDING = "full_attention", "sliding_attention"
ROTATED, STILL = "qk_rope_head_dim", "qk_nope_head_dim"  # of a head in latent attention
Even = Annotated[int, Field(ge=2, le=4096, multiple_of=2)]
# Each size of a shape, with its key in a config and the values that it may have there.
SIZES: dict[str, tuple[str, Any]] = {
    "vocab_size": ("vocab_size", Count),
    "width": ("hidden_size", Count),
    "inner_width": ("intermediate_size", Count),
    "layers": ("num_hidden_layers", Few),
    "heads": ("num_attention_heads", Count),
    "key_heads": ("num_key_value_heads", Count),
    "head_width": ("head_dim", Even),
    "eps": ("rms_norm_eps", Positive),
}


def layer_config(speculator: Speculator) -> dict[str, Any]:
    shape = speculator.drafter.shape
    config = {
        "model_type": "qwen3" if shape.qk_norm else "llama",
        **{key: getattr(shape, name) for name, (key, _) in SIZES.items()},
        "hidden_act": "silu",
        "attention_bias": shape.attention_bias,
        "mlp_bias": shape.mlp_bias,
        "max_position_embeddings": getattr(speculator.base_config, "max_position_embeddings", None) or 32768,
        "tie_word_embeddings": False,
        # In the forms of transformers 4 and 5: a loader that misses its own takes a default in silence.
        "rope_theta": shape.rope_theta,
        "rope_parameters": {"rope_type": "default", **(shape.rope_scaling or {}), "rope_theta": shape.rope_theta},
        **{key: getattr(speculator.base_config, key, None) for key in ("bos_token_id", "eos_token_id")},
    }
    if shape.latent:
        del config["head_dim"]
        still = shape.head_width - shape.rotary_width
        config |= {"model_type": "deepseek_v3", ROTATED: shape.rotary_width, STILL: still, **shape.latent}
    elif shape.rotary_width:
        for holder in config, config["rope_parameters"]:
            holder["partial_rotary_factor"] = shape.rotary_width / shape.head_width
    if shape.rope_scaling:
        config["rope_scaling"] = config["rope_parameters"]
    if shape.sliding_layers:
        kinds = [SLIDING if shape.window(layer) else FULL for layer in range(shape.layers)]
        config |= {"layer_types": kinds, "sliding_window": shape.sliding_window, "use_sliding_window": True}
    return config


def read_layers(source: Source, config: Fields) -> dict[str, Any]:
    """The fields of a TransformerShape, but for its depth. Engines go by the architecture and not by the model type,
    which is often the base model's. So the tensors tell what a layer has."""
    config.expect("hidden_act", "silu")
    for key in "use_gemma_norm", "rope_interleaved", "add_swa_attention_sink_bias":
        config.expect(key, False)
    qwen3, heads = config.get("model_type") == "qwen3", config.read("num_attention_heads", Count)
    head_width = 128 if qwen3 else config.read("hidden_size", Count) // heads
    defaults = {"key_heads": heads, "head_width": head_width, "eps": 1e-6}
    fields = {name: config.read(key, kind, defaults.get(name)) for name, (key, kind) in SIZES.items()}
    source.check_base(vocab_size=fields["vocab_size"])
    if heads % fields["key_heads"]:
        raise source.damaged("has attention heads that its key-value heads do not divide")
    at_most_all = Annotated[int, Field(ge=1, le=fields["vocab_size"])]
    fields["draft_vocab_size"] = source.config.read("draft_vocab_size", at_most_all, fields["vocab_size"])
    fields |= _read_parts(source) | _read_window(source, config, fields["layers"])
    fields |= _read_rope(config, fields["head_width"])
    if source.holds("kv_b_proj.weight"):
        rotated = config.read(ROTATED, Even)
        fields |= {"key_heads": heads, "head_width": rotated + config.read(STILL, Even), "rotary_width": rotated}
        fields["latent"] = {key: config.read(key, Count) for key in LATENT_SIZES}
    if not config.read("is_neox_style", bool, True):
        _turn_halves(source, fields["head_width"], fields["rotary_width"] or fields["head_width"])
    try:
        Rotary(TransformerShape(depth=1, **fields))
    except Exception as error:  # transformers raises many kinds for bad parameters
        raise source.damaged(f"has RoPE parameters that cannot be used ({error})") from None
    return fields


def _read_parts(source: Source) -> dict[str, bool]:
    if has_bias := source.holds("q_proj.bias"):  # Qwen2 has none in the output, where a Llama has all or none
        for name in [name for name in source.tensors if name.endswith("o_proj.weight")]:
            source.tensors.setdefault(name.removesuffix("weight") + "bias", torch.zeros(len(source.tensors[name])))
    return {
        "qk_norm": source.holds("q_norm.weight"),
        "attention_bias": has_bias,
        "mlp_bias": source.holds("up_proj.bias"),
    }


def _turn_halves(source: Source, head_width: int, rotary_width: int) -> None:
    order = torch.cat([in_halves(torch.arange(rotary_width)), torch.arange(rotary_width, head_width)])
    for name, tensor in source.tensors.items():
        if re.search(r"\.[qk]_(proj|norm)\.", name) and len(tensor) % head_width == 0:
            source.tensors[name] = tensor.unflatten(0, (-1, head_width))[:, order].flatten(0, 1)


def _read_window(source: Source, config: Fields, layers: int) -> dict[str, Any]:
    kinds = config.read("layer_types", list[str], [])
    if not kinds:  # then loaders disagree on which layers slide
        config.expect("use_sliding_window", False)
    elif len(kinds) != layers or set(kinds) - {FULL, SLIDING}:
        raise source.damaged(f"has layer_types that are not {FULL} or {SLIDING} for each of its {layers} layers")
    sliding = tuple(layer for layer, kind in enumerate(kinds) if kind == SLIDING)
    return {"sliding_layers": sliding, "sliding_window": config.read("sliding_window", Count) if sliding else None}


def _read_rope(config: Fields, head_width: int) -> dict[str, Any]:
    rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    for key in "rope_type", "type":
        rope.expect(key, "default", "linear", "llama3", "yarn", "mrope", *["dynamic"] * bool(rope.get("alpha")))
    for key in FULL, SLIDING:
        rope.expect(key)
    share = rope.read("partial_rotary_factor", Annotated[Positive, Field(le=1)], config.get("partial_rotary_factor", 1))
    width = max(int(share * head_width) // 2 * 2, 2)
    theta = rope.read("rope_theta", Positive, config.get("rope_theta", 1e4))
    kind = rope.get("rope_type", rope.get("type", "default"))
    scaling = {key: x for key, x in rope.values.items() if key not in ("rope_theta", "type", "partial_rotary_factor")}
    if kind == "dynamic":  # Hunyuan's, which is only a larger base
        theta *= rope.read("alpha", Positive) ** (width / max(width - 2, 1))
    if kind in ("default", "mrope", "dynamic"):
        # On text, all axes of a multi-axis RoPE have one position. An export keeps them for images.
        kind, scaling = "default", {key: value for key, value in scaling.items() if key.startswith("mrope")}
    elif kind != "linear" and "original_max_position_embeddings" not in scaling:
        scaling["original_max_position_embeddings"] = config.read("max_position_embeddings", Count)
    return {
        "rope_theta": theta,
        "rope_scaling": scaling | {"rope_type": kind} if scaling or kind != "default" else None,
        "rotary_width": width if width < head_width else None,
    }
