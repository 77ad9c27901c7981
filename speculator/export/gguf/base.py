"""The base model as GGUF, so that an export can be served at once. Other models need llama.cpp's converter."""

from pathlib import Path
from typing import Any

import torch

from fms_fsdp.base.loading.pretrained import load_model
from fms_fsdp.base.loading.quantized import quantization_of
from speculator.export.gguf.file import finish_file, new_file
from speculator.export.gguf.vocabulary import add_tokenizer, splitter

MOST_WEIGHTS = 10e9
# The architectures that both name alike, each with the kinds of RoPE that it may have.
ARCHITECTURES = {"llama": ("default", "llama3"), "qwen2": ("default",), "qwen3": ("default",)}


def can_convert(config: Any, tokenizer: Any) -> bool:
    if config.model_type not in ARCHITECTURES or quantization_of(config):
        return False
    width = config.hidden_size
    return (
        config.rope_parameters["rope_type"] in ARCHITECTURES[config.model_type]
        and config.hidden_act == "silu"
        and not getattr(config, "use_sliding_window", False)
        and not getattr(config, "attention_bias", False)
        and config.num_hidden_layers * width * (3 * config.intermediate_size + 4 * width) < MOST_WEIGHTS
        and splitter(tokenizer) is not None
    )


def write_base(name: str, tokenizer: Any, path: Path, precision: str = "F16") -> None:
    model = load_model(name, torch.float16 if precision == "F16" else torch.float32)
    config = model.config.to_dict()
    writer = new_file(path, config["model_type"], config)
    add_tokenizer(writer, tokenizer, model.config)
    if templates := tokenizer.chat_template:
        named = isinstance(templates, dict)
        writer.add_chat_template([{"name": key, "template": x} for key, x in templates.items()] if named else templates)
    finish_file(writer, config, dict(model.named_parameters()), precision)
