"""Reading a folder that someone else may have written: every field and tensor is checked before it is believed."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from fms_fsdp.errors import UserError
from fms_fsdp.folders import read_json
from speculator.drafters.interface import Drafter
from speculator.export.gguf.file import read_file

GGUF_FILE = "model.gguf"
MOST_STEPS = 1024  # of layers or of depth; more is a damaged config


@dataclass(frozen=True)
class Fields:
    """A JSON object of a config. A field that is null counts as absent, and one with no default is required."""

    values: dict[str, Any]
    file: Path

    def get(self, key: str, default: Any = None) -> Any:
        return default if self.values.get(key) is None else self.values[key]

    def count(self, key: str, default: int | None = None, least: int = 1, most: int = 2**24) -> int:
        wanted = f"a whole number from {least} to {most}"
        return self._checked(key, default, lambda x: type(x) is int and least <= x <= most, wanted)

    def number(self, key: str, default: float | None = None) -> float:
        return self._checked(key, default, lambda x: type(x) in (int, float) and 0 < x < math.inf, "a positive number")

    def flag(self, key: str, default: bool | None = None) -> bool:
        return self._checked(key, default, lambda x: type(x) is bool, "true or false")

    def items(self, key: str, kind: type) -> list[Any]:
        def valid(value: Any) -> bool:
            return isinstance(value, list) and all(type(item) is kind for item in value)

        return self._checked(key, [], valid, f"a list of {kind.__name__}")

    def section(self, key: str) -> "Fields":
        return Fields(self._checked(key, {}, lambda x: isinstance(x, dict), "an object"), self.file)

    def expect(self, key: str, *supported: Any) -> None:
        """Refuse a setting that changes the drafter in a way that ours do not follow."""
        if self.get(key) is not None and self.get(key) not in supported:
            others = f" It reads {' or '.join(map(json.dumps, supported))}." if supported else ""
            raise UserError(
                f"{self.file} sets {key} to {json.dumps(self.get(key))}, which this release cannot run.{others} "
                "Use a speculator without that setting, or train a new one."
            )

    def _checked(self, key: str, default: Any, valid: Callable[[Any], bool], wanted: str) -> Any:
        value = self.get(key, default)
        if not valid(value):
            found = "missing" if value is None else json.dumps(value)
            raise UserError(f"In {self.file}, {key} is {found} but must be {wanted}. Correct it, or export it again.")
        return value


def read_config(folder: Path) -> Fields:
    file = folder / "config.json"
    if not file.is_file():
        raise UserError(f"{folder} is not a folder with a config.json. Give the folder of a speculator.")
    return Fields(read_json(file), file)


def read_tensors(folder: Path) -> dict[str, Tensor]:
    files, index = [folder / "model.safetensors"], folder / "model.safetensors.index.json"
    if not files[0].exists():
        if (folder / GGUF_FILE).exists():
            return read_file(folder / GGUF_FILE)
        if not index.exists():
            raise UserError(
                f"{folder} has no model.safetensors. Pickled weights (.bin, .pt) are never opened, since they can run "
                "code: convert them to safetensors."
            )
        names = list(Fields(read_json(index), index).section("weight_map").values.values())
        if not all(isinstance(name, str) and Path(name).name == name for name in names):
            raise UserError(f"{index} names a file outside its folder. Download the speculator again.")
        files = [folder / name for name in sorted(set(names))]
    tensors: dict[str, Tensor] = {}
    for file in files:
        try:
            tensors |= load_file(file)
        except (OSError, SafetensorError) as error:
            raise UserError(f"{file} cannot be read ({error}). Download or export it again.") from None
    return tensors


@dataclass(frozen=True)
class Source:
    """An export that is being read, with the base model that it is to draft for. Tensors leave as they are taken."""

    folder: Path
    config: Fields
    tensors: dict[str, Tensor]
    base_tables: Callable[[], tuple[Tensor, Tensor]]
    base_config: Any

    def check_base(self, **sizes: int) -> None:
        for name, size in sizes.items():
            if size != getattr(self.base_config, name):
                raise UserError(
                    f"{self.folder} is for a model whose {name} is {size}, and the base model's is "
                    f"{getattr(self.base_config, name)}. Give the model that it was trained for as --model_path."
                )

    def rename(self, new_name: Callable[[str], str]) -> None:
        renamed = {new_name(name): tensor for name, tensor in self.tensors.items()}
        if len(renamed) < len(self.tensors):
            raise self.damaged("holds one tensor under two names")
        self.tensors.clear()
        self.tensors.update(renamed)

    def damaged(self, fault: str) -> UserError:
        return UserError(f"{self.folder} {fault}. Download or export it again, or train a new speculator.")

    def build(self, family: type[Drafter], shape: Any, vocabulary: Tensor) -> Any:
        """The drafter, from exactly the tensors that are left."""
        with torch.device("meta"):
            drafter = family(shape)
        blanks = drafter.state_dict()
        wanted = {family.export_name(name): (name, blanks[name]) for name in blanks if name != "vocabulary"}
        missing, unexpected = wanted.keys() - self.tensors.keys(), self.tensors.keys() - wanted.keys()
        if missing or unexpected:
            faults = {"lacks": sorted(missing), "has the unexpected": sorted(unexpected)}
            raise self.damaged(" and ".join(f"{verb} {_listed(names)}" for verb, names in faults.items() if names))
        weights, parameters = {"vocabulary": vocabulary}, dict(drafter.named_parameters())
        for theirs, (ours, blank) in wanted.items():
            tensor = self.tensors[theirs].cpu()
            if tensor.shape != blank.shape:
                raise self.damaged(f"has {theirs} of {list(tensor.shape)} where its config means {list(blank.shape)}")
            if not tensor.is_floating_point() or tensor.itemsize < 2 or not tensor.isfinite().all():
                raise self.damaged(f"has {theirs} quantised or not finite")
            # Copies, since parameters will be trained and may start as one table.
            weights[ours] = tensor.to(torch.float32, copy=True) if ours in parameters else tensor
        drafter.load_state_dict(weights, assign=True)
        return drafter.eval()


def _listed(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
