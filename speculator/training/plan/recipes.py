"""The values that unset settings take from the recipe, the device and the ranks."""

from dataclasses import fields, replace
from typing import Any

from fms_fsdp.backends import backend_of
from fms_fsdp.errors import UserError
from fms_fsdp.mesh import World
from speculator.drafters import BLOCK_DRAFTERS
from speculator.settings.drafter import DrafterSettings
from speculator.settings.train import MINUTES, TrainConfig
from speculator.training.corpus.prompts import REASONING_FACTOR

FMS_FSDP_STEPS = 21_000  # of its script
# Stage 2's share of --num_steps.
STAGE2_STEPS = {"fms_fsdp": 6_000 / FMS_FSDP_STEPS, "tuned": 0.02}
FEWEST_MUON_ROWS = 64
# The usual share of a short run's corpus is too little to tell trained weights from their start.
HELD_OUT, HELD_OUT_TO_JUDGE = 0.02, 0.06
# Small steps suit a device that is as quick for each token on few as on many. Others need large ones to be kept busy.
SMALL_STEPS = {
    "seq_length": 1024,
    "batch_size": 1,
    "draft_vocab_size": 8192,
    "answer_length": 192,
    "generation_batch_size": 512,
    "stage2_batch_size": 16,
    "stage2_prompt_length": 16,
    "stage2_seq_length": 32,
}
# In minutes on a CPU, a new drafter gains more from further steps than from its size or its later draft positions. Rows
# of the user's data stay long, since each reads its shared prompts again.
FEW_UNITS, UNROLL_INTERVAL, SHORT_ROW = 1024, 3, 512
LARGE_STEPS = {
    "seq_length": 2048,
    "batch_size": 4,
    "draft_vocab_size": 32000,
    "answer_length": 512,
    "generation_batch_size": 2048,
    "stage2_batch_size": 96,
    "stage2_prompt_length": 64,
    "stage2_seq_length": 128,
}


def fill(config: TrainConfig, **values: Any) -> TrainConfig:
    """The config, with these values for the settings that are still unset."""
    return replace(config, **{name: value for name, value in values.items() if getattr(config, name) is None})


def with_defaults(config: TrainConfig, world: World, reasons: bool = False) -> TrainConfig:
    """Resolve all that needs no timing and no drafter. A model that `reasons` before it answers needs room for both."""
    config = fill(config, **recipe_values(config), recipe=_recipe(config))
    held_out = HELD_OUT_TO_JUDGE if config.init_from and not config.data_path else HELD_OUT
    config = fill(config, sharding_strategy="ddp", validation_share=held_out, optimizer="muon")
    if steps := config.num_steps:
        share = STAGE2_STEPS[config.recipe] if config.stage2_share is None else config.stage2_share
        config = fill(config, stage2_start_step=steps - round(steps * share))
    else:
        config = fill(config, minutes=MINUTES)
    if config.engine in ("vllm", "sglang"):  # they serve on a GPU, wherever the drafter was trained
        config = fill(config, draft_vocab_size=LARGE_STEPS["draft_vocab_size"])

    is_compute_bound = backend_of(world.device).is_compute_bound
    if (
        is_compute_bound
        and config.family in ("eagle3", *BLOCK_DRAFTERS)
        and config.recipe == "tuned"
        and not (config.init_from or config.ckpt_load_path)
    ):
        config = fill(config, speculator_units=FEW_UNITS, unroll_interval=None if config.num_steps else UNROLL_INTERVAL)
        config = config if config.num_steps or config.data_path else fill(config, seq_length=SHORT_ROW)
    sizes = SMALL_STEPS if is_compute_bound else LARGE_STEPS
    config = fill(config, **sizes | {"answer_length": sizes["answer_length"] * (REASONING_FACTOR if reasons else 1)})
    config = fill(
        config,
        unroll_interval=1,
        global_batch_size=config.batch_size * world.size,
        # There a large LM head would cost several times the rest of the drafter.
        sampled_softmax=is_compute_bound and config.recipe == "tuned" and config.loss in ("ce", "kl"),
        muon_blocks=config.optimizer == "muon",
    )
    if (rows := config.global_batch_size) % world.size:
        fitting = ", ".join(str(size) for size in range(1, rows + 1) if rows % size == 0)
        raise UserError(
            f"A global batch of {rows} rows cannot be shared by {world.size} ranks. Run on {fitting} ranks, or give a "
            f"--global_batch_size that is a multiple of {world.size}."
        )
    return replace(config, tp_size=(config.tp_size or world.ranks_per_node) if config.sharding_strategy == "tp" else 1)


def muon_rows(config: TrainConfig) -> int | None:
    """The rows of a block. Muon then takes about a tenth of a step's arithmetic, at any width."""
    return max(config.batch_size * config.seq_length // 8, FEWEST_MUON_ROWS) if config.muon_blocks else None


def _recipe(config: TrainConfig) -> str:
    """fms-fsdp's scripts give a step count, train a new MLP, and name no engine."""
    is_its_job = config.num_steps and config.family == "mlp" and not config.engine
    is_of_any_family = config.init_from and not config.drafter
    return config.recipe or ("fms_fsdp" if is_its_job and not is_of_any_family else "tuned")


def recipe_values(config: TrainConfig) -> dict[str, Any]:
    """fms-fsdp's defaults, for the settings that are unset and where that recipe is in force."""
    if _recipe(config) != "fms_fsdp":
        return {}
    values = {
        setting.name: setting.metadata["fms_fsdp"] for setting in fields(config) if "fms_fsdp" in setting.metadata
    }
    if config.family != "mlp":
        del values["speculator_width"]
    if config.init_from:  # which brings its own shape
        values = {name: x for name, x in values.items() if name not in DrafterSettings.__annotations__}
    if (config.num_steps or 0) < FMS_FSDP_STEPS or config.stage2_share is not None:  # a shorter run keeps the share
        del values["stage2_start_step"]
    return {name: value for name, value in values.items() if getattr(config, name) is None}
