"""Flags that other flags leave without effect. Scripts pass them harmlessly, so they get a warning and not an error."""

import logging
from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any

from speculator.settings.commands import GenerateConfig, PromptSettings, SamplingSettings
from speculator.settings.model import ModelSettings
from speculator.settings.train import TrainConfig

log = logging.getLogger(__name__)
DELIMITERS = "bos_token", "eos_token", "bol_token", "eol_token", "strip_tokens"
READING = "file_type", "col_name", "fetch_images", "weights", *DELIMITERS
EXAMPLES = "example_prompts", "system_prompt", "tools"
# In training, these have an effect only with the flag that they stand beside.
ONLY_WITH = {
    "use_dummy_dataset": ("vocab_size",),
    "ckpt_load_path": ("resuming_dataset",),
    "use_profiler": ("profiler_rank0_only",),
    "tracker": ("tracker_dir", "tracker_project_name", "tracker_run_id"),
}
# And these only without it.
NOT_WITH = {
    "use_dummy_dataset": ("datasets", "regenerate", "corpus_tokens", "corpus_int8", *READING, *EXAMPLES),
    "data_path": ("corpus_tokens", *EXAMPLES),
    "init_from": ("ckpt_load_path", "resuming_dataset"),
}


def without_unused(config: Any) -> Any:
    """The settings with such flags back at their defaults, so that config.yaml records only what was in force."""
    defaults, unused = {field.name: field.default for field in fields(config)}, dict[str, Any]()
    for reason, names in _unused(config):
        if given := [name for name in names if getattr(config, name) != defaults[name] and name not in unused]:
            flags = ", ".join(f"--{name}" for name in given)
            log.warning("%s %s no effect%s.", flags, "have" if len(given) > 1 else "has", reason)
            unused |= {name: defaults[name] for name in given}
    return replace(config, **unused)


def unused_names(config: Any) -> set[str]:
    return {name for _, names in _unused(config) for name in names}


def _unused(config: Any) -> Iterator[tuple[str, tuple[str, ...]]]:
    for field in fields(config):
        if reason := field.metadata.get("needless"):
            yield f": {reason}", (field.name,)
    if isinstance(config, ModelSettings) and config.sharding_strategy != "tp" and config.tp_size != 1:
        yield " without --sharding_strategy=tp", ("tp_size",)
    if isinstance(config, PromptSettings) and not config.prompts:
        yield " without --prompts", ("col_name", "fetch_images")
    # Not of `speculator.load`, whose decoder may be given a temperature later.
    is_command = isinstance(config, SamplingSettings) and isinstance(config, PromptSettings | GenerateConfig)
    if is_command and (config.temperature == 0 or not (config.temperature or config.generation_config)):
        yield " at --temperature=0", ("seed", "top_p", "top_k")
    if isinstance(config, TrainConfig):
        yield from _unused_in_training(config)


def _unused_in_training(config: TrainConfig) -> Iterator[tuple[str, tuple[str, ...]]]:
    yield from ((f" with --{flag}", names) for flag, names in NOT_WITH.items() if getattr(config, flag))
    yield from ((f" without --{flag}", names) for flag, names in ONLY_WITH.items() if not getattr(config, flag))
    if not config.data_path:
        yield " without --data_path", tuple(x for x in READING if not (x == "col_name" and config.example_prompts))
    if not (config.evaluate or config.data_path):  # an update is always measured
        yield " without --evaluate", ("eval_prompts", "eval_tokens")
    if config.corpus_int8 and (config.data_path or config.server):  # false still tells which stored states to replay
        yield f" with --{'data_path' if config.data_path else 'server'}", ("corpus_int8",)
    if config.loss == "ce":
        yield " with --loss=ce", ("teacher_temperature",)
    if config.sampled_softmax and config.loss not in ("ce", "kl"):
        yield f" with --loss={config.loss}", ("sampled_softmax",)
    if config.muon_blocks and config.optimizer == "adamw":
        yield " with --optimizer=adamw", ("muon_blocks",)
    if config.param_dtype not in (None, "fp32"):
        yield " with --param_dtype", ("mixed_precision",)
