"""`speculator train`: train a speculator, export it, measure it and write its report."""

import logging
import shlex
from dataclasses import replace
from functools import partial

from fms_fsdp.backends.devices import release_memory
from fms_fsdp.data.chat.template import Template
from fms_fsdp.data.prepare.preparation import check_source
from fms_fsdp.errors import NotBetter, UserError
from fms_fsdp.folders import keep_if_changed, read_json, write_json
from fms_fsdp.mesh import World, join_world
from fms_fsdp.trackers import check_tracker
from speculator.commands.export import print_command
from speculator.commands.in_engine import choose, tuning_of
from speculator.commands.job import Job
from speculator.commands.opening import check_base, open_server, open_tokenizer
from speculator.commands.served import export_path, served_by, write_export
from speculator.commands.tune import measure, record, show
from speculator.commands.update import is_updated, update
from speculator.evaluation.closing import FEW_PROMPTS, record_evaluation
from speculator.evaluation.comparison import FEWEST, HELD_OUT
from speculator.evaluation.engine_sections import forecast_section
from speculator.evaluation.html_report import Run, is_report, write_report
from speculator.evaluation.sections import summary
from speculator.evaluation.stored_figures import Forecast, is_evaluation
from speculator.export.card import update_card
from speculator.server.completions import Server
from speculator.settings.commands import TuneConfig
from speculator.settings.train import TrainConfig
from speculator.storage.run_folder import RunFolder
from speculator.storage.updates import Ending
from speculator.training.corpus.examples import Examples
from speculator.training.plan.drafter_flags import for_engine
from speculator.training.plan.estimate import Estimate
from speculator.training.plan.forecast import Rates
from speculator.training.plan.memory_check import check_memory
from speculator.training.plan.recipes import with_defaults
from speculator.training.plan.resume import has_begun
from speculator.training.plan.run_plan import Plan
from speculator.training.run import train_speculator
from speculator.training.start import trained_start
from speculator.training.traces.held_out import count_prompts

log = logging.getLogger(__name__)


def train(config: TrainConfig) -> RunFolder:
    check_tracker(config.tracker)
    if config.data_path and not config.use_dummy_dataset:
        check_source(config)
    Examples.read(config)
    reasons = Template(open_tokenizer(config)).reasons  # a wrong name or template leaves no folder
    given, config = config, for_engine(config)
    check_base(config)
    tuning = tuning_of(config)
    with open_server(config) as server, join_world(config.device) as world:
        if world.size > world.ranks_per_node and not config.asks_for_engine:
            tuning = None  # whole nodes would stand idle for it
        blocks, forecast, verdict = not server.extracts if server else None, None, None
        if config.engine and not world.any(has_begun(RunFolder.of(config))):
            config, forecast = _chosen(given, config, tuning, world, reasons, blocks)
        with (folder := RunFolder.of(config)).claimed(world):
            if world.on_leader(lambda: is_updated(config, folder)):
                # Its machine may be serving, so no engine is started unasked.
                tuning = tuning if config.asks_for_engine else None
                ending = update(config, folder, server, world, reasons)
                verdict = _verdict(ending, config, folder) if world.leader else None
            else:
                plan = Plan(config, folder, world, reasons)
                with folder.noting_failure():
                    estimate = check_memory(plan.config, world, blocks)
                if world.leader:
                    _begin(folder, forecast)
                world.barrier()
                _train(plan, server, estimate)
    if verdict:
        raise NotBetter(f"{verdict} The served drafter stays.")
    if world.leader:
        with folder.claimed(World()):  # the other ranks have left, and their devices are free for the engine
            _close(config, folder, tuning)
    return folder


def _begin(folder: RunFolder, forecast: Forecast | None) -> None:
    keep_if_changed(folder.evaluation, is_evaluation)
    keep_if_changed(folder.report, is_report)
    if forecast:
        log.info("\n%s\n", forecast_section(forecast))
        write_json(folder.forecast, forecast.model_dump())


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


def _train(plan: Plan, server: Server | None, estimate: Estimate) -> None:
    """Train, export and evaluate."""
    config, world, folder = plan.config, plan.world, plan.folder
    job = Job(config, server, world)
    speculator = train_speculator(job.base, job.runner, plan, estimate)
    if config.engine and world.leader:
        served = served_by(folder, config.trust_remote_code)
        write_export(served, export := export_path(folder, served, config.engine))
        log.info("The export is in %s.", export)
    world.barrier()
    if config.evaluate:
        start = trained_start(job.base, config, speculator.drafter)
        held_out = plan.held_out if len(plan.held_out) >= FEWEST else []
        # Our own decoder's speed says nothing about an engine's.
        result = job.measure(speculator.drafter, start, {HELD_OUT: held_out}, timed=not config.engine)
        if world.leader and result:
            record_evaluation(result, speculator, folder)


def _verdict(ending: Ending | None, config: TrainConfig, folder: RunFolder) -> str | None:
    """Why an update leaves the served drafter as it is, if it does."""
    if ending is None:
        return f"{config.data_path} has nothing new."
    keep_if_changed(folder.report, is_report)
    if ending.outcome != "served":
        write_report([Run.read(folder.path)], folder.report)
        return ending.reason
    log.info("%s The new drafter is in place, and the one before is in %s.", ending.reason, folder.previous.path)
    return None


def _close(config: TrainConfig, folder: RunFolder, tuning: TuneConfig | None) -> None:
    """The report and the card are written before the engine is tried, and again with its result."""
    write_report([Run.read(folder.path)], folder.report)
    served = partial(served_by, folder, config.trust_remote_code)
    export = export_path(folder, served(), config.engine) if config.engine else None
    if export and config.evaluate:
        update_card(served(), export.name, export)
    result = None
    if tuning:
        release_memory()
        prompts = str(folder.held_out) if count_prompts(folder.held_out) >= FEW_PROMPTS else None
        try:
            result = measure(
                replace(tuning, model_path=None, speculator_path=str(folder.path), prompts=prompts), export
            )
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
        print_command(served(), export.name, export, config.engine, folder.path)
