"""A drafter for llama.cpp, with its base model where we can convert that."""

import logging
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

from gguf import GGUFWriter

from fms_fsdp.base.generation import Request, Turn, generate
from fms_fsdp.base.loading.files import ModelFiles
from fms_fsdp.base.loading.load import load_base
from fms_fsdp.base.loading.options import BaseOptions
from fms_fsdp.data.prompts import Prompt
from fms_fsdp.folders import check_replaceable, recorded_checksums, replacing_folder, write_json
from fms_fsdp.mesh import World
from speculator.drafters import family_of
from speculator.drafters.model_card import write_model_card
from speculator.drafters.stored import Speculator
from speculator.export.converter import Writer
from speculator.export.formats import speculators, transformers
from speculator.export.gguf.base import can_convert, write_base
from speculator.export.gguf.file import finish_file, new_file
from speculator.export.gguf.vocabulary import add_tokenizer, copy_tokenizer
from speculator.export.source import GGUF_FILE

log = logging.getLogger(__name__)
BASE_FILE = "base.gguf"
# A draft need not be exact, and a drafter's step takes the time to read its weights.
PRECISION = "Q8_0"
# config.json is that of these formats, which is how the export is read back.
LAYOUTS = speculators.CONVERTERS | transformers.CONVERTERS
SAMPLE_PROMPT, SAMPLE_ROWS, SAMPLE_TOKENS = "Explain something that few people know.", 8, 48


def write(speculator: Speculator, output: Path) -> None:
    check_replaceable(output, is_export)
    family, own = family_of(speculator.drafter), _own_gguf(speculator)
    tokenizer = None if own else speculator.tokenizer()
    if family == "eagle3" and (speculator.drafter.shape.fc_norm or speculator.drafter.shape.norm_output):
        speculator = _without_own_norms(speculator)
    shape = speculator.drafter.shape
    config, tensors = LAYOUTS[family].contents(speculator)
    config |= {"base_model_revision": speculator.base_revision} if speculator.base_revision else {}
    layers = config.get("transformer_layer_config", config)
    tensors.pop("t2d", None)
    with replacing_folder(output) as partial:
        writer = new_file(partial / GGUF_FILE, layers["model_type"] if family == "llama" else family, layers)
        if own:
            copy_tokenizer(writer, own.folder() / str(own.gguf_file))
        else:
            add_tokenizer(writer, tokenizer, speculator.base_config)
        if family in SETTINGS:
            writer.add_array(f"{family}.target_layers", list(shape.taps))
            SETTINGS[family](writer, shape)
        finish_file(writer, layers, tensors, PRECISION)
        if not own and can_convert(speculator.base_config, tokenizer):
            write_base(speculator.base_name, tokenizer, partial / BASE_FILE)
        write_json(partial / "config.json", config)
        write_model_card(speculator.describe(), partial, command(speculator, "."))


def is_export(folder: Path) -> bool:
    return GGUF_FILE in recorded_checksums(folder)


def command(speculator: Speculator, path: str) -> str:
    shape, family, files = speculator.drafter.shape, family_of(speculator.drafter), _own_gguf(speculator)
    base, first = ["--model", f"{path}/{BASE_FILE}"], []
    if files and Path(files.repository).is_dir():
        base = ["--model", speculator.base_model]
    elif files:
        base = ["--hf-repo", files.repository, "--hf-file", str(files.gguf_file)]
    else:
        source = (
            [speculator.base_model] if Path(speculator.base_model).is_dir() else ["--remote", speculator.base_model]
        )
        convert = shlex.join(["python", "convert_hf_to_gguf.py", *source, "--outfile", base[1]])
        first = [f"test -e {shlex.quote(base[1])} || {convert}  # llama.cpp's converter"]
    kind = "simple" if family == "llama" else "dspark" if getattr(shape, "previous_token_rank", 0) else family
    draft = ["--model-draft", f"{path}/{GGUF_FILE}", "--spec-type", f"draft-{kind}"]
    counts = ["--spec-draft-n-max", str(shape.depth), "--spec-draft-p-min", "0", "--metrics"]
    return "\n".join([*first, shlex.join(["llama-server", *base, *draft, *counts])])


def _own_gguf(speculator: Speculator) -> ModelFiles | None:
    return files if (files := ModelFiles.named(speculator.base_name)).gguf_file else None


def _without_own_norms(speculator: Speculator) -> Speculator:
    log.warning(
        "llama.cpp's EAGLE-3 has neither fc_norm nor norm_output, so the base model is run to fold them into the "
        "weights. That loses a little acceptance: evaluate the export, or train with --engine=llama.cpp."
    )
    drafter: Any = speculator.drafter
    options = BaseOptions(speculator.base_name, trust_remote_code=speculator.trust_remote_code)
    base = load_base(replace(options, tokenizer_path=speculator.tokenizer_path), World())
    turn = Turn(Prompt.from_text(SAMPLE_PROMPT).tokens(base.tokenizer), SAMPLE_TOKENS)
    sample = generate(base, [Request([turn], [row]) for row in range(SAMPLE_ROWS)], drafter.aux_layers)
    return replace(speculator, drafter=drafter.cpu().with_one_input_norm(sample), figures={})


def _eagle3_settings(writer: GGUFWriter, shape: Any) -> None:
    writer.add_uint32("eagle3.target_hidden_size", shape.width)
    writer.add_bool("eagle3.norm_before_fc", shape.norm_before_fc)
    writer.add_bool("eagle3.norm_before_residual", shape.norm_before_residual)


def _dflash_settings(writer: GGUFWriter, shape: Any) -> None:
    writer.add_uint32("dflash.block_size", shape.block)
    writer.add_mask_token_id(shape.mask_token)
    writer.add_bool("dflash.sample_from_anchor", shape.sample_from_anchor)
    writer.add_bool("dflash.has_confidence_head", shape.confidence_head)
    writer.add_causal_attention(bool(shape.causal_layers))
    if shape.sliding_layers:
        writer.add_sliding_window(shape.sliding_window + 1)  # llama.cpp counts the token that the draft starts from
        writer.add_sliding_window_pattern([layer in shape.sliding_layers for layer in range(shape.layers)])


def _faults(shape: Any, base_config: Any) -> dict[str, bool]:
    return {"scales its RoPE by YaRN": (shape.rope_scaling or {}).get("rope_type") == "yarn"}


def _eagle3_faults(shape: Any, base_config: Any) -> dict[str, bool]:
    return _faults(shape, base_config) | {
        "does not read exactly three layers": len(shape.taps) != 3,
        "norms its queries and keys": shape.qk_norm,
        "has a sliding window": bool(shape.sliding_layers),
    }


def _dflash_faults(shape: Any, base_config: Any) -> dict[str, bool]:
    return _faults(shape, base_config) | {
        "samples from the anchor without a Markov head": shape.sample_from_anchor and not shape.previous_token_rank,
        "has a causal block in only some layers": 0 < len(shape.causal_layers) < shape.layers,
    }


def _llama_faults(shape: Any, base_config: Any) -> dict[str, bool]:
    return _faults(shape, base_config) | {"is a Qwen3 with scaled RoPE": shape.qk_norm and bool(shape.rope_scaling)}


SETTINGS = {"eagle3": _eagle3_settings, "dflash": _dflash_settings}
CONVERTERS = {
    "eagle3": Writer(write, command, _eagle3_faults),
    "dflash": Writer(write, command, _dflash_faults),
    "llama": Writer(write, command, _llama_faults),
}
