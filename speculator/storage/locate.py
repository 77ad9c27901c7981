"""Finding the speculator that a path means: a run folder, a checkpoint, a speculator folder or an export."""

import logging
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

from huggingface_hub import snapshot_download

from fms_fsdp.base.loading.names import canonical_name
from fms_fsdp.base.loading.pretrained import explaining, load_config
from fms_fsdp.base.models.description import BaseDescription
from fms_fsdp.checkpoint.format import Checkpoint, newest_first, read_checkpoint, read_newest, step_of
from fms_fsdp.errors import UserError
from fms_fsdp.folders import recorded_checksums
from fms_fsdp.optim.replica import MODEL, within
from speculator.drafters.mlp import MLP
from speculator.drafters.model_card import CARD, earlier_starts, start_entry, trained_chat
from speculator.drafters.mtp.checkpoint import find_head
from speculator.drafters.mtp.head import MTP, stored_head
from speculator.drafters.stored import Speculator, is_speculator, read_speculator, restore_speculator
from speculator.export import exported_base_name, load_exported
from speculator.export.source import GGUF_FILE
from speculator.settings.drafter import DrafterSettings
from speculator.storage.plan_file import read_plan
from speculator.storage.run_folder import RunFolder

log = logging.getLogger(__name__)


def find_checkpoint(path: Path) -> Checkpoint:
    """The checkpoint at `path`, or the newest whole one in it."""
    if step_of(path) is not None:
        return read_checkpoint(path)
    if checkpoint := read_newest(newest_first([path, RunFolder(path).checkpoints])):
        return checkpoint
    raise UserError(
        f"{path} holds no speculator and no whole checkpoint. Give a run folder, a checkpoint or a speculator folder. "
        "Pickled files, such as fms-fsdp's .pth checkpoints, are never opened."
    )


def speculator_in(checkpoint: Checkpoint) -> Speculator:
    weights = within(f"{MODEL}drafter.", checkpoint.tensors)
    return restore_speculator(checkpoint.state["speculator"], weights, checkpoint.path)


def local_folder(name: str, revision: str | None = None) -> Path:
    path = Path(name).expanduser()
    if not path.exists() and len(path.parts) == 2 and not path.parent.exists():
        with explaining(name):
            wanted = ["*.json", "*.safetensors", GGUF_FILE, CARD]
            path = Path(snapshot_download(name, revision=revision, allow_patterns=wanted))
    if not path.is_dir():
        raise UserError(f"There is no folder {path}. Give a run folder, a checkpoint or a speculator folder.")
    return path


def find_ours(name: str) -> Speculator | None:
    """None for an export, which needs its base model to be read."""
    folder = local_folder(name)
    if RunFolder(folder).speculator.is_dir():
        return _newest_of_run(RunFolder(folder))
    if is_speculator(folder):
        return read_speculator(folder)
    return None if (folder / "config.json").exists() else speculator_in(find_checkpoint(folder))


def _newest_of_run(run: RunFolder) -> Speculator:
    """While a run is being extended, its speculator folder still holds the weights that it first finished with."""
    if paths := newest_first([run.checkpoints]):
        plan = read_plan(run)
        if plan.trained and not plan.finished:
            if checkpoint := read_newest([path for path in paths if (step_of(path) or 0) > plan.trained.step]):
                log.warning(
                    "This run is unfinished, so its newest weights are taken: %s. Those that it finished with before "
                    "are in %s.",
                    checkpoint.path,
                    run.speculator,
                )
                return speculator_in(checkpoint)
            log.warning("This run is unfinished. Taking %s, since no whole checkpoint is newer.", run.speculator)
    return read_speculator(run.speculator)


def base_name_of(name: str) -> str:
    """The base model that a speculator remembers."""
    ours = find_ours(name)
    if not ours and find_head(str(local_folder(name))):
        return name
    if base_name := ours.base_name if ours else exported_base_name(local_folder(name)):
        return base_name
    raise UserError(f"{name} does not name its base model. Give it with --model_path.")


def find_speculator(name: str, base: BaseDescription) -> Speculator:
    if ours := find_ours(name):
        return ours
    if head := find_head(str(local_folder(name))):
        return shipped_speculator(head.model, base)
    folder = local_folder(name)
    drafter = load_exported(folder, lambda: (base.embedding.cpu(), base.head.weight.cpu()), base.config)
    starts = earlier_starts(folder / CARD) + ([] if recorded_checksums(folder) else [start_entry(name, folder / CARD)])
    return Speculator(drafter.eval(), base.name, base.config, chat=trained_chat(folder), starts=starts)


def lineage(speculator: Speculator, name: str) -> list[dict[str, Any]]:
    """The starts of one that is trained from this speculator, which `name` led to."""
    own = start_entry(name, local_folder(name) / CARD)
    return speculator.starts + [own] * (speculator.starts[-1:] != [own])


def find_mlp(name: str, revision: str | None, base_config: Any) -> MLP:
    """For an engine, which has the base model to itself. An MLP speculator borrows nothing from that."""

    def refuse() -> NoReturn:
        raise UserError(f"{name} is not an MLP speculator. Its README.md has the command that serves it.")

    folder = local_folder(name, revision)
    ours = find_ours(str(folder))
    drafter = ours.drafter if ours else load_exported(folder, refuse, base_config)
    if not isinstance(drafter, MLP):
        refuse()
    if (drafter.shape.vocab_size, drafter.shape.base_width) != (base_config.vocab_size, base_config.hidden_size):
        raise UserError(f"{name} is for a model of another size. Serve it with the model that it was trained for.")
    return drafter


def shipped_speculator(model: str, base: BaseDescription) -> Speculator:
    """The MTP head in the checkpoint of `model`, which is the base model or a copy with another head."""
    MTP.check_model(model, base.config)
    drafter = MTP.read(stored_head(model), base, MTP.shape_for(base.config, DrafterSettings()))
    return Speculator(drafter.eval(), base.name, base.config)


def check_fit(speculator: Speculator, base: BaseDescription) -> None:
    """A drafter for another model of the same shape is still lossless, so that is allowed."""
    needed = ["vocab_size", "hidden_size"] if speculator.drafter.aux_layers else ["vocab_size"]
    if any(layer >= 0 for layer in speculator.drafter.aux_layers):
        needed.append("num_hidden_layers")
    for name in needed:
        trained, given = getattr(speculator.base_config, name), getattr(base.config, name)
        if trained != given:
            raise UserError(
                f"This speculator is for {speculator.base_name}, whose {name} is {trained}; that of {base.name} is "
                f"{given}. Use it with its own model, or train one for this model."
            )
    if speculator.base_name != base.name:
        log.info("This speculator was trained for %s, and may draft poorly for %s.", speculator.base_name, base.name)


def for_model(speculator: Speculator, model_path: str) -> Speculator:
    """The model's config tells whether it fits, so its weights are not fetched."""
    name = canonical_name(model_path)
    model: Any = SimpleNamespace(name=name, config=load_config(name, speculator.trust_remote_code))
    check_fit(speculator, model)
    return replace(speculator, base_name=name, base_config=model.config, base_commit=None)
