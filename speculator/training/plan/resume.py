"""A run is what was asked: a resume takes forgotten settings from the run, and is refused if it contradicts one."""

import json
import logging
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from fms_fsdp.base.loading.names import canonical_name
from fms_fsdp.options import read_values
from speculator.settings.train import TrainConfig
from speculator.settings.unused import unused_names
from speculator.storage.plan_file import ASKED, read_plan
from speculator.storage.run_folder import RunFolder
from speculator.training.plan.choice import families_to_choose_from

log = logging.getLogger(__name__)

# When each setting may change, as `option` explains.
RULES = {setting.name: setting.metadata["resume"] for setting in fields(TrainConfig)}
OF_THE_TEXT = {setting.name for setting in fields(TrainConfig) if setting.metadata.get("of_text")}
# The plan holds a run's length, and gives it back where these are unset.
LENGTH = {"minutes", "num_steps", "stage2_start_step", "corpus_tokens"}


def with_forgotten(flags: dict[str, Any]) -> dict[str, Any]:
    """The flags of `train`, over those that the run in their folder was given."""
    if flags.get("ckpt_save_path"):
        folder = RunFolder(Path(flags["ckpt_save_path"]).expanduser())
    else:
        config = TrainConfig(**flags)
        folders = [RunFolder.of(each) for each in families_to_choose_from(config)]
        folder = next(filter(has_begun, folders), folders[0])
    if not (own := _own_flags(folder)):
        return flags
    if flags.get("model_path") not in (None, own.get("model_path")):
        own.pop("revision", None)
    if forgotten := [f"--{name}={value}" for name, value in own.items() if name not in flags]:
        log.info("The run in %s keeps its %s.", folder.path, " ".join(forgotten))
    return own | flags | {"ckpt_save_path": str(folder.path)}


def has_begun(folder: RunFolder) -> bool:
    run_id = read_plan(folder, quiet=True).run_id
    return folder.has_text() or folder.has_weights(run_id)


def _own_flags(folder: RunFolder) -> dict[str, Any]:
    """Those that differ from the defaults. A run that has stored nothing has none."""
    if not has_begun(folder):
        return {}
    record = read_plan(folder, quiet=True)
    asked = record.facts[ASKED]
    defaults = as_stored({each.name: each.default for each in fields(TrainConfig) if RULES[each.name] != "launch"})
    left_out = LENGTH if record.finished else ()  # the old length would hold an extension back
    own = {name: asked[name] for name, x in defaults.items() if asked.get(name, x) != x and name not in left_out}
    return read_values(TrainConfig, own)


def kept(given: TrainConfig) -> dict[str, Any]:
    """What the plan stores for later starts."""
    return as_stored({name: value for name, value in asdict(given).items() if RULES[name] != "launch"})


def changes(given: TrainConfig, asked: dict[str, Any], in_force: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """The old and new value of each setting that is neither as it was `asked` nor as it then came out."""
    own = in_force | {name: value for name, value in asked.items() if value is not None or name not in in_force}
    ignored = unused_names(given) | {name for name in LENGTH if getattr(given, name) is None}
    changed = {
        name: (own[name], value)
        for name, value in kept(given).items()
        if name in own and name not in ignored and value not in (asked.get(name), in_force.get(name, own[name]))
    }
    if "init_from" in changed and _is_same_or_moved(*changed["init_from"]):
        del changed["init_from"]
    return changed


def bound_names(given: TrainConfig, has_weights: bool, extending: bool, failed: bool) -> set[str]:
    """The settings whose change is refused."""
    if not has_weights:
        return OF_THE_TEXT
    binds = {
        "fixed": True,
        "shape": bool(given.init_from or given.ckpt_load_path),  # otherwise the run compares the shape that they give
        "extension": not extending,
        "failure": not failed,
    }
    return {name for name, rule in RULES.items() if binds.get(rule)}


def _is_same_or_moved(old: str | None, new: str | None) -> bool:
    if not (old and new):
        return False
    has_moved = Path(new).expanduser().exists() and not Path(old).expanduser().exists()
    return has_moved or canonical_name(old) == canonical_name(new)


def as_stored(values: dict[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(values))  # which makes lists of tuples
