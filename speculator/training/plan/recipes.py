"""The values that unset settings take from the recipe, the device and the ranks."""

from dataclasses import replace
from typing import Any, TypeVar

from fms_fsdp.errors import UserError
from fms_fsdp.options import fields
from speculator.drafters import FAMILIES
from speculator.settings.drafter import DrafterSettings
from speculator.settings.model import ModelSettings
from speculator.settings.resolved import Resolved, narrowed
from speculator.settings.train import MINUTES, TrainConfig
from speculator.training.corpus.prompts import REASONING_FACTOR

Config = TypeVar("Config", bound=ModelSettings)
RECIPE_STEPS = 21_000  # of fms-fsdp's script
# Stage 2's share of --num_steps.
STAGE2_STEPS = {"fms_fsdp": 6_000 / RECIPE_STEPS, "tuned": 0.02}
# Small steps suit a CPU, which is as quick for each token on few as on many. A GPU needs large ones to be kept busy.
DEVICE_DEFAULTS: dict[str, dict[str, int]] = {
    "cpu": {
        "seq_length": 1024,
        "batch_size": 1,
        "draft_vocab_size": 8192,
        "answer_length": 192,
        "generation_batch_size": 192,
        "stage2_batch_size": 16,
        "stage2_prompt_length": 16,
        "stage2_seq_length": 32,
    },
    "cuda": {
        "seq_length": 2048,
        "batch_size": 4,
        "draft_vocab_size": 32000,
        "answer_length": 512,
        "generation_batch_size": 256,
        "stage2_batch_size": 96,
        "stage2_prompt_length": 64,
        "stage2_seq_length": 128,
    },
}


def fill(config: Config, **values: Any) -> Config:
    """The config, with these values for the settings that are still unset."""
    return replace(config, **{name: value for name, value in values.items() if getattr(config, name) is None})


def with_answer_length(config: TrainConfig, device_type: str, reasons: bool) -> TrainConfig:
    """A model that `reasons` before it answers needs room for both."""
    return fill(
        config, answer_length=DEVICE_DEFAULTS[device_type]["answer_length"] * (REASONING_FACTOR if reasons else 1)
    )


def with_defaults(config: TrainConfig, device_type: str, world_size: int, ranks_per_node: int) -> Resolved:
    """Fill all that follows from the recipe, the device and the ranks alone."""
    config = fill(config, **recipe_values(config), recipe=(recipe := _recipe(config)))
    if steps := config.num_steps:
        share = STAGE2_STEPS[recipe] if config.stage2_share is None else config.stage2_share
        config = fill(config, stage2_start_step=steps - round(steps * share))
    else:
        config = fill(config, minutes=MINUTES)
    config = fill(config, sharding_strategy="ddp", tp_size=ranks_per_node, validation_share=0.02, optimizer="muon")
    if config.engine in ("vllm", "sglang"):  # they serve on a GPU, wherever the drafter was trained
        config = fill(config, draft_vocab_size=DEVICE_DEFAULTS["cuda"]["draft_vocab_size"])
    defaults = DEVICE_DEFAULTS[device_type]
    config = fill(config, **defaults, global_batch_size=(config.batch_size or defaults["batch_size"]) * world_size)
    resolved = narrowed(config, Resolved)
    if resolved.global_batch_size % world_size:
        fitting = [
            str(size) for size in range(1, resolved.global_batch_size + 1) if resolved.global_batch_size % size == 0
        ]
        raise UserError(
            f"A global batch of {resolved.global_batch_size} rows cannot be shared by {world_size} ranks. Run on "
            f"{', '.join(fitting)} ranks, or give a --global_batch_size that is a multiple of {world_size}."
        )
    return resolved if resolved.sharding_strategy == "tp" else replace(resolved, tp_size=1)


def _recipe(config: TrainConfig) -> str:
    """fms-fsdp's scripts give a step count, train a new MLP, and name no engine."""
    is_its_job = config.num_steps and config.family == "mlp" and not config.engine
    is_of_any_family = config.init_from and not config.drafter
    return config.recipe or ("fms_fsdp" if is_its_job and not is_of_any_family else "tuned")


def recipe_values(config: TrainConfig) -> dict[str, Any]:
    """fms-fsdp's defaults, for the settings that are unset and where that recipe is in force."""
    if _recipe(config) != "fms_fsdp":
        return {}
    values = {field.name: field.metadata["recipe"] for field in fields(config) if "recipe" in field.metadata}
    values |= FAMILIES[config.family].recipe
    if config.init_from:  # which brings its own shape
        values = {name: x for name, x in values.items() if name not in DrafterSettings.__annotations__}
    if (config.num_steps or 0) < RECIPE_STEPS or config.stage2_share is not None:  # a shorter run keeps the share
        del values["stage2_start_step"]
    return {name: value for name, value in values.items() if getattr(config, name) is None}
