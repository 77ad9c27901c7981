"""Writing a speculator in a serving engine's format, and reading one back."""

import functools
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from fms_fsdp.errors import UserError, suggest
from fms_fsdp.folders import changed_files, check_replaceable, replacing_folder, write_json
from speculator.drafters import BLOCK_DRAFTERS, family_of
from speculator.drafters.interface import Drafter
from speculator.drafters.stored import CONFIG, WEIGHTS, Speculator
from speculator.engines.support import unsupported_variant
from speculator.export.card import write_card
from speculator.export.formats import dflash, eagle3, llama, mlp, mtp
from speculator.export.gguf import writing as gguf_format
from speculator.export.quantized import dequantize
from speculator.export.serving import serving_command as serving_command
from speculator.export.source import GGUF_FILE, Fields, Source, read_config, read_tensors

# For each format that is a config.json and a model.safetensors: what gives these for each family.
CONTENTS = {
    "fms": {"mlp": mlp.for_fms},
    "arctic": {"mlp": mlp.for_arctic},
    "speculators": {"eagle3": eagle3.for_speculators, **dict.fromkeys(BLOCK_DRAFTERS, dflash.for_speculators)},
    "sglang": {"eagle3": eagle3.for_sglang, **dict.fromkeys(BLOCK_DRAFTERS, dflash.for_sglang)},
    "transformers": {"llama": llama.for_transformers},
}
WRITERS = {"gguf": gguf_format.write, "mtp": mtp.write}  # of the other formats
FORMATS: dict[str, Collection[str]] = {**CONTENTS, "gguf": gguf_format.CONTENTS, "mtp": ["mtp"]}  # with their families
METADATA = {"format": "pt", "exported_by": "speculator"}


def formats_for(family: str, speculator: Speculator | None = None) -> list[str]:
    """Those that hold the family, and this variant of it."""
    names = [name for name, families in FORMATS.items() if family in families]
    return [name for name in names if not (speculator and _fault(speculator, name))]


def export(speculator: Speculator, format: str, output: Path) -> None:
    family = family_of(speculator.drafter)
    if fault := _fault(speculator, format):
        if flags := " or ".join(f"--format={name}" for name in formats_for(family, speculator)):
            raise UserError(f"{fault} For {family}, use {flags}.")
        raise UserError(f"{fault} No engine serves {family}; use it with `speculator generate`.")
    if format in WRITERS:
        return WRITERS[format](speculator, output)
    check_replaceable(output, _has_our_weights)
    config, tensors = CONTENTS[format][family](speculator)
    tensors = {name: tensor.detach().cpu().clone().contiguous() for name, tensor in tensors.items()}
    with replacing_folder(output) as partial:
        if format == "transformers":
            llama.add_tokenizer(speculator, partial)
        save_file(tensors, partial / WEIGHTS, METADATA)
        write_json(partial / CONFIG, config)
        write_card(speculator, format, partial)


def is_export(folder: Path) -> bool:
    return gguf_format.is_export(folder) or mtp.is_export(folder) or _has_our_weights(folder)


def load_exported(path: Path, base_matrices: Callable[[], tuple[Tensor, Tensor]], base_config: Any) -> Drafter:
    """The drafter in a folder of any format, on the CPU. `base_matrices` gives the base's embedding and LM head."""
    config = read_config(path)
    name = GGUF_FILE if gguf_format.is_export(path) else WEIGHTS
    # Weights that another program has saved over ours no longer bear our mark, and are no damage.
    with suppress(OSError, SafetensorError):  # which reading them reports
        if (name == GGUF_FILE or _has_our_weights(path)) and name in changed_files(path):
            raise UserError(f"{path / name} is damaged: it fails its checksum. Export it again.")
    load = _loader(config)
    source = Source(path, config, read_tensors(path), functools.cache(base_matrices), base_config)
    dequantize(source)
    return load(source)


def exported_base_name(path: Path) -> str | None:
    """The base model that an export names, if it names one."""
    config = read_config(path)
    verifier = config.section("speculators_config").section("verifier")
    name = verifier.read("name_or_path", str, "") or config.read("base_model_name_or_path", str, "")
    revision = config.get("base_model_revision")
    return f"{name}@{revision}" if name and revision else name or None


def method_and_format(path: Path) -> tuple[str, str]:
    """Of an export or a published drafter. Any other model drafts as a small Llama does."""
    config = read_config(path)
    architectures = set(config.read("architectures", list[str], []))
    if gguf_format.is_export(path):
        format = "gguf"
    else:
        format = "speculators" if config.get("speculators_model_type") else "sglang"
    if method := config.read("speculators_model_type", str, ""):
        return method, format
    if config.get("model_type") == "mlp_speculator":
        return "mlp", "arctic" if mlp.ARCTIC in architectures else "fms"
    if method := dflash.method_in(config):
        return method, format
    if architectures & set(eagle3.ARCHITECTURES) or config.get("draft_vocab_size"):
        return "eagle3", format
    return "llama", "gguf" if format == "gguf" else "transformers"


def _loader(config: Fields) -> Callable[[Source], Drafter]:
    config.expect("speculators_model_type", "eagle3", *BLOCK_DRAFTERS)
    if method := config.get("speculators_model_type"):
        return eagle3.load if method == "eagle3" else dflash.load
    architectures = config.read("architectures", list[str], [])
    if not architectures and config.get("model_type") == "mlp_speculator":
        return mlp.load
    # The authors of EAGLE-3 publish it as a plain Llama with a draft vocabulary.
    if set(architectures) & set(llama.ARCHITECTURES) and config.get("draft_vocab_size"):
        return eagle3.load
    if dflash.method_in(config):
        return dflash.load
    for family in mlp, eagle3, llama:
        if set(architectures) & set(family.ARCHITECTURES):
            return family.load
    raise UserError(
        f"{config.file.parent} holds {architectures or 'a model of no stated architecture'}, which is no speculator "
        f"that this release reads. Give a folder in one of the formats {', '.join(FORMATS)}."
    )


def _has_our_weights(folder: Path) -> bool:
    with safe_open(folder / WEIGHTS, "pt") as weights:
        return weights.metadata() == METADATA


def _fault(speculator: Speculator, format: str) -> str | None:
    family = family_of(speculator.drafter)
    if format not in FORMATS:
        return f"There is no format {format}.{suggest(format, FORMATS)}"
    if family not in FORMATS[format]:
        return f"The format {format} holds {', '.join(FORMATS[format])} drafters, and this is {family}."
    variant = unsupported_variant(format, family, speculator.drafter.shape, speculator.base_config)
    return variant and f"This drafter {variant}, which the format {format} cannot hold."
