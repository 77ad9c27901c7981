"""A Llama-like model as llama.cpp's GGUF file, from transformers' config and tensor names, and back."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from gguf import (
    GGML_QUANT_SIZES,
    MODEL_ARCH,
    GGMLQuantizationType,
    GGUFReader,
    GGUFWriter,
    TensorNameMap,
    get_tensor_name_map,
    quants,
)
from torch import Tensor

from fms_fsdp.errors import UserError
from speculator.drafters.layers.transformer import rope_frequencies

# llama.cpp's names for the modules that Qwen3's `model` lacks.
OTHER_MODULES = {
    "lm_head": "output",
    "fc": "fc",
    "input_norm": "enc.output_norm",
    "hidden_norm": "enc.output_norm",
    "layers.0.hidden_norm": "blk.0.attn_norm_2",
    "markov_head.markov_w1": "markov_w1",
    "markov_head.markov_w2": "markov_w2",
    "confidence_head.proj": "conf_proj",
}
# And for DFlash2's tensors, as patterns.
OTHER_TENSORS = {
    r"layers\.(\d+)\.attention_conv\.base_kernel": r"blk.\1.attn_conv_base",
    r"layers\.(\d+)\.mlp_conv\.base_kernel": r"blk.\1.ffn_conv_base",
    r"layers\.(\d+)\.attention_conv\.kernel_projection\.weight": r"blk.\1.attn_conv_proj.weight",
    r"layers\.(\d+)\.mlp_conv\.kernel_projection\.weight": r"blk.\1.ffn_conv_proj.weight",
    r"candidate_selector\.([a-z]+)_.*": r"selector_\1.weight",
}
# In these llama.cpp rotates neighbouring columns of a head, where transformers rotates its two halves.
ROTATE_NEIGHBOURS = "llama", "eagle3"
ROTATED = "q_proj.weight", "k_proj.weight", "q_proj.bias", "k_proj.bias"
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
    """Matrices take `precision`, such as F16 or Q8_0."""
    writer.add_array(SOURCE_NAMES, list(tensors))
    modules = get_tensor_name_map(MODEL_ARCH.QWEN3, config["num_hidden_layers"])
    width, rope = _head_width(config), config["rope_parameters"]
    for name, tensor in tensors.items():
        if name == OFFSETS:  # llama.cpp wants the token ids themselves
            writer.add_tensor(name, (tensor + torch.arange(len(tensor))).numpy())
            continue
        if writer.arch in ROTATE_NEIGHBOURS and name.endswith(ROTATED):
            tensor = tensor.unflatten(0, (-1, 2, width // 2)).transpose(1, 2).flatten(0, 2)
        kind = GGMLQuantizationType[precision if _fits(tensor.shape, precision) else "F32"]
        # The writer holds every tensor, so those of a base model in float16 must not be copied.
        values = tensor.detach().to("cpu", torch.float16 if kind.name == "F16" else torch.float32).contiguous()
        writer.add_tensor(
            _their_name(name.removeprefix("model."), modules), quants.quantize(values.numpy(), kind), raw_dtype=kind
        )
    if rope["rope_type"] != "default":  # by how much the scaling slows each frequency
        plain, scaled = (rope_frequencies(width, rope["rope_theta"], scaling)[0] for scaling in (None, rope))
        writer.add_tensor("rope_freqs.weight", (plain / scaled).numpy())
    _close(writer)


def _their_name(name: str, modules: TensorNameMap) -> str:
    for pattern, theirs in OTHER_TENSORS.items():
        if match := re.fullmatch(pattern, name):
            return match.expand(theirs)
    module, _, part = name.rpartition(".")
    return f"{OTHER_MODULES.get(module) or modules[f'model.{module}']}.{part}"


def bits_per_weight(reader: GGUFReader) -> float:
    return 8 * sum(x.n_bytes for x in reader.tensors) / max(sum(x.n_elements for x in reader.tensors), 1)


def requantize(reader: GGUFReader, path: Path, precision: str) -> None:
    """A copy of any GGUF file, with its matrices in `precision`."""
    writer = GGUFWriter(path, reader.fields["general.architecture"].contents())
    for name, field in reader.fields.items():
        if field.data and not name.startswith(("GGUF.", "general.architecture", "general.file_type", "general.align")):
            writer.add_key_value(name, field.contents(), *field.types[:2])
    for tensor in reader.tensors:
        values, kind = tensor.data, tensor.tensor_type
        if kind.name in ("F16", "BF16", "Q8_0") and _fits(tensor.shape[::-1].tolist(), precision):
            values, kind = quants.dequantize(values, kind), GGMLQuantizationType[precision]
            values = quants.quantize(values, kind)
        writer.add_tensor(tensor.name, values, raw_dtype=kind)
    _close(writer)


def _fits(shape: Sequence[int], precision: str) -> bool:
    return len(shape) == 2 and shape[1] % GGML_QUANT_SIZES[GGMLQuantizationType[precision]][0] == 0


def _close(writer: GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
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


def _head_width(config: dict[str, Any]) -> int:
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
