"""`speculator train`: train a speculator, export it, measure it and write its report."""

import logging
import shlex
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from fms_fsdp.backends.devices import release_memory
from fms_fsdp.base.generation import Request, Turn
from fms_fsdp.base.models.description import BaseDescription
from fms_fsdp.base.models.interface import BaseModel
from fms_fsdp.data.chat.template import Template
from fms_fsdp.data.prepare.preparation import check_source
from fms_fsdp.data.prompts import Prompt
from fms_fsdp.errors import UserError
from fms_fsdp.folders import keep_if_changed, read_json, write_json
from fms_fsdp.mesh import DTYPES, World, join_world
from fms_fsdp.trackers import check_tracker
from speculator.commands.export import print_command
from speculator.commands.in_engine import choose, tuning_of
from speculator.commands.opening import (
    check_base,
    choose_runner,
    describe_base,
    for_decoding,
    open_base,
    open_server,
    open_tokenizer,
)
from speculator.commands.tune import measure, record, show
from speculator.drafters import family_of
from speculator.drafters.stored import Speculator, read_speculator
from speculator.engines.support import ENGINES
from speculator.evaluation.closing import evaluate_run
from speculator.evaluation.engine_sections import forecast_section
from speculator.evaluation.html_report import Run, is_report, write_report
from speculator.evaluation.sections import summary
from speculator.evaluation.stored_figures import Forecast, is_evaluation
from speculator.export import export as export_speculator
from speculator.export import is_export
from speculator.export.card import update_card
from speculator.server.completions import Server
from speculator.settings.commands import TuneConfig
from speculator.settings.train import TrainConfig
from speculator.storage.run_folder import RunFolder
from speculator.training.plan.drafter_flags import for_engine
from speculator.training.plan.estimate import Estimate
from speculator.training.plan.forecast import Rates
from speculator.training.plan.memory_check import check_memory, needs_blocks
from speculator.training.plan.recipes import with_defaults
from speculator.training.plan.resume import has_begun
from speculator.training.plan.run_plan import Plan
from speculator.training.run import train_speculator
from speculator.training.traces.runner import LocalRunner, Runner

log = logging.getLogger(__name__)
SMOKE_PROMPTS = {"chat": "Give me three tips for making a good chicken soup.", "code": "def bubble_sort(items):\n"}
SMOKE_TOKENS = 100


def train(config: TrainConfig) -> RunFolder:
    check_tracker(config.tracker)
    if config.data_path and not config.use_dummy_dataset:
        check_source(config)
    reasons = Template(open_tokenizer(config)).reasons  # a wrong name or template leaves no folder
    given, config = config, for_engine(config)
    check_base(config)
    tuning = tuning_of(config)
    with open_server(config) as server, join_world(config.device) as world:
        if world.size > world.ranks_per_node and not config.asks_for_engine:
            tuning = None  # whole nodes would stand idle for it
        blocks, forecast = not server.extracts if server else None, None
        if config.engine and not world.any(has_begun(RunFolder.of(config))):
            config, forecast = _chosen(given, config, tuning, world, reasons, blocks)
        with (folder := RunFolder.of(config)).claimed(world):
            plan = Plan(config, folder, world, reasons)
            with folder.noting_failure():
                estimate = check_memory(plan.config, world, blocks)
            if world.leader:
                keep_if_changed(folder.evaluation, is_evaluation)
                keep_if_changed(folder.report, is_report)
                if forecast:
                    log.info("\n%s\n", forecast_section(forecast))
                    write_json(folder.forecast, forecast.model_dump())
            world.barrier()
            export = _train(config, plan, server, estimate)
    if world.leader:
        with folder.claimed(World()):  # the other ranks have left, and their devices are free for the engine
            _close(config, folder, export, tuning)
    return folder


def _chosen(
    given: TrainConfig, usual: TrainConfig, tuning: TuneConfig | None, world: World, reasons: bool, blocks: bool | None
) -> tuple[TrainConfig, Forecast | None]:
    """Timing the engine takes minutes, so a folder or a memory that will not do is refused first."""
    with (folder := RunFolder.of(usual)).claimed(world):
        estimate = check_memory(with_defaults(usual, world, reasons), world, blocks)
        rates = Rates.of(world.device, estimate.compute_dtype)
        chosen = choose(given, tuning, estimate, rates, folder.path) if world.leader else (usual, None)
        config, forecast = world.from_leader(chosen)
        if world.leader and RunFolder.of(config).path != folder.path:
            folder.remove_if_unused()
    return config, forecast


