"""A transformer drafter's shape as a transformers config, which three formats hold."""

from typing import Any

from speculator.drafters.layers.transformer import Rotary, TransformerShape
from speculator.drafters.stored import Speculator
from speculator.export.source import MOST_STEPS, Fields, Source

FULL, SLIDING = "full_attention", "sliding_attention"


def layer_config(speculator: Speculator) -> dict[str, Any]:
    shape = speculator.drafter.shape
    return {
        "model_type": "qwen3" if shape.qk_norm else "llama",
        "vocab_size": shape.vocab_size,
        "hidden_size": shape.width,
        "intermediate_size": shape.inner_width,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.key_heads,
        "head_dim": shape.head_width,
        "hidden_act": "silu",
        "attention_bias": False,
        "rms_norm_eps": shape.eps,
        "max_position_embeddings": getattr(speculator.base_config, "max_position_embeddings", None) or 32768,
        "tie_word_embeddings": False,
        # In the forms of transformers 4 and 5: a loader that misses its own takes a default in silence.
        "rope_theta": shape.rope_theta,
        **({"rope_scaling": {**shape.rope_scaling, "rope_theta": shape.rope_theta}} if shape.rope_scaling else {}),
        "rope_parameters": {"rope_type": "default", **(shape.rope_scaling or {}), "rope_theta": shape.rope_theta},
        **{key: getattr(speculator.base_config, key, None) for key in ("bos_token_id", "eos_token_id")},
        **_window_config(shape),
    }


def _window_config(shape: TransformerShape) -> dict[str, Any]:
    if not shape.sliding_layers:
        return {}
    kinds = [SLIDING if shape.window(layer) else FULL for layer in range(shape.layers)]
    return {"layer_types": kinds, "sliding_window": shape.sliding_window, "use_sliding_window": True}


def read_layers(source: Source, config: Fields) -> dict[str, Any]:
    """The fields of a TransformerShape, but for its depth."""
    config.expect("model_type", "llama", "qwen3")
    config.expect("hidden_act", "silu")
    config.expect("logit_scale", 1)
    config.expect("is_neox_style", True)
    for key in "attention_bias", "mlp_bias", "use_gemma_norm", "rope_interleaved":
        config.expect(key, False)
    width, heads = config.count("hidden_size"), config.count("num_attention_heads")
    layers, qwen3 = config.count("num_hidden_layers", most=MOST_STEPS), config.get("model_type") == "qwen3"
    vocab_size = config.count("vocab_size")
    source.check_base(vocab_size=vocab_size)
    fields = {
        "vocab_size": vocab_size,
        "draft_vocab_size": source.config.count("draft_vocab_size", vocab_size, most=vocab_size),
        "width": width,
        "inner_width": config.count("intermediate_size"),
        "layers": layers,
        "heads": heads,
        "key_heads": config.count("num_key_value_heads", heads),
        "head_width": config.count("head_dim", 128 if qwen3 else width // heads, most=4096),
        "qk_norm": qwen3,
        "eps": config.number("rms_norm_eps", 1e-6),
        **_read_rope(config),
        **_read_window(source, config, layers),
    }
    if heads % fields["key_heads"] or fields["head_width"] % 2:
        raise source.damaged("has attention heads of odd width, or that its key heads do not divide")
    try:
        Rotary(TransformerShape(depth=1, **fields))
    except Exception as error:  # transformers raises many kinds for bad parameters
        raise source.damaged(f"has RoPE parameters that cannot be used ({error})") from None
    return fields


def _read_window(source: Source, config: Fields, layers: int) -> dict[str, Any]:
    kinds = config.items("layer_types", str)
    if not kinds:  # then loaders disagree on which layers slide
        config.expect("use_sliding_window", False)
    elif len(kinds) != layers or set(kinds) - {FULL, SLIDING}:
        raise source.damaged(f"has layer_types that are not {FULL} or {SLIDING} for each of its {layers} layers")
    sliding = tuple(layer for layer, kind in enumerate(kinds) if kind == SLIDING)
    return {"sliding_layers": sliding, "sliding_window": config.count("sliding_window") if sliding else None}


def _read_rope(config: Fields) -> dict[str, Any]:
    rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    for fields in config, rope:
        fields.expect("partial_rotary_factor", 1)
    for key in "rope_type", "type":
        rope.expect(key, "default", "linear", "llama3", "yarn")
    for key in "mrope_section", "full_attention", "sliding_attention":
        rope.expect(key)
    theta, kind = rope.number("rope_theta", config.number("rope_theta", 1e4)), rope.get("rope_type", rope.get("type"))
    if kind in (None, "default"):
        return {"rope_theta": theta}
    scaling = {key: value for key, value in rope.values.items() if key not in ("rope_theta", "type")}
    if kind != "linear" and "original_max_position_embeddings" not in scaling:
        scaling["original_max_position_embeddings"] = config.count("max_position_embeddings")
    return {"rope_theta": theta, "rope_scaling": {**scaling, "rope_type": kind}}
