"""Refusing a run that will not fit, before its weights load."""

from fms_fsdp.backends import backend_of
from fms_fsdp.backends.devices import host_memory, usable_memory
from fms_fsdp.errors import UserError
from fms_fsdp.mesh import World
from speculator.drafters.interface import Drafter
from speculator.settings.train import TrainConfig
from speculator.training.plan.estimate import (
    ANSWERS,
    BASE,
    CHECKPOINT,
    CORPUS,
    DRAFTER,
    LIBRARIES,
    STAGES,
    START,
    Estimate,
)

SMALLER_DRAFTER = (
    "Lower --speculator_width (of a new drafter) or --draft_vocab_size, or divide it over the ranks by "
    "--speculator_sharding"
)
CURES = {
    LIBRARIES: "Start fewer ranks, or give the job more memory",
    BASE: "Divide it over more ranks with --sharding_strategy=tp or fsdp, use --base_dtype=bf16, or take"
    " its hidden states from a server (see `speculator vllm`)",
    DRAFTER: SMALLER_DRAFTER,
    CHECKPOINT: SMALLER_DRAFTER,
    START: SMALLER_DRAFTER,
    CORPUS: "Lower --generation_batch_size or --answer_length",
    ANSWERS: "Lower --answer_length",
    STAGES[1]: "Lower --batch_size (--global_batch_size keeps a step's size) or --seq_length",
    STAGES[2]: "Lower --stage2_batch_size or --stage2_seq_length",
}


def needs_blocks(config: TrainConfig) -> bool:
    """Whether the settings alone show that the base model will run here. A server or stored states may spare that."""
    if config.stage2_start_step is None:
        stage1_alone = config.stage2_share == 0
    else:
        stage1_alone = config.stage2_start_step >= (config.num_steps or float("inf"))
    replay_alone = config.data_path and stage1_alone
    return not config.server and (config.regenerate or config.evaluate or not replay_alone)


def check_memory(
    config: TrainConfig, world: World, blocks: bool | None = None, start: Drafter | None = None
) -> Estimate:
    """All ranks call this together: first of all, once a `start` has been read, and if `blocks` load unforeseen."""
    capacity = min(world.gather(usable_memory(world.device, world.ranks_per_node)))
    estimate = Estimate(config, world, capacity, needs_blocks(config) if blocks is None else blocks, start)
    if config.check_memory and (problem := shortage(estimate, min(world.gather(host_memory())))):
        raise UserError(f"{problem} `speculator plan` shows what takes the room; --check_memory=false tries anyway.")
    return estimate


def shortage(estimate: Estimate, host: float) -> str:
    """Why the run does not fit, or nothing if it does. `host` is a node's memory."""
    config, held = estimate.config, estimate.held()
    if estimate.backend.has_own_memory and estimate.loading_on_node > host:
        cure = "Give the job more" if config.low_cpu_fsdp else "With --low_cpu_fsdp only the first rank loads it"
        return (
            f"There is too little host memory: loading the model takes about {estimate.loading_on_node / 1e9:,.0f} "
            f"GB on a node, which has {host / 1e9:,.0f}. {cure}."
        )
    parts = {name: held[name] for name in (LIBRARIES, BASE)}
    if (needed := sum(parts.values())) <= estimate.capacity and estimate.knows_drafter:
        phase, needed = max(estimate.totals().items(), key=lambda item: item[1])
        parts = {DRAFTER: held[DRAFTER], phase: estimate.phases()[phase]}
    if needed <= estimate.capacity:
        return ""
    largest, place = (
        max(parts, key=parts.__getitem__),
        "GPU memory" if backend_of(estimate.device).has_own_memory else "memory",
    )
    what = f"the {largest}" if largest in held else f"the work {largest}"
    return (
        f"There is too little {place}: a rank needs about {needed / 1e9:,.1f} GB and may use "
        f"{estimate.capacity / 1e9:,.1f}. Of that, {parts[largest] / 1e9:,.1f} GB is for {what}. {CURES[largest]}."
    )
