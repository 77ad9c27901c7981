"""Reading a folder that someone else may have written: every field and tensor is checked before it is believed."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import Field, TypeAdapter, ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from fms_fsdp.base.loading.files import ModelFiles
from fms_fsdp.errors import UserError
from fms_fsdp.folders import read_json
from speculator.drafters.interface import Drafter
from speculator.drafters.stored import CONFIG, WEIGHTS, name_mismatch, tensor_files
from speculator.export.gguf.file import read_file

GGUF_FILE = "model.gguf"
Count = Annotated[int, Field(ge=1, le=2**24)]
Few = Annotated[int, Field(ge=1, le=1024)]  # layers or draft tokens; more is a damaged config
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


@dataclass(frozen=True)
class Fields:
    """A JSON object of a config. A field that is null counts as absent, and one with no default is required."""

    values: dict[str, Any]
    file: Path

    def get(self, key: str, default: Any = None) -> Any:
        return default if self.values.get(key) is None else self.values[key]

    def read(self, key: str, kind: Any, default: Any = None) -> Any:
        value = self.get(key, default)
        try:
            return TypeAdapter(kind).validate_python(value, strict=True)
        except ValidationError as error:
            found, wanted = "missing" if value is None else json.dumps(value), error.errors()[0]["msg"]
            raise UserError(f"In {self.file}, {key} is {found}. {wanted}. Correct it, or export it again.") from None

    def section(self, key: str) -> "Fields":
        return Fields(self.read(key, dict, {}), self.file)

    def __or__(self, values: dict[str, Any]) -> "Fields":
        return Fields(self.values | values, self.file)

    def expect(self, key: str, *supported: Any) -> None:
        """Refuse a setting that changes the drafter in a way that ours do not follow."""
        if self.get(key) is not None and self.get(key) not in supported:
            others = f" It reads {' or '.join(map(json.dumps, supported))}." if supported else ""
            raise UserError(
                f"{self.file} sets {key} to {json.dumps(self.get(key))}, which this release cannot run.{others} "
                "Use a speculator without that setting, or train a new one."
            )


def read_config(folder: Path) -> Fields:
    if not (folder / CONFIG).is_file():
        raise UserError(f"{folder} is not a folder with a config.json. Give the folder of a speculator.")
    return Fields(read_json(folder / CONFIG), folder / CONFIG)


def read_tensors(folder: Path) -> dict[str, Tensor]:
    file = folder / WEIGHTS
    tensors: dict[str, Tensor] = {}
    if not file.exists() and (folder / GGUF_FILE).exists():
        return read_file(folder / GGUF_FILE)
    try:
        for name in sorted(set(tensor_files(ModelFiles(str(folder))).values())):
            tensors |= load_file(file := folder / name)
    except (OSError, SafetensorError) as error:
        raise UserError(f"{file} cannot be read ({error}). Download or export it again.") from None
    if not tensors:
        raise UserError(
            f"{folder} has no model.safetensors. Pickled weights (.bin, .pt) are never opened, since they can run "
            "code: convert them to safetensors."
        )
    return tensors


@dataclass(frozen=True)
class Source:
    """An export that is being read, with the base model that it is to draft for. Tensors leave as they are taken."""

    folder: Path
    config: Fields
    tensors: dict[str, Tensor]
    base_matrices: Callable[[], tuple[Tensor, Tensor]]  # its embedding and LM head
    base_config: Any

    def check_base(self, **sizes: int) -> None:
        for name, size in sizes.items():
            if size != getattr(self.base_config, name):
                raise UserError(
                    f"{self.folder} is for a model whose {name} is {size}, and the base model's is "
                    f"{getattr(self.base_config, name)}. Give the model that it was trained for as --model_path."
                )

    def holds(self, ending: str) -> bool:
        return any(name.endswith(ending) for name in self.tensors)

    def scale(self, ending: str, factor: float) -> None:
        """For a setting that is the same as other weights."""
        for name in self.tensors if factor != 1 else ():
            if f".{name}".endswith(f".{ending}"):
                self.tensors[name] = self.tensors[name].float() * factor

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
        if fault := name_mismatch(wanted.keys(), self.tensors.keys()):
            raise self.damaged(fault)
        weights, parameters = {"vocabulary": vocabulary}, dict(drafter.named_parameters())
        for theirs, (ours, blank) in wanted.items():
            tensor = self.tensors[theirs].cpu()
            if tensor.shape != blank.shape:
                raise self.damaged(f"has {theirs} of {list(tensor.shape)} where its config means {list(blank.shape)}")
            if not tensor.is_floating_point() or tensor.itemsize < 2 or not tensor.isfinite().all():
                raise self.damaged(f"has {theirs} quantized or not finite")
            # Copies, since parameters will be trained and may start as one matrix.
            weights[ours] = tensor.to(torch.float32, copy=True) if ours in parameters else tensor
        drafter.load_state_dict(weights, assign=True)
        return drafter.eval()
