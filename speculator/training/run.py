"""A whole run: from the base model and the settings to a trained speculator in the run folder."""

import logging
import math
from dataclasses import asdict, replace

import torch

from fms_fsdp.arithmetic import round_up
from fms_fsdp.base.loading.fingerprint import model_fingerprint
from fms_fsdp.base.models.description import BaseDescription
from fms_fsdp.base.trace import FINAL, Trace
from fms_fsdp.checkpoint.format import Checkpoint
from fms_fsdp.checkpoint.keeper import Checkpoints
from fms_fsdp.data.chat_options import chat_options
from fms_fsdp.data.stream.shards import digest
from fms_fsdp.errors import UserError
from fms_fsdp.optim.replica import within
from speculator.drafters.interface import Drafter
from speculator.drafters.stored import Speculator, read_speculator, write_speculator
from speculator.engines.images import warn_of_images
from speculator.engines.support import check_servable
from speculator.settings.train import TrainConfig
from speculator.storage.locate import speculator_in
from speculator.storage.plan_file import Position
from speculator.storage.run_folder import RunFolder
from speculator.training.loop import REPORTS_PER_VALIDATION, Loop
from speculator.training.plan.course import MOST_EPOCHS
from speculator.training.plan.estimate import Estimate
from speculator.training.plan.forecast import Forecast, Rates
from speculator.training.plan.memory_check import check_memory
from speculator.training.plan.run_plan import Plan
from speculator.training.start import Start, choose_start
from speculator.training.traces.runner import Runner
from speculator.training.traces.training_data import TrainingData, users_corpus
from speculator.training.trainer import Trainer
from speculator.training.yardstick import Yardstick

log = logging.getLogger(__name__)
CHECKPOINTS, REPORTS = 10, 50
VALIDATION_SHARE = 0.05
FEW_STEPS = 50
MODEL = "the model (a hash of its weights)"


def train_speculator(base: BaseDescription, runner: Runner, plan: Plan, estimate: Estimate) -> Speculator:
    """Train, go on training or extend a finished run, and write the speculator folder."""
    world, folder = plan.world, plan.folder
    start = choose_start(base, plan.config, plan.given, plan.record.facts if plan.has_weights else None)
    start = start if plan.has_weights else start.for_layers_of(runner, base)
    if not estimate.knows_drafter:
        with folder.noting_failure():
            estimate = check_memory(plan.config, world, estimate.blocks, start.blank())
    if plan.config.engine:
        check_servable(plan.config.engine, start.family, start.shape, base.config)
    if estimate.lengths.has_images:
        warn_of_images(plan.config.engine, start.family, base.config)
    _check_same_run(plan, base, start)
    runner.check({FINAL, *start.aux_layers})
    written, trained = _written_speculator(plan, folder), plan.record.trained
    if written and trained and plan.record.finished and (plan.config.num_steps or 0) <= trained.step:
        users_corpus(base, runner, plan)  # to check that it is the same
        plan.save()
        log.info("This run is finished, at step %d. More --minutes or --num_steps extend it.", trained.step)
        return written

    checkpoints = Checkpoints(folder.checkpoints, plan.run_id, plan.config.keep_checkpoints, world)
    begun = replace(start, existing=written.drafter) if written else start
    start, position, state = _where_to_go_on(start, checkpoints.newest(), written, plan)
    del written
    forecast = Forecast(estimate, start.blank(), world.from_leader(Rates.of(world.device, estimate.compute_dtype)))
    data = TrainingData(base, runner, plan, forecast, position)
    has_steps_left = plan.config.num_steps is None or position.step < plan.config.num_steps
    origin = begun.trained_weights(base)
    held_out = data.held_out() if data.corpus and (has_steps_left or origin) else []
    drafter = _built(start, base, data, position)

    rate = drafter.tuning_rate() if plan.config.init_from else drafter.peak_rate()
    config = plan.resolve(learning_rate=rate, n_speculator_heads=start.shape.depth, speculator_width=start.shape.width)
    counts = data.corpus.token_counts() if data.corpus and config.sampled_softmax else None
    config = _schedule(plan, start, data, held_out, position)
    trainer = Trainer(drafter, base.head, config, world, counts)
    if state:
        trainer.replica.load(state)
    yardstick = origin and Yardstick(origin, trainer, base.head.weight, held_out)
    del state, origin, begun
    if yardstick and position.step == plan.start.step:
        yardstick.announce()
    log.info(
        "Training the %s drafter, of %.1f million parameters, up to %sstep %d, in stage 1 up to step %d.",
        start.family,
        sum(parameter.numel() for parameter in drafter.parameters()) / 1e6,
        "about " * plan.is_timed,
        config.num_steps,
        min(config.stage2_start_step, config.num_steps),
    )
    speculator = replace(Speculator.trained_on(base, drafter, config.tokenizer_path), starts=start.starts)
    loop = Loop(trainer, data, plan, held_out, checkpoints, {"speculator": speculator.describe()})
    if world.leader:
        folder.failed.unlink(missing_ok=True)
    with folder.noting_failure():
        loop.run(position)
    if plan.is_timed and position != trained:
        _give_account(plan, data, position)
    if yardstick:
        yardstick.keep_best()

    unsharded = start.blank()
    unsharded.load_state_dict(within("drafter.", trainer.replica.weights()), assign=True)
    speculator = replace(speculator, drafter=unsharded.eval())
    if world.leader:
        if position != trained:
            for of_earlier_weights in folder.evaluation, folder.tuning:
                of_earlier_weights.unlink(missing_ok=True)
        write_speculator(speculator, folder.speculator)
    plan.finish(position)
    return speculator


