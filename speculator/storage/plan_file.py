"""plan.json: what a run has decided and how far it has come. It has a checksum and a spare copy."""

import hashlib
import json
import logging
import uuid
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import pydantic

from fms_fsdp.base.trace import FINAL
from fms_fsdp.data.stream.shards import DamagedFile, Shard, read_shard
from fms_fsdp.errors import UserError
from fms_fsdp.folders import check_version, checksum, keep_if_changed, read_json, replace_text, write_json
from fms_fsdp.metrics import read_metrics
from fms_fsdp.options import LARGEST_FILE, parse, read_values, to_yaml
from speculator.settings.train import TrainConfig
from speculator.storage.run_folder import RunFolder, shard_path

FORMAT_VERSION = 3
ASKED = "the settings as they were asked"  # a key of the facts
# Running text is read in rows at least this long for storing, so that most documents keep their context.
RECORDED_LENGTH = 512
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


@dataclass
class Lot:
    """How a shard was made, so that it can be made again."""

    first: int  # of its rows
    rows: int
    tokens: int
    is_cut: bool = False  # its rows were ended where they stood, when they had these tokens
    is_trimmed: bool = False  # its last rows were not needed

    @property
    def stop(self) -> int:
        return self.first + self.rows

    @property
    def is_whole(self) -> bool:
        return not (self.is_cut or self.is_trimmed)


@dataclass
class Round:
    """The shards that stage 1 trains on from a step on."""

    step: int
    row: int
    layers: list[int]  # whose states are kept
    shards: list[Lot] = field(default_factory=list)
    tokens: int = 0
    targets: int = 0
    seconds: float = 0.0  # that making them took
    steps: int = 0  # that it is meant for; none while it is being filled

    def add(self, shards: list[Lot], targets: int, seconds: float) -> None:
        self.shards += shards
        self.tokens += sum(lot.tokens for lot in shards)
        self.targets, self.seconds = self.targets + targets, self.seconds + seconds


@dataclass
class Pace:
    """Where the stages end, as the clock had it from a step on."""

    step: int
    stage2_start_step: int
    num_steps: int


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
    rounds: list[Round] = field(default_factory=list)
    paces: list[Pace] = field(default_factory=list)  # of the run, or of its latest extension
    clocked_step: int = 0  # up to here the clock has decided and been charged, and a resume only repeats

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
    if stored.get("format_version") != 2:
        check_version(stored, FORMAT_VERSION, path)
    version = stored.pop("format_version")
    return PlanRecord(**stored) if version == FORMAT_VERSION else _with_one_round(PlanRecord(**stored), folder)


def _with_one_round(record: PlanRecord, folder: RunFolder) -> PlanRecord:
    """Up to version 2 a run had all its shards at once, and no record of them."""
    place = folder.traces if shard_path(folder.traces, 0).exists() else folder.corpus
    start = record.extensions[-1].start if record.extensions else Position()
    only = Round(start.step, 0, [], steps=2**31 if record.settings else 0)
    length = max(record.settings.get("seq_length", 0), RECORDED_LENGTH)
    for path in takewhile(Path.exists, (shard_path(place, number) for number in count())):
        lot = Lot(only.shards[-1].stop if only.shards else 0, 1, length)  # if it is damaged
        targets = 0
        with suppress(DamagedFile):
            documents = list(read_shard(path))
            lot.tokens = sum(len(document["tokens"]) for document in documents)
            lot.rows = max(len(documents) if place == folder.corpus else round(lot.tokens / length), 1)
            targets = sum(int(document["mask"].sum()) for document in documents)
            only.layers = only.layers or [FINAL] * bool(Shard(path).columns)
        only.add([lot], targets, 0)
    record.rounds = [only] if only.shards else []
    return record


def course_as_text(record: PlanRecord) -> str | None:
    """For config.yaml. An extended run is repeated as one run, and a very long course from its counts alone."""
    decisions = {"rounds": [*map(asdict, record.rounds)], "paces": [*map(asdict, record.paces)]}
    text = json.dumps({"chosen": _counts(record.settings), **decisions})
    return text if record.paces and not record.extensions and len(text) < LARGEST_FILE / 2 else None


def follow_course(record: PlanRecord, text: str, config: TrainConfig) -> None:
    """Unless the counts that it came to have been changed."""
    try:
        course = PlanRecord(**json.loads(text))
    except (ValueError, TypeError):
        raise UserError("--course is not as a run wrote it. Remove that line from the config.") from None
    if course.chosen == _counts(asdict(config)):
        record.rounds, record.paces, record.clocked_step = course.rounds, course.paces, config.num_steps
    else:
        log.warning("--course has no effect, since the counts of steps or tokens are not those that it came to.")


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
    return _with_one_round(record, folder)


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