def _train(config: TrainConfig, plan: Plan, server: Server | None, estimate: Estimate) -> Path | None:
    """Train, export and evaluate. Returns the export, on the first rank."""
    world, folder = plan.world, plan.folder
    extracting = bool(server and server.extracts)  # then no block of the model is ever loaded
    base = describe_base(plan.config, world)
    load: Callable[[], BaseModel] = cache(partial(_load_model, plan.config, base, world))
    runner = choose_runner(config, server, load, world, base)
    if config.smoke_test not in (None, "none"):
        if extracting:
            _smoke_test(base, str(config.smoke_test), runner)
        else:
            load()
    speculator = train_speculator(base, runner, plan, estimate)
    export = _export(config.engine, config, folder) if config.engine and world.leader else None
    world.barrier()
    evaluate = partial(evaluate_run, max_prompts=config.eval_prompts, max_new_tokens=config.eval_tokens)
    if config.evaluate and extracting:
        evaluate(base, speculator, folder, world, timed=False, served=runner.generate)
    elif config.evaluate:
        del runner
        exact = for_decoding(plan.config, world)
        if exact.base_dtype and DTYPES[exact.base_dtype] != base.embedding.dtype:
            load = partial(open_base, exact, world)  # which frees the model that training used
        # Our own decoder's speed says nothing about an engine's.
        evaluate(load(), speculator, folder, world, timed=not config.engine)
    return export


def _export(engine: str, config: TrainConfig, folder: RunFolder) -> Path:
    speculator = _written(config, folder)
    output = folder.path / ENGINES[engine][family_of(speculator.drafter)]
    keep_if_changed(output, is_export)
    export_speculator(speculator, output.name, output)
    log.info("The export is in %s.", output)
    return output


def _written(config: TrainConfig, folder: RunFolder) -> Speculator:
    return replace(read_speculator(folder.speculator), trust_remote_code=config.trust_remote_code)


def _close(config: TrainConfig, folder: RunFolder, export: Path | None, tuning: TuneConfig | None) -> None:
    """The report and the card are written before the engine is tried, and again with its result."""
    write_report([Run.read(folder.path)], folder.report)
    if export and config.evaluate:
        update_card(_written(config, folder), export.name, export)
    result = None
    if tuning:
        release_memory()
        try:
            result = measure(replace(tuning, model_path=None, speculator_path=str(folder.path)), export)
        except UserError as error:
            log.warning("The drafter is trained and exported, but could not be measured in the engine. %s", error)
        else:
            record(result, folder, config.trust_remote_code)
            show(result)
    if config.evaluate:
        print(summary(read_json(folder.evaluation)))
    log.info("The speculator is in %s, and the report in %s.", folder.speculator, folder.report)
    if result:
        log.info("The fastest way to serve it here, at %.2f times the plain server's speed:", result.speedup)
        print(shlex.join(result.command))
    elif export:
        print_command(_written(config, folder), export.name, export, config.engine, folder.path)


def _load_model(config: TrainConfig, base: BaseDescription, world: World) -> BaseModel:
    if not (needs_blocks(config) or config.server):  # it had looked like a pure replay
        check_memory(config, world, blocks=True)
    model = open_base(config, world)
    model.share_weights(base)
    if config.smoke_test != "none":
        _smoke_test(model, config.smoke_test or "chat", LocalRunner(lambda: model))
    return model


def _smoke_test(base: BaseDescription, kind: str, runner: Runner) -> None:
    prompt = Prompt.from_text(SMOKE_PROMPTS[kind]).tokens(base.tokenizer, raw=kind == "code")
    turn = Turn(prompt, min(SMOKE_TOKENS, base.context_length - len(prompt)), temperature=0)
    trace = runner.generate([Request([turn], [0])], (), top_k=1)
    answer = base.tokenizer.decode(trace.tokens[trace.mask].tolist(), skip_special_tokens=True)
    log.info("Smoke test: %s\n%s\n", SMOKE_PROMPTS[kind], answer)
