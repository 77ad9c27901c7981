"""A drafter for llama.cpp, with its base model where we can convert that."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from gguf import GGUFWriter

from fms_fsdp.base.generation import Request, Turn, generate
from fms_fsdp.base.loading.files import ModelFiles
from fms_fsdp.base.loading.load import load_base
from fms_fsdp.base.loading.options import BaseOptions
from fms_fsdp.base.loading.pretrained import load_model
from fms_fsdp.base.loading.quantized import quantization_of
from fms_fsdp.data.prompts import Prompt
from fms_fsdp.folders import check_replaceable, recorded_checksums, replacing_folder, write_json
from fms_fsdp.mesh import World
from speculator.drafters import BLOCK_DRAFTERS, family_of
from speculator.drafters.stored import Speculator
from speculator.export.card import write_card
from speculator.export.formats import dflash, eagle3, llama
from speculator.export.gguf.file import finish_file, new_file
from speculator.export.gguf.vocabulary import add_tokenizer, copy_tokenizer, splitter
from speculator.export.serving import BASE_GGUF
from speculator.export.source import GGUF_FILE

log = logging.getLogger(__name__)
# A draft need not be exact, and a drafter's step takes the time to read its weights.
PRECISION = "Q8_0"
# config.json is that of these formats, which is how the export is read back.
CONTENTS = {
    "eagle3": eagle3.for_speculators,
    **dict.fromkeys(BLOCK_DRAFTERS, dflash.for_speculators),
    "llama": llama.for_transformers,
}
SAMPLE_PROMPT, SAMPLE_ROWS, SAMPLE_TOKENS = "Explain something that few people know.", 8, 48
# The base models that we convert, each with the kinds of RoPE that it may have. Others need llama.cpp's converter.
BASE_ARCHITECTURES = {"llama": ("default", "llama3"), "qwen2": ("default",), "qwen3": ("default",)}
MOST_WEIGHTS = 10e9


def write(speculator: Speculator, output: Path) -> None:
    check_replaceable(output, is_export)
    speculator = _as_llama_cpp_runs_it(speculator)
    with replacing_folder(output) as partial:
        write_json(partial / "config.json", write_drafter(speculator, partial / GGUF_FILE))
        tokenizer = None if ModelFiles.named(speculator.base_name).gguf_file else speculator.tokenizer()
        if tokenizer and can_convert(speculator.base_config, tokenizer):
            write_base(speculator.base_name, tokenizer, partial / BASE_GGUF)
        write_card(speculator, "gguf", partial)


def write_drafter(speculator: Speculator, path: Path) -> dict[str, Any]:
    """Returns its config."""
    speculator = _as_llama_cpp_runs_it(speculator)
    family, base = family_of(speculator.drafter), ModelFiles.named(speculator.base_name)
    config, tensors = CONTENTS[family](speculator)
    layers = config.get("transformer_layer_config", config)
    tensors.pop("t2d", None)
    family = "dflash" if family in BLOCK_DRAFTERS else family  # they share one architecture there
    writer = new_file(path, layers["model_type"] if family == "llama" else family, layers)
    if base.gguf_file:
        copy_tokenizer(writer, base.folder() / base.gguf_file)
    else:
        add_tokenizer(writer, speculator.tokenizer(), speculator.base_config)
    _add_settings(writer, family, speculator.drafter.shape)
    finish_file(writer, layers, tensors, PRECISION)
    return config


def is_export(folder: Path) -> bool:
    return GGUF_FILE in recorded_checksums(folder)


def can_convert(config: Any, tokenizer: Any) -> bool:
    if config.model_type not in BASE_ARCHITECTURES or quantization_of(config):
        return False
    width = config.hidden_size
    return (
        config.rope_parameters["rope_type"] in BASE_ARCHITECTURES[config.model_type]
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


def _as_llama_cpp_runs_it(speculator: Speculator) -> Speculator:
    drafter: Any = speculator.drafter
    if family_of(drafter) != "eagle3" or not (drafter.shape.fc_norm or drafter.shape.norm_output):
        return speculator
    log.warning(
        "llama.cpp's EAGLE-3 has neither fc_norm nor norm_output, so the base model is run to fold them into the "
        "weights. That loses a little acceptance: evaluate the export, or train with --engine=llama.cpp."
    )
    options = BaseOptions(speculator.base_name, trust_remote_code=speculator.trust_remote_code)
    base = load_base(replace(options, tokenizer_path=speculator.tokenizer_path), World())
    turn = Turn(Prompt.from_text(SAMPLE_PROMPT).tokens(base.tokenizer), SAMPLE_TOKENS)
    sample = generate(base, [Request([turn], [row]) for row in range(SAMPLE_ROWS)], drafter.aux_layers)
    return replace(speculator, drafter=drafter.cpu().with_one_input_norm(sample), figures={})


def _add_settings(writer: GGUFWriter, family: str, shape: Any) -> None:
    if family != "llama":
        writer.add_array(f"{family}.target_layers", list(shape.taps))
    if family == "eagle3":
        writer.add_uint32("eagle3.target_hidden_size", shape.tap_width)
        writer.add_bool("eagle3.norm_before_fc", shape.norm_before_fc)
        writer.add_bool("eagle3.norm_before_residual", shape.norm_before_residual)
    if family == "dflash":
        writer.add_uint32("dflash.block_size", shape.block)
        for key, size in dflash.dflash2_settings(shape).items():
            writer.add_uint32(f"dflash.{key}", size)
        writer.add_mask_token_id(shape.mask_token)
        writer.add_bool("dflash.sample_from_anchor", shape.sample_from_anchor)
        writer.add_bool("dflash.has_confidence_head", shape.confidence_head)
        writer.add_causal_attention(bool(shape.causal_layers))
        if shape.sliding_layers:
            writer.add_sliding_window(shape.sliding_window + 1)  # llama.cpp counts the token that the draft starts from
            writer.add_sliding_window_pattern([layer in shape.sliding_layers for layer in range(shape.layers)])
