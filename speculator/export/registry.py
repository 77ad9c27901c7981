"""The formats by name. A new one is a file here and a line below."""

import functools
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from fms_fsdp.errors import UserError, suggest
from fms_fsdp.folders import changed_files, check_replaceable, replacing_folder, write_json
from speculator.drafters import family_of
from speculator.drafters.interface import Drafter
from speculator.drafters.model_card import write_model_card
from speculator.drafters.stored import Speculator
from speculator.export.converter import Converter, Writer
from speculator.export.formats import arctic, fms, sglang, speculators, transformers
from speculator.export.formats import mtp as mtp_format
from speculator.export.gguf import drafter as gguf_format
from speculator.export.source import GGUF_FILE, Source, read_config, read_tensors

# Each format's converter for each family. A folder is read by the first that recognises it.
BY_NAME: dict[str, Mapping[str, Converter | Writer]] = {
    "fms": fms.CONVERTERS,
    "arctic": arctic.CONVERTERS,
    "speculators": speculators.CONVERTERS,
    "sglang": sglang.CONVERTERS,
    "transformers": transformers.CONVERTERS,
    "gguf": gguf_format.CONVERTERS,
    "mtp": mtp_format.CONVERTERS,
}
METADATA = {"format": "pt", "exported_by": "speculator"}


def formats_for(family: str, speculator: Speculator | None = None) -> list[str]:
    """Those that hold the family, and this variant of it."""
    names = [name for name, converters in BY_NAME.items() if family in converters]
    return [name for name in names if not (speculator and _faults(speculator, name))]


def export(speculator: Speculator, format: str, output: Path) -> None:
    converter = _converter(speculator, format)
    if isinstance(converter, Writer):
        return converter.write(speculator, output)
    check_replaceable(output, _is_drafter_export)
    config, tensors = converter.contents(speculator)
    config |= {"base_model_revision": speculator.base_revision} if speculator.base_revision else {}
    tensors = {name: tensor.detach().cpu().clone().contiguous() for name, tensor in tensors.items()}
    with replacing_folder(output) as partial:
        converter.add_files(speculator, partial)
        save_file(tensors, partial / "model.safetensors", METADATA)
        write_json(partial / "config.json", config)
        write_model_card(speculator.describe(), partial, converter.command(speculator, "."))


def is_export(folder: Path) -> bool:
    return gguf_format.is_export(folder) or mtp_format.is_export(folder) or _is_drafter_export(folder)


def _is_drafter_export(folder: Path) -> bool:
    with safe_open(folder / "model.safetensors", "pt") as weights:
        return weights.metadata() == METADATA


def serving_command(speculator: Speculator, format: str, path: Path | str) -> str:
    return _converter(speculator, format).command(speculator, str(path))


def load_exported(path: Path, base_tables: Callable[[], tuple[Tensor, Tensor]], base_config: Any) -> Drafter:
    """The drafter in a folder of any format, on the CPU. `base_tables` gives the base model's embedding and head."""
    config = read_config(path)
    config.expect("quantization_config")
    _check_weights(path)
    for converter in (converter for converters in BY_NAME.values() for converter in converters.values()):
        if isinstance(converter, Converter) and converter.recognises(config):
            return converter.load(Source(path, config, read_tensors(path), functools.cache(base_tables), base_config))
    raise UserError(
        f"{path} holds {config.get('architectures', 'a model of no stated architecture')}, which is no speculator that "
        f"this release reads. Give a folder in one of the formats {', '.join(BY_NAME)}."
    )


def _check_weights(folder: Path) -> None:
    """Weights that another program has saved over ours no longer bear our mark, and are no damage."""
    name = GGUF_FILE if gguf_format.is_export(folder) else "model.safetensors"
    with suppress(OSError, SafetensorError):  # which reading them reports
        if (name == GGUF_FILE or _is_drafter_export(folder)) and name in changed_files(folder):
            raise UserError(f"{folder / name} is damaged: it fails its checksum. Export it again.")


def exported_base_name(path: Path) -> str | None:
    """The base model that an export names, if it names one."""
    config = read_config(path)
    name = speculators.base_name(config) or config.get("base_model_name_or_path")
    if not (isinstance(name, str) and name):
        return None
    return f"{name}@{revision}" if (revision := config.get("base_model_revision")) else name


def _converter(speculator: Speculator, name: str) -> Converter | Writer:
    family = family_of(speculator.drafter)
    if name not in BY_NAME:
        fault = f"There is no format {name}.{suggest(name, BY_NAME)}"
    elif family not in BY_NAME[name]:
        fault = f"The format {name} holds {' and '.join(BY_NAME[name])} drafters, and this is {family}."
    elif faults := _faults(speculator, name):
        fault = f"This drafter {faults[0]}, which the format {name} cannot hold."
    else:
        return BY_NAME[name][family]
    flags = " or ".join(f"--format={name}" for name in formats_for(family, speculator))
    cure = f"For {family}, use {flags}." if flags else f"No engine serves {family}; use it with `speculator generate`."
    raise UserError(f"{fault} {cure}")


def _faults(speculator: Speculator, name: str) -> list[str]:
    faults = BY_NAME[name][family_of(speculator.drafter)].faults(speculator.drafter.shape, speculator.base_config)
    return [fault for fault, present in faults.items() if present]
