"""A Llama-like model as llama.cpp's GGUF file, from transformers' config and tensor names, and back."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gguf import GGMLQuantizationType, GGUFReader, GGUFWriter, quants
from torch import Tensor
from transformers import LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from fms_fsdp.errors import UserError

MODULES = {
    "embed_tokens": "token_embd",
    "lm_head": "output",
    "norm": "output_norm",
    "fc": "fc",
    "input_norm": "enc.output_norm",
    "hidden_norm": "enc.output_norm",
    "markov_head.markov_w1": "markov_w1",
    "markov_head.markov_w2": "markov_w2",
    "confidence_head.proj": "conf_proj",
}
LAYER_MODULES = {
    "input_layernorm": "attn_norm",
    "hidden_norm": "attn_norm_2",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}
# In these llama.cpp rotates neighbouring columns of a head, where transformers rotates its two halves.
ROTATE_NEIGHBOURS = "llama", "eagle3"
ROTATED = "q_proj.weight", "k_proj.weight"
SOURCE_NAMES, OFFSETS = "speculator.tensor_names", "d2t"


def new_file(path: Path, architecture: str, config: dict[str, Any]) -> GGUFWriter:
    writer = GGUFWriter(path, architecture)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    for add in writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count:
        add(_head_width(config))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_parameters"]["rope_theta"])
    return writer


def finish_file(writer: GGUFWriter, config: dict[str, Any], tensors: dict[str, Tensor], precision: str) -> None:
    """Matrices take `precision`, such as F16 or Q8_0. They are converted one at a time."""
    writer.add_array(SOURCE_NAMES, list(tensors))
    named = {_gguf_name(name): (name, tensor) for name, tensor in tensors.items()}
    if config["rope_parameters"]["rope_type"] != "default":
        named["rope_freqs.weight"] = "", _rope_divisors(config)
    kinds = [_kind(tensor, precision) for _, tensor in named.values()]
    for (name, (_, tensor)), kind in zip(named.items(), kinds):
        size = int(np.prod(quants.quant_shape_to_byte_shape(tensor.shape, kind)))
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), size, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for (name, tensor), kind in zip(named.values(), kinds):
        if name == OFFSETS:  # llama.cpp wants the token ids themselves
            writer.write_tensor_data((tensor + torch.arange(len(tensor))).numpy())
            continue
        if writer.arch in ROTATE_NEIGHBOURS and name.endswith(ROTATED):
            tensor = tensor.unflatten(0, (-1, 2, _head_width(config) // 2)).transpose(1, 2).flatten(0, 2)
        writer.write_tensor_data(quants.quantize(tensor.detach().cpu().float().contiguous().numpy(), kind))
    writer.close()


def read_file(path: Path) -> dict[str, Tensor]:
    """The tensors that `finish_file` was given, to the file's precision."""
    try:
        reader = GGUFReader(path)
        architecture = reader.fields["general.architecture"].contents()
        half = reader.fields[f"{architecture}.attention.key_length"].contents() // 2
        tensors = {}
        for name, stored in zip(reader.fields[SOURCE_NAMES].contents(), reader.tensors):
            if name == OFFSETS:
                tensors[name] = torch.tensor(stored.data) - torch.arange(len(stored.data))
                continue
            tensors[name] = torch.tensor(quants.dequantize(stored.data, stored.tensor_type))
            if architecture in ROTATE_NEIGHBOURS and name.endswith(ROTATED):
                tensors[name] = tensors[name].unflatten(0, (-1, half, 2)).transpose(1, 2).flatten(0, 2)
        return tensors
    except (OSError, ValueError, LookupError) as error:
        raise UserError(f"{path} is damaged, or not from `speculator export` ({error}). Export it again.") from None


def _gguf_name(name: str) -> str:
    module, _, part = name.removeprefix("model.").rpartition(".")
    if found := re.fullmatch(r"layers\.(\d+)\.(.+)", module):
        return f"blk.{found[1]}.{LAYER_MODULES[found[2]]}.{part}"
    return f"{MODULES[module]}.{part}" if module else name


def _kind(tensor: Tensor, precision: str) -> GGMLQuantizationType:
    if not tensor.is_floating_point():
        return GGMLQuantizationType.I64
    fits = tensor.ndim == 2 and (precision != "Q8_0" or tensor.shape[1] % 32 == 0)
    return GGMLQuantizationType[precision if fits else "F32"]


def _head_width(config: dict[str, Any]) -> int:
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def _rope_divisors(config: dict[str, Any]) -> Tensor:
    """By how much the scaling slows each frequency."""
    width, rope = _head_width(config), config["rope_parameters"]
    scaled = LlamaConfig(
        head_dim=width, rope_parameters=rope, max_position_embeddings=config["max_position_embeddings"]
    )
    return (
        rope["rope_theta"] ** -(torch.arange(0, width, 2) / width) / ROPE_INIT_FUNCTIONS[rope["rope_type"]](scaled)[0]
    )
