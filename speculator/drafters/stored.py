"""A speculator as a folder: its weights, the base model that it drafts for, and what was measured of it."""

from collections.abc import Set
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

from fms_fsdp.base.loading.files import ModelFiles
from fms_fsdp.base.loading.names import canonical_name, split_revision
from fms_fsdp.base.loading.pretrained import load_tokenizer
from fms_fsdp.base.models.description import BaseDescription
from fms_fsdp.data.chat_options import chat_options
from fms_fsdp.errors import UserError
from fms_fsdp.folders import CHECKSUMS, changed_files, check_version, read_json, replacing_folder, write_json
from speculator.drafters import FAMILIES, family_of
from speculator.drafters.interface import Drafter
from speculator.drafters.model_card import write_model_card

FORMAT_VERSION = 1
CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
USAGE = 'speculator generate --speculator_path=. --prompt="Why is the sky blue?"'
REWRITE = "Restore it from a copy, or run its training command again to write it from the last checkpoint."


@dataclass
class Speculator:
    """A drafter, with the base model that it was trained for."""

    drafter: Drafter
    base_name: str  # a folder, or a hub name with any @revision that was asked for
    base_config: Any  # transformers' config
    figures: dict[str, Any] = field(default_factory=dict)  # keys of the card's FIGURES; empty until it is evaluated
    chat: dict[str, Any] = field(default_factory=dict)  # the chat flags of training; empty for the model's own format
    base_commit: str | None = None  # of a hub model, when it was trained
    tokenizer_path: str | None = None  # of training, if not the model's own; a local path is for this machine alone
    starts: list[dict[str, Any]] = field(default_factory=list)  # the name and license of each that it was made from
    trust_remote_code: bool = False  # for opening the base model's files in this process; never stored

    @classmethod
    def trained_on(cls, base: BaseDescription, drafter: Drafter, tokenizer_path: str | None = None) -> "Speculator":
        commit = None if Path(base.name).is_absolute() else ModelFiles.named(base.name).folder().name
        chat = chat_options(base.tokenizer).overrides()
        tokenizer_path = tokenizer_path and canonical_name(tokenizer_path)
        return cls(drafter, base.name, base.config, chat=chat, base_commit=commit, tokenizer_path=tokenizer_path)

    @property
    def base_model(self) -> str:
        """The name alone, since engines take the revision apart."""
        return split_revision(self.base_name)[0]

    @property
    def base_revision(self) -> str | None:
        return split_revision(self.base_name)[1]

    def tokenizer(self) -> Any:
        return load_tokenizer(self.tokenizer_path or self.base_name, self.trust_remote_code)

    def describe(self) -> dict[str, Any]:
        """Everything but the weights, as JSON values."""
        return {
            "format_version": FORMAT_VERSION,
            "drafter": family_of(self.drafter),
            "shape": asdict(self.drafter.shape),
            "base_model_name_or_path": self.base_name,
            "base_config": self.base_config.to_dict(),
            "figures": self.figures,
            "chat": self.chat,
            "base_commit": self.base_commit,
            "tokenizer_path": self.tokenizer_path,
            "starts": self.starts,
        }


def restore_speculator(description: dict[str, Any], weights: dict[str, Tensor], origin: Path) -> Speculator:
    check_version(description, FORMAT_VERSION, origin)
    try:
        family = FAMILIES[description["drafter"]]
        shape = {key: tuple(value) if isinstance(value, list) else value for key, value in description["shape"].items()}
        with torch.device("meta"):
            drafter = family(family.Shape(**shape))
        drafter.load_state_dict(weights, assign=True)
        name, config = description["base_model_name_or_path"], _config_from(description["base_config"])
        optional = description.get("chat", {}), description.get("base_commit"), description.get("tokenizer_path")
        return Speculator(
            drafter.eval(), name, config, description["figures"], *optional, description.get("starts", [])
        )
    except Exception as error:  # torch and transformers raise many kinds for a wrong value
        raise UserError(f"{origin} is damaged ({error}). {REWRITE}") from None


def _config_from(values: dict[str, Any]) -> Any:
    known = values.get("model_type") in CONFIG_MAPPING
    return AutoConfig.for_model(**values) if known else PreTrainedConfig(**values)


def is_speculator(folder: Path) -> bool:
    """As against an export or a model. Where its config is damaged, the weights tell."""
    try:
        return bool({"drafter", "base_config"} & read_json(folder / CONFIG).keys())
    except UserError:
        with suppress(OSError, SafetensorError), safe_open(folder / WEIGHTS, "pt") as weights:
            return "vocabulary" in set(weights.keys())
        return False


def read_speculator(folder: Path) -> Speculator:
    if changed := [name for name in changed_files(folder) if name in (CONFIG, WEIGHTS)]:
        raise UserError(
            f"{folder / changed[0]} is missing or damaged: it fails its checksum. {REWRITE} If you changed it on "
            f"purpose, delete {folder / CHECKSUMS}."
        )
    try:
        weights = load_file(folder / WEIGHTS)
    except (OSError, SafetensorError) as error:
        raise UserError(f"{folder / WEIGHTS} is missing or damaged ({error}). {REWRITE}") from None
    return restore_speculator(read_json(folder / CONFIG), weights, folder)


def write_speculator(speculator: Speculator, folder: Path) -> None:
    weights = {name: tensor.cpu().clone().contiguous() for name, tensor in speculator.drafter.state_dict().items()}
    description = speculator.describe()
    with replacing_folder(folder) as partial:
        save_file(weights, partial / WEIGHTS)
        write_json(partial / CONFIG, description)
        write_model_card(description, partial, USAGE)


def tensor_files(files: ModelFiles) -> dict[str, str]:
    """The file of each tensor in a safetensors checkpoint, whether or not it is sharded."""
    if whole := files.find(WEIGHTS):
        with safe_open(whole, "pt") as weights:
            return dict.fromkeys(weights.keys(), WEIGHTS)
    index = files.find(INDEX)
    shards = read_json(index).get("weight_map") if index else {}
    if not isinstance(shards, dict) or not all(isinstance(x, str) and Path(x).name == x for x in shards.values()):
        raise UserError(f"{index} does not map tensors to files in its folder. Download the model again.")
    return shards


def name_mismatch(wanted: Set[str], held: Set[str]) -> str:
    """What a checkpoint lacks or has too much, in words. Empty if it is right."""
    faults = {"lacks": sorted(wanted - held), "has the unexpected": sorted(held - wanted)}
    return " and ".join(f"{verb} {_listed(names)}" for verb, names in faults.items() if names)


def _listed(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
