"""What each command does, given its settings."""

import logging
import sys
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryFile

import torch
from transformers import TextStreamer

from fms_fsdp.base.capture import capture as capture_modules
from fms_fsdp.base.capture import save_capture
from fms_fsdp.base.fingerprint import model_fingerprint
from fms_fsdp.base.loading import load_base
from fms_fsdp.base.model import BaseModel
from fms_fsdp.base.options import BaseOptions
from fms_fsdp.base.pretrained import canonical_name, load_config, load_tokenizer
from fms_fsdp.data.options import DataOptions
from fms_fsdp.data.prepare import check_source
from fms_fsdp.data.prepare import prepare as prepare_shards
from fms_fsdp.data.prompts import Prompt, read_prompts
from fms_fsdp.errors import UserError
from fms_fsdp.folders import write_json
from fms_fsdp.mesh import DTYPES, World, join_world
from fms_fsdp.metrics import now
from fms_fsdp.options import fields, subset
from fms_fsdp.trackers import check_tracker
from speculator import config as settings
from speculator.decoding.decoder import Sampling, decode, speculative_strategy, tokens_of
from speculator.decoding.drafting import Strategy
from speculator.drafters.stored import FIGURES, write_speculator
from speculator.estimate import check_memory, describe_plan
from speculator.evaluation import measure
from speculator.evaluation.report import write_report
from speculator.evaluation.summary import summary
from speculator.export import export as export_speculator
from speculator.locate import base_name_of, find_ours, find_speculator
from speculator.opening import for_decoding, open_base, open_speculator
from speculator.run_folder import RunFolder
from speculator.training.answers import answerer
from speculator.training.plan import Plan
from speculator.training.run import train_speculator

log = logging.getLogger(__name__)
SMOKE_PROMPTS = {"chat": "Give me three tips for making a good chicken soup.", "code": "def bubble_sort(items):\n"}
SMOKE_TOKENS = 100


def train(config: settings.TrainConfig) -> None:
    check_tracker(config.tracker)
    if config.data_path and not config.use_dummy_dataset:
        check_source(subset(config, DataOptions))
    for field in fields(config):
        if field.metadata["help"].startswith(settings.NEEDLESS) and getattr(config, field.name) is not None:
            log.info("--%s is not needed:%s", field.name, field.metadata["help"].removeprefix(settings.NEEDLESS))
    folder = RunFolder.of(config)
    load_config(canonical_name(str(config.model_path)), config.trust_remote_code)  # a wrong name leaves no folder
    with join_world(config.device) as world, folder.claimed(world):
        plan = Plan(config, folder.plan, world)
        check_memory(plan.config, world)
        base = open_base(plan.config, world)
        if config.smoke_test != "none":
            _smoke_test(base, config.smoke_test)
        speculator = train_speculator(base, plan, folder)
        if world.leader:
            folder.evaluation.unlink(missing_ok=True)  # of earlier weights
        exact = for_decoding(plan.config, world)
        if config.evaluate and exact.base_dtype and DTYPES[exact.base_dtype] != base.embedding.dtype:
            del base
            base = open_base(exact, world)
        if config.evaluate and _decodes(base):
            prompts = read_prompts(str(measure.BUILT_IN_PROMPTS), limit=config.eval_prompts)
            strategy = speculative_strategy(base, speculator.drafter)
            result = measure.evaluate(base, strategy, prompts, Sampling(config.eval_tokens))
            if world.leader:
                write_json(folder.evaluation, result)
                write_speculator(replace(speculator, figures={key: result[key] for key in FIGURES}), folder.speculator)
                print(summary(result))
        if world.leader:
            write_report([folder.path], folder.report)
        log.info("The speculator is in %s, and the report in %s.", folder.speculator, folder.report)


def evaluate(config: settings.EvaluateConfig) -> None:
    prompts = read_prompts(config.prompts or str(measure.BUILT_IN_PROMPTS), config.col_name, config.max_prompts)
    output = _output_file(config.output) if config.output else None
    with join_world(config.device) as world:
        base, speculator = open_speculator(config, world)
        if _decodes(base):
            strategy = speculative_strategy(base, speculator.drafter, config.tree_size)
            result = measure.evaluate(base, strategy, prompts, subset(config, Sampling), config.raw, config.timed)
            if world.leader:
                print(summary(result))
                if output:
                    write_json(output, result)


