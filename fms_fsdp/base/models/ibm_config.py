"""A transformers config in ibm-fms's terms. What ibm-fms has no setting for is refused, as it would be ignored."""

from typing import Any

from fms_fsdp.errors import UserError

MODEL_TYPES = {"embedllama": "llama", "embedmixtral": "mixtral", "embedgpt_bigcode": "gpt_bigcode"}
ACTIVATIONS = {
    "silu": "swish",
    "swish": "swish",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu-tanh",
    "gelu_pytorch_tanh": "gelu-tanh",
}


def translate(model_arch: str, config: Any) -> dict[str, Any]:
    """The fields of ibm-fms's config for this model."""
    if model_arch not in MODEL_TYPES:
        raise UserError(f"There is no --model_arch={model_arch}. Use one of {', '.join(MODEL_TYPES)}, or leave it out.")
    if config.model_type != MODEL_TYPES[model_arch]:
        right = [f"use --model_arch={arch} or " for arch, kind in MODEL_TYPES.items() if kind == config.model_type]
        raise UserError(
            f"--model_arch={model_arch} is for {MODEL_TYPES[model_arch]} models, and this is a {config.model_type} "
            f"model: {''.join(right)}leave out --model_arch to load it through transformers."
        )
    _require(config, "quantization_config", None)
    _require(config, "head_dim", None, config.hidden_size // config.num_attention_heads)
    return {
        "src_vocab_size": config.vocab_size,
        "nheads": config.num_attention_heads,
        "nlayers": config.num_hidden_layers,
        "max_expected_seq_len": config.max_position_embeddings,
        **{"llama": _llama, "mixtral": _mixtral, "gpt_bigcode": _gpt_bigcode}[config.model_type](config),
    }


def _llama(config: Any) -> dict[str, Any]:
    rope = _rope(config, "default", "llama3")
    return {
        "emb_dim": config.hidden_size,
        "kvheads": config.num_key_value_heads,
        "norm_eps": config.rms_norm_eps,
        "hidden_grow_factor": _growth(config.intermediate_size, config.hidden_size),
        "multiple_of": 1,
        "activation_fn": ACTIVATIONS[_require(config, "hidden_act", *ACTIVATIONS)],
        "attn_bias": config.attention_bias,
        "mlp_bias": config.mlp_bias,
        "rope_theta": rope["rope_theta"],
        "rope_scaling": rope if rope["rope_type"] == "llama3" else {},
        "fused_weights": False,
    }


def _mixtral(config: Any) -> dict[str, Any]:
    _require(config, "hidden_act", "silu", "swish")
    if (config.sliding_window or config.max_position_embeddings) < config.max_position_embeddings:
        raise _misread("sliding_window", config.sliding_window)
    return {
        "dim": config.hidden_size,
        "kvheads": config.num_key_value_heads,
        "norm_eps": config.rms_norm_eps,
        "hidden_dim": config.intermediate_size,
        "num_experts": config.num_local_experts,
        "top_k_experts": config.num_experts_per_tok,
        "rope_base": _rope(config, "default")["rope_theta"],
    }


def _gpt_bigcode(config: Any) -> dict[str, Any]:
    _require(config, "multi_query", True)  # otherwise the checkpoint interleaves queries, keys and values by head
    _require(config, "scale_attn_weights", True)
    return {
        "emb_dim": config.hidden_size,
        "ln_eps": config.layer_norm_epsilon,
        "hidden_grow_factor": _growth(config.n_inner or 4 * config.hidden_size, config.hidden_size),
        "activation_fn": ACTIVATIONS[_require(config, "activation_function", *ACTIVATIONS)],
        "pad_id": None,  # ibm-fms would give that token no position
    }


def _rope(config: Any, *kinds: str) -> dict[str, Any]:
    rope = dict(config.rope_parameters)
    if rope["rope_type"] not in kinds or rope.get("partial_rotary_factor", 1) != 1:
        raise _misread("rope_parameters", rope)
    return rope


def _growth(units: int, width: int) -> float:
    """ibm-fms rounds `factor * width` down, so the exact ratio could lose a unit."""
    return (units + 0.5) / width


def _require(config: Any, key: str, *understood: Any) -> Any:
    value = getattr(config, key, None)
    if value not in understood:
        raise _misread(key, value)
    return value


def _misread(key: str, value: Any) -> UserError:
    return UserError(
        f"ibm-fms would misread this model's {key}={value}. Leave out --model_arch to load it through transformers."
    )
