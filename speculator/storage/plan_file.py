"""plan.json: what a run has decided and how far it has come. It has a checksum and a spare copy."""

import hashlib
import json
import logging
import uuid
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import pydantic

from fms_fsdp.errors import UserError
from fms_fsdp.folders import check_version, checksum, keep_if_changed, read_json, replace_text, write_json
from fms_fsdp.metrics import read_metrics
from fms_fsdp.options import parse, read_values, to_yaml
from speculator.settings.train import TrainConfig
from speculator.storage.run_folder import RunFolder

FORMAT_VERSION = 2
ASKED = "the settings as they were asked"  # a key of the facts
log = logging.getLogger(__name__)


@dataclass
class Position:
    """How far a run has come. All randomness is keyed by the seed and the row, so this is its random state too."""

    step: int = 0
    row: int = 0
    tokens_seen: int = 0


@dataclass
class Extension:
    start: Position  # where the run had finished
    replaced: dict[str, Any]  # the counts that it had finished with, of those that the extension chose anew


@pydantic.dataclasses.dataclass(config=pydantic.ConfigDict(extra="forbid"))
class PlanRecord:
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex[:16])
    minutes: float = 0.0  # the whole budget, extensions included; 0 for a run of --num_steps
    seconds_spent: float = 0.0
    chosen: dict[str, Any] = field(default_factory=dict)  # for the settings that the user left unset
    facts: dict[str, Any] = field(default_factory=dict)  # what a resume must match
    settings: dict[str, Any] = field(default_factory=dict)  # all of them, once the steps are known
    trained: Position | None = None  # of the weights in speculator/
    extensions: list[Extension] = field(default_factory=list)
    config_checksum: str | None = None  # of config.yaml as we last wrote it

    @property
    def finished(self) -> bool:
        return bool(self.trained and self.settings and self.trained.step >= self.settings["num_steps"])


def write_plan(record: PlanRecord, folder: RunFolder) -> None:
    """And config.yaml, once all settings are known."""
    if record.settings:
        keep_if_changed(folder.config, lambda path: record.config_checksum in (None, checksum(path)))
        replace_text(folder.config, to_yaml(record.settings))
        record.config_checksum = checksum(folder.config)
    content = {"format_version": FORMAT_VERSION, **asdict(record)}
    for path in folder.plan, folder.spare_plan:
        write_json(path, content | {"sha256": _checksum(content)})


def read_plan(folder: RunFolder, quiet: bool = False) -> PlanRecord:
    """A new record if the folder has none."""
    record = _read(folder.plan, folder) or _restored(folder, quiet)
    if ASKED not in record.facts:  # An earlier release's plan, or one restored from config.yaml.
        if recipe := record.facts.pop("recipe", None):
            record.chosen["recipe"] = recipe
        settings = record.settings or saved_settings(folder)
        replaced = record.extensions[-1].replaced if record.extensions and not record.settings else {}
        asked = {name: value for name, value in settings.items() if record.chosen.get(name) != value or value is None}
        record.facts[ASKED] = asked | dict.fromkeys(asked.keys() & replaced.keys())
    return record


def _read(path: Path, folder: RunFolder) -> PlanRecord | None:
    """None if it is missing or damaged."""
    stored = _json(path)
    recorded = stored.pop("sha256", None)
    if recorded is None and stored.pop("format_version", None) == 1:
        return _upgraded(stored, folder)
    if recorded != _checksum(stored):
        return None
    check_version(stored, FORMAT_VERSION, path)
    del stored["format_version"]
    return PlanRecord(**stored)


def _restored(folder: RunFolder, quiet: bool) -> PlanRecord:
    spare, settings = _read(folder.spare_plan, folder), saved_settings(folder)
    if spare or settings:
        source = folder.spare_plan if spare else folder.config
        if not quiet:
            log.warning("%s is missing or damaged, and is restored from %s.", folder.plan, source.name)
        return spare or _with_progress(PlanRecord(minutes=settings["minutes"] or 0, chosen=_counts(settings)), folder)
    if folder.plan.exists():
        raise UserError(
            f"{folder.plan} is damaged, or is not ours, or is of a later format version. Restore it, upgrade "
            "speculator, or give another --ckpt_save_path."
        )
    return PlanRecord()


def _json(path: Path) -> dict[str, Any]:
    with suppress(UserError):
        return read_json(path)
    return {}


def _checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _upgraded(stored: dict[str, Any], folder: RunFolder) -> PlanRecord | None:
    """Version 1 had no checksum, so damage shows only as a key or a value that makes no sense."""
    try:
        record = PlanRecord(**stored)
        read_values(TrainConfig, {**record.chosen, "minutes": record.minutes})
    except (pydantic.ValidationError, UserError):
        return None
    record.facts = {"chat_template": "the model's own", "chat_template_kwargs": {}, **record.facts}
    if "num_steps" in record.chosen:
        record.facts["recipe"] = "tuned"
    elif folder.config.exists():
        record.minutes, record.facts["recipe"] = 0, "fms_fsdp"
    return _with_progress(record, folder)


def _with_progress(record: PlanRecord, folder: RunFolder) -> PlanRecord:
    """With what the run's other files say of its settings, and of whether it is finished."""
    record.settings = saved_settings(folder)
    if record.settings:
        recipe = record.facts.get("recipe", record.settings["recipe"])
        record.settings |= {"minutes": record.minutes or None, "recipe": recipe}
    if folder.speculator.is_dir():
        if not record.settings:
            raise UserError(f"{folder.config} is missing or damaged. Restore it, or give another --ckpt_save_path.")
        last: dict[str, Any] = next(reversed(read_metrics(folder.metrics)), {})
        step = last.get("step", record.settings["num_steps"])
        if step < record.settings["num_steps"]:  # the run was lengthened, and its speculator is of some earlier step
            step, last = 0, {}
        record.trained = Position(step, step * record.settings["global_batch_size"], last.get("tokens_seen", 0))
    return record


def saved_settings(folder: RunFolder) -> dict[str, Any]:
    with suppress(UserError):
        config = parse(TrainConfig, {"config": folder.config})
        if config.num_steps and config.global_batch_size:
            return json.loads(json.dumps(asdict(config)))  # tuples as they are stored
    return {}


def _counts(settings: dict[str, Any]) -> dict[str, Any]:
    """Those that came from timings, and would come out otherwise a second time."""
    names = "num_steps", "stage2_start_step", "corpus_tokens", "replay_tokens"
    return {name: settings[name] for name in names if settings[name] is not None}
