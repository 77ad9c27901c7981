"""A run is what was asked: a resume takes forgotten settings from the run, and is refused if it contradicts one."""

import json
import logging
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from fms_fsdp.base.loading.names import canonical_name
from fms_fsdp.options import read_values
from speculator.settings.drafter import DrafterSettings
from speculator.settings.model import ServerSettings
from speculator.settings.train import TrainConfig
from speculator.settings.unused import unused_names
from speculator.storage.plan_file import ASKED, read_plan
from speculator.storage.run_folder import RunFolder
from speculator.training.plan.drafter_flags import for_engine

log = logging.getLogger(__name__)

# These describe one launch. They are neither kept nor compared; every other setting is kept.
LAUNCH = {
    *("device", "nproc", "sharding_strategy", "tp_size", "speculator_sharding", "low_cpu_fsdp", "cpu_offload"),
    *("forward_prefetch", "backward_prefetch", "fsdp_activation_checkpointing", "use_torch_compile", "general_path"),
    *("trust_remote_code", "ckpt_save_path", "smoke_test", "evaluate", "eval_prompts", "eval_tokens"),
    *("use_profiler", "profiler_rank0_only", "tracker", "tracker_dir", "tracker_project_name", "tracker_run_id"),
    *(field.name for field in fields(ServerSettings)),
}
# What is kept is also compared, apart from these.
MAY_CHANGE = {
    # Files may move, so the run compares what they hold.
    *("model_path", "revision", "tokenizer_path", "chat_template", "chat_template_kwargs", "data_path"),
    *("ckpt_load_path", "model_arch", "base_dtype", "engine", "minutes", "trace_gb"),
    *("report_interval", "checkpoint_interval", "checkpoint_memory_interval", "keep_checkpoints"),
}
# The plan holds a run's length, and gives it back where these are unset.
LENGTH = {"minutes", "num_steps", "stage2_start_step", "corpus_tokens"}
# An extension may change these too.
SIZES = LENGTH | {"stage2_share", "replay_tokens"}
# And a run that failed these, which cure a loss that is not finite or a lack of memory.
CURES = {
    *("learning_rate", "param_dtype"),
    *("batch_size", "seq_length", "stage2_batch_size", "stage2_seq_length", "generation_batch_size"),
}
# Until a run has weights, only the settings of its stored text are binding.
OF_THE_TEXT = {
    *("seed", "regenerate", "answer_length", "answer_temperature"),
    *("corpus_tokens", "corpus_int8", "replay_tokens", "validation_share"),
}


def with_forgotten(flags: dict[str, Any]) -> dict[str, Any]:
    """The flags of `train`, over those that the run in their folder was given."""
    if flags.get("ckpt_save_path"):
        folder = RunFolder(Path(flags["ckpt_save_path"]).expanduser())
    else:
        config = for_engine(TrainConfig(**flags))
        folder = _default_folder(config)
        flags = flags | ({"drafter": config.drafter} if config.drafter else {})
    if not (own := _own_flags(folder)):
        return flags
    if flags.get("model_path") not in (None, own.get("model_path")):
        own.pop("revision", None)
    if forgotten := [f"--{name}={value}" for name, value in own.items() if name not in flags]:
        log.info("The run in %s keeps its %s.", folder.path, " ".join(forgotten))
    return own | flags | {"ckpt_save_path": str(folder.path)}


def _default_folder(config: TrainConfig) -> RunFolder:
    """A fine-tuning that an earlier release began lies in the folder of the same run without --init_from."""
    own, plain = RunFolder.of(config), RunFolder.of(replace(config, init_from=None))
    if config.init_from and not own.path.exists() and _own_flags(plain).get("init_from") == config.init_from:
        return plain
    return own


def _own_flags(folder: RunFolder) -> dict[str, Any]:
    """Those that differ from the defaults. A run that has stored nothing has none."""
    record = read_plan(folder, quiet=True)
    if not (folder.has_text() or folder.has_weights(record.run_id)):
        return {}
    left_out = LAUNCH | LENGTH if record.finished else LAUNCH  # the old length would hold an extension back
    asked = record.facts.get(ASKED, {})
    defaults = as_stored({field.name: field.default for field in fields(TrainConfig) if field.name not in left_out})
    return read_values(TrainConfig, {name: asked[name] for name, x in defaults.items() if asked.get(name, x) != x})


def kept(given: TrainConfig) -> dict[str, Any]:
    """What the plan stores for later starts."""
    return as_stored({name: value for name, value in asdict(given).items() if name not in LAUNCH})


def changes(given: TrainConfig, asked: dict[str, Any], in_force: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """The old and new value of each compared setting that is neither as it was `asked` nor as it then came out."""
    own = in_force | {name: value for name, value in asked.items() if value is not None or name not in in_force}
    ignored = MAY_CHANGE | unused_names(given) | {name for name in LENGTH if getattr(given, name) is None}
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
    names = {field.name for field in fields(given)}
    if not (given.init_from or given.ckpt_load_path):  # the run compares the shape that these give
        names -= {field.name for field in fields(DrafterSettings)} - {"init_from"}
    if extending:
        names -= SIZES
    return names - CURES if failed else names


def _is_same_or_moved(old: str | None, new: str | None) -> bool:
    if not (old and new):
        return False
    has_moved = Path(new).expanduser().exists() and not Path(old).expanduser().exists()
    return has_moved or canonical_name(old) == canonical_name(new)


def as_stored(values: dict[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(values))  # which makes lists of tuples
