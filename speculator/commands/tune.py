"""`speculator tune`: find the fastest way to serve a model in an engine, on this machine."""

import logging
import shlex
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path

from fms_fsdp.data.prompts import read_prompts
from fms_fsdp.folders import keep_if_changed, write_json
from fms_fsdp.mesh import World
from speculator.commands.outputs import output_file
from speculator.drafters import family_of
from speculator.drafters.model_card import TUNED
from speculator.drafters.stored import read_speculator, write_speculator
from speculator.engines.support import ENGINES
from speculator.evaluation.engine_sections import tuning_outcome, tuning_section
from speculator.evaluation.html_report import Run, is_report, write_report
from speculator.evaluation.measure import BUILT_IN_PROMPTS
from speculator.evaluation.stored_figures import Tuning, is_tuning
from speculator.export import is_export
from speculator.export.card import update_card
from speculator.settings.commands import TuneConfig
from speculator.storage.plan_file import read_plan
from speculator.storage.run_folder import RunFolder
from speculator.tuning.setup import OURS, Setup
from speculator.tuning.tuner import Tuner, rounds_of

log = logging.getLogger(__name__)


def tune(config: TuneConfig) -> None:
    output = output_file(config.output, is_tuning) if config.output else None
    run = None if output else _finished_run(config.speculator_path)
    with run.claimed(World(), "--output and --work_path") if run else nullcontext():
        result = measure(config)
        show(result)
        print(shlex.join(result.command), flush=True)
        if output:
            write_json(output, result.model_dump())
        elif run:
            record(result, run, config.trust_remote_code)


def measure(config: TuneConfig, export: Path | None = None) -> Tuning:
    """`export` is that of the speculator, if it has just been written."""
    prompts = read_prompts(
        config.prompts or str(BUILT_IN_PROMPTS), config.col_name, config.max_prompts, config.fetch_images
    )
    rounds, setup = rounds_of(prompts, config.concurrency), Setup(config)
    candidates = setup.candidates(export)
    return Tuner(setup.deployment(), rounds, config.minutes).tune(candidates, setup.title)


def show(result: Tuning) -> None:
    log.info("\n%s\n\n%s\n", tuning_outcome(result), tuning_section(result))


def record(result: Tuning, run: RunFolder, trust_remote_code: bool) -> None:
    """In the run's tune.json, its cards and its report."""
    keep_if_changed(run.tuning, is_tuning)
    write_json(run.tuning, result.model_dump())
    own = [trial for trial in result.trials if trial.candidate == OURS and trial.draft and not trial.failure]
    best = max(own, key=lambda trial: trial.speedup or 0, default=None)
    settings = asdict(best.draft) if best and best.draft else {}
    settings = {name: value for name, value in settings.items() if name not in ("method", "path")}
    speculator = replace(read_speculator(run.speculator), trust_remote_code=trust_remote_code)
    outcome = tuning_outcome(result)
    if best and best != result.best:
        outcome += f" This speculator itself ran at {best.speedup:.2f} times that server's speed, in its best trial."
    speculator.figures[TUNED] = {"engine": result.engine, "outcome": outcome, "settings": settings}
    write_speculator(speculator, run.speculator)
    format = ENGINES[result.engine][family_of(speculator.drafter)]
    # `train --engine` keeps that export up with the weights. Any other may be of earlier ones.
    if read_plan(run).settings.get("engine") == result.engine and is_export(run.path / format):
        update_card(speculator, format, run.path / format)
    keep_if_changed(run.report, is_report)
    write_report([Run.read(run.path)], run.report)


def _finished_run(name: str | None) -> RunFolder | None:
    run = RunFolder(Path(name).expanduser()) if name else None
    return run if run and run.speculator.is_dir() and run.plan.exists() and read_plan(run).finished else None
