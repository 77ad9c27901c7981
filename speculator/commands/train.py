"""`speculator train`: train a speculator, measure it and write its report."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

from fms_fsdp.base.generation import Request, Turn
from fms_fsdp.base.models.description import BaseDescription
from fms_fsdp.base.models.interface import BaseModel
from fms_fsdp.data.chat.template import Template
from fms_fsdp.data.prepare.preparation import check_source
from fms_fsdp.data.prompts import Prompt
from fms_fsdp.folders import keep_if_changed
from fms_fsdp.mesh import DTYPES, World, join_world
from fms_fsdp.trackers import check_tracker
from speculator.commands.opening import (
    check_base,
    choose_runner,
    describe_base,
    for_decoding,
    open_base,
    open_server,
    open_tokenizer,
)
from speculator.drafters import family_of
from speculator.drafters.stored import read_speculator
from speculator.evaluation.closing import evaluate_run
from speculator.evaluation.html_report import Run, is_report, write_report
from speculator.evaluation.stored_figures import is_evaluation
from speculator.export import export, is_export, serving_command
from speculator.export.engines import ENGINES
from speculator.settings.train import TrainConfig
from speculator.storage.run_folder import RunFolder
from speculator.training.plan.drafter_flags import for_engine
from speculator.training.plan.memory_check import check_memory, needs_blocks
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
    config = for_engine(config)
    check_base(config)
    folder = RunFolder.of(config)
    with open_server(config) as server, join_world(config.device) as world, folder.claimed(world):
        plan = Plan(config, folder, world, reasons)
        extracting = bool(server and server.extracts)  # then no block of the model is ever loaded
        with folder.noting_failure():
            check_memory(plan.config, world, blocks=not extracting if server else None)
        if world.leader:
            keep_if_changed(folder.evaluation, is_evaluation)
            keep_if_changed(folder.report, is_report)
        base = describe_base(plan.config, world)
        load: Callable[[], BaseModel] = cache(partial(_load_model, plan.config, base, world))
        runner = choose_runner(config, server, load, world, base)
        if config.smoke_test not in (None, "none"):
            if extracting:
                _smoke_test(base, str(config.smoke_test), runner)
            else:
                load()
        speculator = train_speculator(base, runner, world, plan, folder)
        if config.evaluate and extracting:
            evaluate_run(base, speculator, folder, world, config.eval_prompts, config.eval_tokens, runner.generate)
        elif config.evaluate:
            del runner
            exact = for_decoding(plan.config, world)
            if exact.base_dtype and DTYPES[exact.base_dtype] != base.embedding.dtype:
                load = partial(open_base, exact, world)  # which frees the model that training used
            evaluate_run(load(), speculator, folder, world, config.eval_prompts, config.eval_tokens)
        if world.leader:
            write_report([Run.read(folder.path)], folder.report)
        log.info("The speculator is in %s, and the report in %s.", folder.speculator, folder.report)
        if config.engine and world.leader:
            _export(config.engine, config, folder)
    return folder


def _export(engine: str, config: TrainConfig, folder: RunFolder) -> None:
    speculator = replace(read_speculator(folder.speculator), trust_remote_code=config.trust_remote_code)
    format = ENGINES[engine][family_of(speculator.drafter)]
    output = folder.path / format
    keep_if_changed(output, is_export)
    export(speculator, format, output)
    log.info("Wrote %s. To serve it:", output)
    print(serving_command(speculator, format, output, engine))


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