def _built(start: Start, base: BaseDescription, data: TrainingData, position: Position) -> Drafter:
    """A new drafter is fitted to the first rows of the first round."""
    plan, is_first = data.plan, position.step == data.plan.start.step
    source = replace(data.stage1(position), place=int) if is_first else data.stage2
    if source.runner and (start.existing is None or start.cuts_layers):
        source.runner.start()
    with plan.clock.running(not plan.record.paces):
        return start.build(base, data.corpus, source, plan.config, plan.world)


def _give_account(plan: Plan, data: TrainingData, position: Position) -> None:
    course, steps = data.course, position.step - plan.start.step
    if steps < FEW_STEPS and plan.clock.left() < plan.seconds_allowed / 2:
        log.warning(
            "The time allowed only %d steps, of %.2g seconds each, which teach a drafter little. Run the command again "
            "with more --minutes, on a machine that is not busy.",
            steps,
            course.costs.steps[1],
        )
    if (left := plan.clock.left()) > plan.seconds_allowed / 10:
        log.info(
            "Training ended %.1f minutes early: past %d epochs the drafter would memorise its text. Give more text, "
            "or a few prompts as --example_prompts.",
            left / 60,
            MOST_EPOCHS,
        )


def _check_same_run(plan: Plan, base: BaseDescription, start: Start) -> None:
    chat, recorded, world = chat_options(base.tokenizer), plan.record.facts.get(MODEL), plan.world
    # Earlier releases hashed unused weight files too. Such a run's stored states and prepared data bear that hash.
    is_other = world.leader and recorded not in (None, base.fingerprint)
    if world.from_leader(is_other and recorded == model_fingerprint(base.name, every_file=True)):
        base.fingerprint = str(recorded)
    plan.check_matches(
        {
            MODEL: base.fingerprint,
            "the model (a hash of its config.json)": base.config_fingerprint,
            "the source of the data": "--data_path" if plan.config.data_path else "the model",
            "chat_template": digest(chat.template) if chat.template else "the model's own",
            "chat_template_kwargs": chat.kwargs,
            "mm_processor_kwargs": chat.vision.kwargs,
            "drafter": start.family,
        }
    )
    # Until there are weights the drafter may still change, as when the first try ran out of memory.
    plan.check_matches(asdict(start.shape), binding=plan.has_weights)


def _written_speculator(plan: Plan, folder: RunFolder) -> Speculator | None:
    """That of the last time that the run finished, if it is whole."""
    if plan.record.trained and folder.speculator.exists():
        try:
            return read_speculator(folder.speculator)
        except UserError:
            log.warning("%s is damaged. Looking for a checkpoint to write it again from.", folder.speculator)
    return None


def _where_to_go_on(
    start: Start, checkpoint: Checkpoint | None, written: Speculator | None, plan: Plan
) -> tuple[Start, Position, dict[str, torch.Tensor]]:
    """The weights, their position, and the trainer's state if that is to be taken up too."""
    trained, folder = plan.record.trained, plan.folder
    if checkpoint:
        position = Position(**checkpoint.state["position"])
        if position.step > plan.start.step:
            if position.step > (plan.config.num_steps or position.step):
                raise UserError(f"The run in {folder.path} has reached step {position.step}. Raise --num_steps.")
            log.info("Resuming from %s.", checkpoint.path)
            return start.resumed_from(checkpoint), position, checkpoint.tensors
        if position.step == plan.start.step and not (written and trained == plan.start):
            written, trained = speculator_in(checkpoint), plan.start
    # An extension takes only the weights, so that it is the same with the checkpoints or without them.
    if written and trained:
        new_vocabulary = trained == plan.start and "corpus_shards" in plan.replaced
        return replace(start, existing=written.drafter, new_vocabulary=new_vocabulary), replace(trained), {}
    if trained and (folder.speculator.exists() or plan.start.step):
        raise UserError(
            f"{folder.speculator} is missing or damaged, and no checkpoint holds its weights. Restore either, or "
            "train anew with another --ckpt_save_path."
        )
    return start, Position(row=start.row), {}


def _schedule(plan: Plan, start: Start, data: TrainingData, held_out: list[Trace], position: Position) -> TrainConfig:
    """Resolve the last settings, and record them all."""
    if plan.is_timed and not plan.record.paces:
        data.course.revise(position.step)
        if plan.config.stage2_share is None and plan.config.stage2_start_step == plan.config.num_steps:
            log.info("Stage 2 is left out, since one step would take %.0f seconds.", data.course.costs.steps[2])
    steps = (plan.config.num_steps or 0) - plan.start.step
    if steps < 1:
        raise UserError(f"The run in {plan.folder.path} has reached step {plan.start.step}. Raise --num_steps.")
    # A validation can cost several steps, so a short run reports less often.
    validation = data.forecast.validation_steps(sum(int(trace.mask.sum()) for trace in held_out))
    spacing = math.ceil(validation / VALIDATION_SHARE / REPORTS_PER_VALIDATION) * plan.is_timed
    report_interval = round_up(max(steps // REPORTS, spacing, 1), plan.config.unroll_interval)
    config = plan.resolve(report_interval=report_interval, checkpoint_interval=max(steps // CHECKPOINTS, 1))
    if config.stage2_start_step > config.num_steps:
        log.warning(
            "The run ends before --stage2_start_step=%d, so its learning rate does not finish decaying and it has no "
            "stage 2. --stage2_start_step=none fits the schedule to a new run.",
            config.stage2_start_step,
        )
    plan.record.settings = asdict(replace(config, drafter=start.family, **start.settings))
    plan.save()
    return config
