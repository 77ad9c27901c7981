"""`speculator plan`: estimate what a run needs."""

from dataclasses import replace

import torch

from fms_fsdp.backends import backend_of
from fms_fsdp.backends.devices import host_memory, usable_memory
from fms_fsdp.data.chat.template import Template
from fms_fsdp.errors import UserError
from fms_fsdp.mesh import World
from speculator.commands.in_engine import choose, tuning_of
from speculator.commands.opening import check_base, describe_base, open_tokenizer
from speculator.drafters import family_of
from speculator.evaluation.engine_sections import forecast_section
from speculator.settings.commands import PlanConfig
from speculator.storage.run_folder import RunFolder
from speculator.training.plan.drafter_flags import for_engine
from speculator.training.plan.estimate import Estimate
from speculator.training.plan.forecast import H200, Forecast, Rates
from speculator.training.plan.memory_check import shortage
from speculator.training.plan.recipes import with_defaults
from speculator.training.plan.rehearsal import Account, Rehearsal
from speculator.training.plan.room import Room, free_disk
from speculator.training.start import choose_start

# Of the GPUs that are planned for from a machine with none.
GPUS_PER_NODE, GPU_BYTES, HOST_BYTES, DISK_BYTES = 8, 80e9, 128e9, 1e12


def plan(config: PlanConfig) -> None:
    given, config, forecast = config, for_engine(config), None
    check_base(config)
    run = estimate_for(config)
    if config.engine:
        chosen, forecast = choose(given, tuning_of(config), run, _rates(run))
        run = run if chosen == config else estimate_for(chosen)
    settings, world, place = run.config, run.world, backend_of(run.device).label
    memory = run.held() | run.phases() | {"peak": run.peak(), "usable": run.capacity}
    if settings.server:
        text_alone = Estimate(settings, world, run.capacity, start=run.drafter)
        memory["peak, if the server gives no hidden states"] = text_alone.peak()
    rates = "the measured rates of an H200" if _is_elsewhere(run) else "the speed of a matmul here"
    sections = {
        f"Mesh: {world.size} {place} ranks, {world.ranks_per_node} on a node": {
            f"base model, {settings.sharding_strategy}": f"{run.parameters / 1e6:,.0f} million parameters in "
            f"{str(run.dtype).removeprefix('torch.')}; {_mesh(world.size, run.sharing)}",
            f"{family_of(run.drafter)} drafter, {settings.speculator_sharding}": f"{run.trained / 1e6:,.1f} million "
            f"parameters; {_mesh(world.size, run.shards)}",
        },
        f"{place} memory of a rank": _in_gb(memory),
        "Host memory of a rank": _in_gb(run.on_host()),
        "Sent by a rank in a step": _in_gb(run.traffic()),
        "Tokens": _tokens(run),
        f"The run, at {rates}": _account(account_for(run)),
    }
    print(f"Estimates for {settings.model_path}, from its config and a sample of the data.")
    for title, rows in sections.items():
        print("", title, *(f"  {name:44}{value}" for name, value in rows.items()), sep="\n")
    if problem := shortage(run, _host(run) * world.ranks_per_node):
        print(f"\n`speculator train` would refuse this run. {problem}")
    if forecast:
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
    settings, start = with_defaults(config, world, _reasons(config)), None
    if config.init_from or config.ckpt_load_path:  # which may borrow the model's embedding and LM head
        base = describe_base(replace(settings, sharding_strategy="ddp", tp_size=1), World())
        start = choose_start(base, settings, config).blank()
    return Estimate(settings, world, capacity, not config.server, start)


def account_for(run: Estimate) -> Account:
    config = run.config
    if _is_elsewhere(run):
        return Rehearsal(Forecast(run, run.drafter, _rates(run)), Room.beside(run, DISK_BYTES, HOST_BYTES)).play()
    may_round = config.corpus_int8 is not False and not config.num_steps
    in_8_bits = bool(config.corpus_int8) or (may_round and run.backend.has_int8(torch.empty(0, run.model.hidden_size)))
    forecast = Forecast(run, run.drafter, _rates(run), in_8_bits)
    return Rehearsal(forecast, Room.beside(run, free_disk(RunFolder.of(config).corpus), _host(run))).play()


def _rates(run: Estimate) -> Rates:
    return H200 if _is_elsewhere(run) else Rates.of(run.device, run.compute_dtype)


def _is_elsewhere(run: Estimate) -> bool:
    return run.backend.has_own_memory and not torch.cuda.is_available()


def _host(run: Estimate) -> float:
    return HOST_BYTES if _is_elsewhere(run) else host_memory(run.world.ranks_per_node)


def _account(account: Account) -> dict[str, str]:
    places = " and ".join(f"{size / 1e9:,.1f} GB {place}" for place, size in account.buffer_bytes.items())
    text = {
        "tokens of text": f"{account.tokens:,}",
        "of those, never trained on": f"{account.thrown_away:,.0f}",
        "epochs over any of them, at most": f"{account.epochs:.1f}",
        "rounds": f"{account.rounds:,}",
        "buffer": f"{account.buffer_tokens:,.0f} tokens: {places}" if places else "none",
    }
    minutes = zip(("for the text", "of stage 1", "of stage 2"), account.seconds.values())
    return (
        (text if account.rounds else {})
        | {f"steps of stage {stage}": f"{steps:,}" for stage, steps in account.steps.items()}
        | {f"minutes {part}": f"{seconds / 60:,.1f}" for part, seconds in minutes}
        | {"minutes in all": f"{account.minutes:,.1f}"}
    )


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
        return lines
    total = sum(tokens * steps[stage] for stage, tokens in each.items())
    return lines | {f"all {steps[1]:,} + {steps[2]:,} steps": f"{total:,}"}


def _mesh(world_size: int, sharing: int) -> str:
    return f"copies x shards = {world_size // sharing} x {sharing}"


def _in_gb(sizes: dict[str, float]) -> dict[str, str]:
    return {name: f"{size / 1e9:,.2f} GB" for name, size in sizes.items()}
