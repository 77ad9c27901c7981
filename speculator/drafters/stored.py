"""A speculator as a folder: its weights, the base model that it drafts for, and what was measured of it."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
import yaml
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

from fms_fsdp.errors import UserError
from fms_fsdp.folders import check_version, read_json, replacing_folder, write_json
from speculator.drafters import FAMILIES, family_of
from speculator.drafters.interface import Drafter

FORMAT_VERSION = 1
FIGURES = {
    "chain_acceptance_length": "Tokens per pass, drafting one chain (what a serving engine sees)",
    "acceptance_length": "Tokens per pass, drafting a tree with prompt lookup",
    "speedup": "Speed-up of that tree over plain decoding",
    "mismatches": "Greedy answers that differ from plain decoding",
    "prompts": "Prompts",
    "temperature": "Temperature",
    "device": "Device",
}


@dataclass
class Speculator:
    """A drafter, with the base model that it was trained for."""

    drafter: Drafter
    base_name: str
    base_config: Any  # transformers' config
    figures: dict[str, Any] = field(default_factory=dict)  # keys of FIGURES; empty until it is evaluated

    def describe(self) -> dict[str, Any]:
        """Everything but the weights, as JSON values."""
        return {
            "format_version": FORMAT_VERSION,
            "drafter": family_of(self.drafter),
            "shape": asdict(self.drafter.shape),
            "base_model_name_or_path": self.base_name,
            "base_config": self.base_config.to_dict(),
            "figures": self.figures,
        }


def restore_speculator(description: dict[str, Any], weights: dict[str, Tensor], origin: Path) -> Speculator:
    check_version(description, FORMAT_VERSION, origin)
    try:
        family = FAMILIES[description["drafter"]]
        shape = {key: tuple(value) if isinstance(value, list) else value for key, value in description["shape"].items()}
        with torch.device("meta"):
            drafter = family(family.Shape(**shape))
        drafter.load_state_dict(weights, assign=True)
        config = _config_from(description["base_config"])
        return Speculator(drafter.eval(), description["base_model_name_or_path"], config, description["figures"])
    except (KeyError, TypeError, RuntimeError) as error:
        raise UserError(f"{origin} is damaged ({error}). Run its training command again to rewrite it.") from None


def _config_from(values: dict[str, Any]) -> Any:
    known = values.get("model_type") in CONFIG_MAPPING
    return AutoConfig.for_model(**values) if known else PreTrainedConfig(**values)


def read_speculator(folder: Path) -> Speculator:
    try:
        weights = load_file(folder / "model.safetensors")
    except (OSError, SafetensorError) as error:
        raise UserError(f"{folder} is damaged ({error}). Run its training command again to rewrite it.") from None
    return restore_speculator(read_json(folder / "config.json"), weights, folder)


def write_speculator(speculator: Speculator, folder: Path) -> None:
    weights = {name: tensor.cpu().clone().contiguous() for name, tensor in speculator.drafter.state_dict().items()}
    with replacing_folder(folder) as partial:
        save_file(weights, partial / "model.safetensors")
        write_json(partial / "config.json", speculator.describe())
        card = model_card(speculator, 'speculator generate --speculator_path=. --prompt="Why is the sky blue?"')
        (partial / "README.md").write_text(card, encoding="utf-8")


def model_card(speculator: Speculator, command: str) -> str:
    """A README.md for the hub, with the measured figures and the command that uses the speculator."""
    header = yaml.safe_dump({"base_model": speculator.base_name, "tags": ["speculative-decoding"]})
    measured = {label: speculator.figures[key] for key, label in FIGURES.items() if key in speculator.figures}
    rows = [
        f"| {label} | {f'{x:.2f}' if isinstance(x, float) else x} |" for label, x in measured.items() if x is not None
    ]
    table = "\n".join(["| Measured | |", "| --- | --- |", *rows]) if rows else "It has not been evaluated."
    return (
        f"---\n{header}---\n\n# {family_of(speculator.drafter)} speculator\n\n"
        f"Drafts up to {speculator.drafter.shape.depth} tokens ahead for `{speculator.base_name}`.\n\n"
        f"{table}\n\n```sh\n{command}\n```\n"
    )
