"""`speculator plan`: estimate what a run needs."""

import torch

from fms_fsdp.backends import backend_of
from fms_fsdp.backends.devices import usable_memory
from fms_fsdp.data.chat.template import Template
from fms_fsdp.errors import UserError
from fms_fsdp.mesh import World
from speculator.commands.in_engine import forecast_for, tuning_of
from speculator.commands.opening import check_base, open_tokenizer
from speculator.evaluation.engine_sections import forecast_section
from speculator.settings.commands import PlanConfig
from speculator.training.plan.drafter_flags import for_engine
from speculator.training.plan.estimate import Estimate
from speculator.training.plan.memory_check import shortage
from speculator.training.plan.recipes import with_defaults

# Of the GPUs that are planned for from a machine with none.
GPUS_PER_NODE, GPU_BYTES = 8, 80e9


def plan(config: PlanConfig) -> None:
    config = for_engine(config)
    check_base(config)
    run = estimate_for(config)
    settings, world, place = run.config, run.world, backend_of(run.device).label
    memory = run.held() | run.phases() | {"peak": run.peak(), "usable": run.capacity}
    if settings.server:
        text_alone = Estimate(settings, world, run.capacity)
        memory["peak, if the server gives no hidden states"] = text_alone.peak()
    sections = {
        f"Mesh: {world.size} {place} ranks, {world.ranks_per_node} on a node": {
            f"base model, {settings.sharding_strategy}": f"{run.parameters / 1e6:,.0f} million parameters in "
            f"{str(run.dtype).removeprefix('torch.')}; {_mesh(world.size, run.sharing)}",
            f"{settings.family} drafter, {settings.speculator_sharding}": f"{run.trained / 1e6:,.1f} million "
            f"parameters; {_mesh(world.size, run.shards)}",
        },
        f"{place} memory of a rank": _in_gb(memory),
        "Host memory of a rank": _in_gb(run.on_host()),
        "Sent by a rank in a step": _in_gb(run.traffic()),
        "Tokens": _tokens(run),
    }
    print(f"Estimates for {settings.model_path}, from its config and a sample of the data.")
    for title, rows in sections.items():
        print("", title, *(f"  {name:44}{value}" for name, value in rows.items()), sep="\n")
    if problem := shortage(run):
        print(f"\n`speculator train` would refuse this run. {problem}")
    if (tuning := tuning_of(config)) and (forecast := forecast_for(config, tuning, world)):
        print(f"\n{forecast_section(forecast)}")


def estimate_for(config: PlanConfig) -> Estimate:
    size, has_gpu = config.world_size or config.nproc, torch.cuda.is_available()
    on_gpu = config.device == "cuda" or (config.device == "auto" and has_gpu)
    per_node = min(config.nproc if config.nproc > 1 else GPUS_PER_NODE if on_gpu else size, size)
    if size % per_node:
        raise UserError(f"{size} ranks do not fill nodes of {per_node}. Give the ranks of one node as --nproc.")
    device = torch.device("cuda" if on_gpu else "cpu")
    capacity = GPU_BYTES if on_gpu and not has_gpu else usable_memory(device, per_node)
    world = World(device, size=size, ranks_per_node=per_node)
    return Estimate(with_defaults(config, world, _reasons(config)), world, capacity, not config.server)


def _reasons(config: PlanConfig) -> bool:
    try:
        return Template(open_tokenizer(config)).reasons
    except UserError:
        if config.chat_template or config.chat_template_kwargs:
            raise
        return False  # a model's config is enough for a plan


def _tokens(run: Estimate) -> dict[str, str]:
    each, steps = run.tokens(), run.steps
    lines = {f"a step of stage {stage}, at most": f"{tokens:,}" for stage, tokens in each.items()}
    lines |= {"a prompt of stage 2, at most": f"{run.longest_prompt:,}"} if 2 in each else {}
    if not steps:
        return lines | {"steps": f"as many as fit in {run.config.minutes:g} minutes, timed when the run starts"}
    total = sum(tokens * steps[stage] for stage, tokens in each.items())
    return lines | {f"all {steps[1]:,} + {steps[2]:,} steps": f"{total:,}"}


def _mesh(world_size: int, sharing: int) -> str:
    return f"copies x shards = {world_size // sharing} x {sharing}"


def _in_gb(sizes: dict[str, float]) -> dict[str, str]:
    return {name: f"{size / 1e9:,.2f} GB" for name, size in sizes.items()}