def generate(config: settings.GenerateConfig) -> None:
    with join_world(config.device) as world:
        base, speculator = open_speculator(config, world)
        prompt = Prompt.from_text(config.prompt).tokens(base.tokenizer, config.raw)
        strategies = {"Plain": Strategy()} if config.compare else {}
        strategies["Speculative"] = speculative_strategy(base, speculator.drafter, config.tree_size)
        for name, strategy in strategies.items():
            streamer = TextStreamer(base.tokenizer, skip_special_tokens=True) if world.leader else None
            start, counts = now(base.device), []
            for made in decode(base, strategy, prompt, subset(config, Sampling)):
                counts.append(len(made.tokens))
                if streamer:
                    streamer.put(torch.tensor(made.tokens))
            if streamer:
                streamer.end()
            if config.compare:
                rate = sum(counts) / (now(base.device) - start)
                log.info("\n%s: %.1f tokens/s, %d tokens in %d passes.\n", name, rate, sum(counts), len(counts))


def export(config: settings.ExportConfig) -> None:
    speculator = find_ours(config.speculator_path)
    if speculator is None:
        name = config.model_path or base_name_of(config.speculator_path)
        speculator = find_speculator(config.speculator_path, load_base(BaseOptions(name), World()))
    speculator = replace(speculator, base_name=config.model_path or speculator.base_name)
    export_speculator(speculator, config.format, Path(config.output).expanduser())
    log.info("Wrote %s. Its README.md gives the command that serves it.", config.output)


def prepare(config: settings.PrepareConfig) -> None:
    name = canonical_name(config.required_model_path())
    model_config = load_config(name, config.trust_remote_code)
    # A hub model's weights may not have been downloaded yet, and need not be.
    version = model_fingerprint(name) if Path(name).is_dir() else getattr(model_config, "_commit_hash", None)
    with join_world(config.device) as world:
        made = prepare_shards(
            config.input,
            Path(config.output).expanduser(),
            load_tokenizer(config.tokenizer_path or name, config.trust_remote_code),
            col_name=config.col_name,
            regenerate=config.regenerate,
            answer=answerer(lambda: open_base(config, world), config.answer_length, config.seed),
            answerer_identity=f"{name} {version} {config.answer_length} {config.seed}",
            context_length=getattr(model_config, "max_position_embeddings", None) or sys.maxsize,
            world=world,
        )
        if world.leader:
            print(made)


def capture(config: settings.CaptureConfig) -> None:
    prompts, output = read_prompts(config.prompts, config.col_name, config.max_prompts), _output_file(config.output)
    with join_world(config.device) as world:
        base = open_base(config, world)
        tokens = [prompt.tokens(base.tokenizer, config.raw) for prompt in prompts]
        captured = capture_modules(base, tokens, list(config.modules))
        if world.leader:
            save_capture(captured, output)
        log.info("Wrote %s.", output)


def plan(config: settings.PlanConfig) -> None:
    print(describe_plan(config, config.world_size or config.nproc))


def report(config: settings.ReportConfig) -> None:
    runs = [Path(run).expanduser() for run in config.runs]
    default = RunFolder(runs[0]).report if len(runs) == 1 else Path("report.html")
    output = _output_file(config.output) if config.output else default
    write_report(runs, output)
    log.info("Wrote %s.", output)


def _decodes(base: BaseModel) -> bool:
    """One rank decodes, unless the model is spread over them all."""
    return base.layout.world.leader or base.layout.lockstep


def _smoke_test(base: BaseModel, kind: str) -> None:
    prompt = Prompt.from_text(SMOKE_PROMPTS[kind]).tokens(base.tokenizer, raw=kind == "code")
    passes = decode(base, Strategy(), prompt, Sampling(SMOKE_TOKENS))
    answer = base.tokenizer.decode(tokens_of(passes), skip_special_tokens=True)
    log.info("Smoke test: %s\n%s\n", SMOKE_PROMPTS[kind], answer)


def _output_file(name: str) -> Path:
    """Fails now, not after the work, if the file cannot be written."""
    path = Path(name).expanduser()
    if path.is_dir():
        raise UserError(f"--output {path} is a folder. Give a file name.")
    path.parent.mkdir(parents=True, exist_ok=True)
    TemporaryFile(dir=path.parent).close()
    return path
