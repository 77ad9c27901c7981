"""The speculator that a run folder serves, with its export at a fixed path."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from fms_fsdp.folders import copy_folder, keep_if_changed, replace_text
from speculator.drafters import family_of
from speculator.drafters.stored import Speculator, read_speculator
from speculator.engines.support import ENGINES
from speculator.evaluation.stored_figures import is_evaluation, is_tuning
from speculator.export import export, is_export
from speculator.storage.run_folder import RunFolder
from speculator.training.traces.held_out import is_prompts


def served_by(folder: RunFolder, trust_remote_code: bool) -> Speculator:
    return replace(read_speculator(folder.speculator), trust_remote_code=trust_remote_code)


def export_path(folder: RunFolder, speculator: Speculator, engine: str) -> Path:
    return folder.path / ENGINES[engine][family_of(speculator.drafter)]


def write_export(speculator: Speculator, path: Path) -> None:
    """In the format that the folder is named after. It takes the old one's place in one step."""
    keep_if_changed(path, is_export)
    export(speculator, path.name, path)


def copy_served(source: RunFolder, target: RunFolder, formats: Iterable[str]) -> None:
    """With what was measured of it. This can be repeated after a kill, and the exports change last."""
    copy_folder(source.speculator, target.speculator)
    for name, is_ours in {"evaluation": is_evaluation, "tuning": is_tuning, "held_out": is_prompts}.items():
        keep_if_changed(path := getattr(target, name), is_ours)
        if getattr(source, name).exists():
            replace_text(path, getattr(source, name).read_text(encoding="utf-8", errors="replace"))
        else:
            path.unlink(missing_ok=True)
    for format in formats:
        keep_if_changed(target.path / format, is_export)
        copy_folder(source.path / format, target.path / format)
