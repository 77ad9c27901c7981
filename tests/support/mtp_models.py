"""Tiny random checkpoints with an MTP head, under the names that published ones use."""

import json

import torch
from safetensors.torch import load_file, save_file
from tiny import VOCAB_SIZE, tiny_tokenizer
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.modeling_layers import MtpModel

from fms_fsdp.base.loading.load import load_base
from fms_fsdp.base.loading.options import BaseOptions
from fms_fsdp.mesh import World
from speculator.drafters.mtp.head import MTP
from speculator.settings.drafter import DrafterSettings

LAYERS = 2
INDEX = "model.safetensors.index.json"
_TEXT = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,
    "bos_token_id": 1,
    "eos_token_id": 0,
    "pad_token_id": 0,
}
_ROUTED = {"num_experts_per_tok": 3, "moe_intermediate_size": 16}
_DEEPSEEK = {**_TEXT, **_ROUTED, "n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
_LATENT = {
    **_DEEPSEEK,
    **{"num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16},
    **{"qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 8},
}
_SPARSE = {**_LATENT, "index_topk": 64, "index_head_dim": 16, "index_n_heads": 2}
_QWEN = {
    **_TEXT,
    **{"head_dim": 16, "linear_key_head_dim": 8, "linear_value_head_dim": 8},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 2},
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5},
}
_QWEN_EXPERTS = {**_QWEN, **_ROUTED, "num_experts": 8, "shared_expert_intermediate_size": 16}
_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
DEEPSEEK_LAYOUT = {
    "deepseek_v3": {**_LATENT, "rope_parameters": {**_YARN, "mscale": 1.0, "mscale_all_dim": 1.0}},
    "glm4_moe": {**_DEEPSEEK, "head_dim": 16, "attention_bias": True, "use_qk_norm": True},
    "glm4_moe_lite": {**_LATENT, "v_head_dim": 32},
    "deepseek_v32": _SPARSE,
    "glm_moe_dsa": _SPARSE,
}
QWEN_LAYOUT = {"qwen3_next": _QWEN_EXPERTS, "qwen3_5": _QWEN, "qwen3_5_moe": _QWEN_EXPERTS}


def random_model(architecture, layers, **changes):
    values = {**{**DEEPSEEK_LAYOUT, **QWEN_LAYOUT}[architecture], "num_hidden_layers": layers, **changes}
    values, kind = json.loads(json.dumps(values)), AutoModelForCausalLM
    if architecture in QWEN_LAYOUT:
        values["layer_types"] = ["linear_attention"] + ["full_attention"] * (layers - 1)
    if architecture.startswith("qwen3_5"):
        values["rope_parameters"]["mrope_section"] = [2, 1, 1]
        values, kind = {"text_config": values, "vision_config": _VISION}, AutoModelForImageTextToText
    torch.manual_seed(layers)
    model = kind.from_config(AutoConfig.for_model(architecture, **values))
    for name, tensor in model.state_dict().items():  # so that no two norms or biases can be swapped unnoticed
        if tensor.ndim == 1 or name.endswith("gate.weight"):
            tensor += 0.2 * torch.randn_like(tensor)
    return model


def save_with_head(folder, architecture, dtype=torch.float32, **changes):
    """Three shards: the head has one to itself, and a few tensors in another."""
    random_model(architecture, LAYERS + 1, **changes).save_pretrained(folder)
    deeper = load_file(folder / "model.safetensors")
    layer = {name.partition(f"layers.{LAYERS}.")[2]: x for name, x in deeper.items() if f"layers.{LAYERS}." in name}
    model = random_model(architecture, LAYERS, **changes)
    model.config.dtype = dtype
    model.to(dtype).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")

    projection, norms = 0.2 * torch.randn(32, 64), 0.2 * torch.randn(3, 32)
    if architecture in QWEN_LAYOUT:
        names = "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm", "mtp.fc"
        prefix, copies = "mtp.layers.0.", {}
    else:
        prefix, norms = f"model.layers.{LAYERS}.", norms + 1
        names = (prefix + name for name in ("enorm", "hnorm", "shared_head.norm", "eh_proj"))
        copies = {"embed_tokens.weight": "model.embed_tokens.weight", "shared_head.head.weight": "lm_head.weight"}
    around = {f"{name}.weight": x.to(dtype, copy=True) for name, x in zip(names, [*norms, projection])}
    block = {prefix + name: x if "e_score" in name else x.to(dtype) for name, x in layer.items()}
    block |= {prefix + name: tensors[original].clone() for name, original in copies.items()}
    last = {"lm_head.weight": tensors.pop("lm_head.weight")}
    (folder / "model.safetensors").unlink()
    save_shards(folder, [tensors, last | around, block])
    return str(folder)


def save_shards(folder, shards):
    names = [f"model-{number + 1:05}-of-{len(shards):05}.safetensors" for number in range(len(shards))]
    for name, tensors in zip(names, shards):
        save_file({key: x.clone() for key, x in tensors.items()}, folder / name, {"format": "pt"})
    weight_map = {key: name for name, tensors in zip(names, shards) for key in tensors}
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def read_shards(folder):
    return [{name: x.clone() for name, x in load_file(file).items()} for file in sorted(folder.glob("*.safetensors"))]


def read_checkpoint(folder):
    return {name: tensor for shard in read_shards(folder) for name, tensor in shard.items()}


def opened(folder, **settings):
    """Our base model, and its head."""
    base = load_base(BaseOptions(str(folder), base_dtype="fp32"), World())
    return base, MTP.pretrained(base, MTP.shape_for(base.config, DrafterSettings(**settings))).eval()


def stock_model(folder, deeper=False):
    config = AutoConfig.from_pretrained(folder)
    if deeper:
        config = random_model(config.model_type, LAYERS + 1).config
    kind = AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM
    return kind.from_pretrained(folder, config=config, dtype=torch.float32)


def final_states(model, tokens):
    return model.model(input_ids=tokens, use_cache=False).last_hidden_state


@torch.no_grad()
def mtp_model_logits(folder, tokens, anchor):
    """[3, vocabulary], from transformers' `MtpModel`. At each depth it reads the text and its own earlier outputs."""
    model = stock_model(folder)
    # transformers looks for the head at the layer where the published models have it.
    model._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{LAYERS}.*"]
    head, states, logits = MtpModel.from_pretrained(model), final_states(model, tokens)[:, : anchor + 1], []
    outputs = []
    head.layers[0].register_forward_hook(lambda _module, _inputs, output: outputs.append(output[:, -1:]))
    for length in range(anchor + 1, anchor + 4):
        logits.append(head(tokens[:, 1 : length + 1], states, None, torch.arange(1, length + 1)[None], None)[1][0, 0])
        states = torch.cat([states, outputs[-1]], dim=1)
    return torch.stack(logits)
