"""A transformer drafter's shape as a transformers config, which three formats hold."""

from typing import Annotated, Any

from pydantic import Field

from speculator.drafters.layers.shapes import TransformerShape
from speculator.drafters.layers.transformer import Rotary
from speculator.drafters.stored import Speculator
from speculator.export.source import Count, Few, Fields, Positive, Source

FULL, SLIDING = "full_attention", "sliding_attention"
# Each size of a shape, with its key in a config and the values that it may have there.
SIZES: dict[str, tuple[str, Any]] = {
    "vocab_size": ("vocab_size", Count),
    "width": ("hidden_size", Count),
    "inner_width": ("intermediate_size", Count),
    "layers": ("num_hidden_layers", Few),
    "heads": ("num_attention_heads", Count),
    "key_heads": ("num_key_value_heads", Count),
    "head_width": ("head_dim", Annotated[int, Field(ge=2, le=4096, multiple_of=2)]),
    "eps": ("rms_norm_eps", Positive),
}


def layer_config(speculator: Speculator) -> dict[str, Any]:
    shape = speculator.drafter.shape
    config = {
        "model_type": "qwen3" if shape.qk_norm else "llama",
        **{key: getattr(shape, name) for name, (key, _) in SIZES.items()},
        "hidden_act": "silu",
        "attention_bias": False,
        "max_position_embeddings": getattr(speculator.base_config, "max_position_embeddings", None) or 32768,
        "tie_word_embeddings": False,
        # In the forms of transformers 4 and 5: a loader that misses its own takes a default in silence.
        "rope_theta": shape.rope_theta,
        "rope_parameters": {"rope_type": "default", **(shape.rope_scaling or {}), "rope_theta": shape.rope_theta},
        **{key: getattr(speculator.base_config, key, None) for key in ("bos_token_id", "eos_token_id")},
    }
    if shape.rope_scaling:
        config["rope_scaling"] = config["rope_parameters"]
    if shape.sliding_layers:
        kinds = [SLIDING if shape.window(layer) else FULL for layer in range(shape.layers)]
        config |= {"layer_types": kinds, "sliding_window": shape.sliding_window, "use_sliding_window": True}
    return config


def read_layers(source: Source, config: Fields) -> dict[str, Any]:
    """The fields of a TransformerShape, but for its depth."""
    config.expect("model_type", "llama", "qwen3")
    config.expect("hidden_act", "silu")
    config.expect("logit_scale", 1)
    config.expect("is_neox_style", True)
    for key in "attention_bias", "mlp_bias", "use_gemma_norm", "rope_interleaved":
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
    fields |= {"qk_norm": qwen3, **_read_rope(config), **_read_window(source, config, fields["layers"])}
    try:
        Rotary(TransformerShape(depth=1, **fields))
    except Exception as error:  # transformers raises many kinds for bad parameters
        raise source.damaged(f"has RoPE parameters that cannot be used ({error})") from None
    return fields


def _read_window(source: Source, config: Fields, layers: int) -> dict[str, Any]:
    kinds = config.read("layer_types", list[str], [])
    if not kinds:  # then loaders disagree on which layers slide
        config.expect("use_sliding_window", False)
    elif len(kinds) != layers or set(kinds) - {FULL, SLIDING}:
        raise source.damaged(f"has layer_types that are not {FULL} or {SLIDING} for each of its {layers} layers")
    sliding = tuple(layer for layer, kind in enumerate(kinds) if kind == SLIDING)
    return {"sliding_layers": sliding, "sliding_window": config.read("sliding_window", Count) if sliding else None}


def _read_rope(config: Fields) -> dict[str, Any]:
    rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    for fields in config, rope:
        fields.expect("partial_rotary_factor", 1)
    for key in "rope_type", "type":
        rope.expect(key, "default", "linear", "llama3", "yarn")
    for key in "mrope_section", FULL, SLIDING:
        rope.expect(key)
    theta = rope.read("rope_theta", Positive, config.get("rope_theta", 1e4))
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return {"rope_theta": theta}
    scaling = {key: value for key, value in rope.values.items() if key not in ("rope_theta", "type")}
    if kind != "linear" and "original_max_position_embeddings" not in scaling:
        scaling["original_max_position_embeddings"] = config.read("max_position_embeddings", Count)
    return {"rope_theta": theta, "rope_scaling": {**scaling, "rope_type": kind}}
