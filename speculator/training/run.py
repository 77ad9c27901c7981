"""A whole run: from the base model and the settings to a trained speculator in the run folder."""

import copy
import logging
from dataclasses import asdict, replace

import torch

from fms_fsdp.base.loading.fingerprint import model_fingerprint
from fms_fsdp.base.models.description import BaseDescription
from fms_fsdp.base.trace import FINAL
from fms_fsdp.checkpoint.format import Checkpoint
from fms_fsdp.checkpoint.keeper import Checkpoints
from fms_fsdp.data.chat_options import chat_options
from fms_fsdp.data.stream.corpus import Corpus
from fms_fsdp.data.stream.shards import digest
from fms_fsdp.errors import UserError
from fms_fsdp.mesh import World
from fms_fsdp.optim.replica import within
from speculator.drafters.stored import Speculator, read_speculator, write_speculator
from speculator.engines.support import check_servable
from speculator.settings.train import TrainConfig
from speculator.storage.locate import speculator_in
from speculator.storage.plan_file import Position
from speculator.storage.run_folder import RunFolder
from speculator.training.loop import Loop
from speculator.training.plan import sizing
from speculator.training.plan.run_plan import DATA, Plan
from speculator.training.start import Start, choose_start
from speculator.training.traces.runner import Runner
from speculator.training.traces.training_data import TrainingData
from speculator.training.trainer import Trainer

log = logging.getLogger(__name__)
CHECKPOINTS = 10
MODEL = "the model (a hash of its weights)"


def train_speculator(base: BaseDescription, runner: Runner, world: World, plan: Plan, folder: RunFolder) -> Speculator:
    """Train, go on training or extend a finished run, and write the speculator folder."""
    start = choose_start(base, plan.config, plan.given, plan.record.facts if plan.has_weights else None)
    start = start if plan.has_weights else start.for_layers_of(runner, base)
    if plan.config.engine:
        check_servable(plan.config.engine, start.family, start.shape, base.config)
    _check_same_run(plan, base, start)
    data = TrainingData(base, runner, world, tuple({FINAL, *start.aux_layers}), plan, folder)
    written, trained = _written_speculator(plan, folder), plan.record.trained
    if written and trained and plan.record.finished and (plan.config.num_steps or 0) <= trained.step:
        if plan.config.data_path or plan.config.use_dummy_dataset or "corpus_tokens" not in plan.record.facts:
            _open_corpus(data)  # to check that it is the same. The model's own corpus may have been deleted.
        plan.save()
        log.info("This run is finished, at step %d. More --minutes or --num_steps extend it.", trained.step)
        return written

    checkpoints = Checkpoints(folder.checkpoints, plan.run_id, plan.config.keep_checkpoints, world)
    start, position, state = _where_to_go_on(start, checkpoints.newest(), written, plan)
    del written
    corpus = _open_corpus(data)
    sources = data.sources(corpus, start.shape.depth)
    drafter = start.build(base, corpus, sources[1], plan.config, world)

    config = plan.resolve(
        learning_rate=drafter.learning_rate, n_speculator_heads=start.shape.depth, speculator_width=start.shape.width
    )
    counts = corpus.token_counts() if corpus and config.sampled_softmax else None
    has_steps_left = config.num_steps is None or position.step < config.num_steps
    held_out = data.held_out(corpus) if corpus and has_steps_left else []
    if config.num_steps is None:
        own_text = config.regenerate or bool(corpus and data.stored_columns(corpus))
        throwaway = Trainer(copy.deepcopy(drafter), base.head, config, world, counts)
        plan.resolve(**sizing.step_counts(throwaway, sources, held_out, plan, own_text))
        del throwaway
    config = _schedule(plan, start)
    if position == plan.start and _has_more_text(plan):
        position = replace(position, row=0)  # a whole epoch leaves none of the new text out

    trainer = Trainer(drafter, base.head, config, world, counts)
    if state:
        trainer.replica.load(state)
    del state
    log.info(
        "Training the %s drafter, of %.1f million parameters, up to step %d, in stage 1 up to step %d.",
        start.family,
        sum(parameter.numel() for parameter in drafter.parameters()) / 1e6,
        config.num_steps,
        min(config.stage2_start_step, config.num_steps),
    )
    speculator = Speculator.trained_on(base, drafter, config.tokenizer_path)
    description = {"speculator": speculator.describe()}
    loop = Loop(trainer, sources, config, held_out, folder, plan.run_id, checkpoints, description, plan.start.step)
    if world.leader:
        folder.failed.unlink(missing_ok=True)
    with folder.noting_failure():
        loop.run(position)

    unsharded = start.blank()
    unsharded.load_state_dict(within("drafter.", trainer.replica.weights()), assign=True)
    speculator = replace(speculator, drafter=unsharded.eval())
    if world.leader:
        if position != trained:
            for of_earlier_weights in folder.evaluation, folder.tuning:
                of_earlier_weights.unlink(missing_ok=True)
        write_speculator(speculator, folder.speculator)
    plan.record.trained = position
    plan.save()
    return speculator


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
            "drafter": start.family,
        }
    )
    # Until there are weights the drafter may still change, as when the first try ran out of memory.
    plan.check_matches(asdict(start.shape), binding=plan.has_weights)


def _open_corpus(data: TrainingData) -> Corpus | None:
    corpus = None if data.plan.config.use_dummy_dataset else data.corpus()
    data.plan.check_matches({DATA: corpus.fingerprint if corpus else "dummy"})
    return corpus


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
        if position.step == plan.start.step:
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


def _has_more_text(plan: Plan) -> bool:
    """Than before the latest extension. Known once the data is ready."""
    sizes = "corpus_tokens", "replay_tokens"
    return any(plan.replaced.get(name) not in (None, getattr(plan.config, name)) for name in sizes)


def _schedule(plan: Plan, start: Start) -> TrainConfig:
    """Resolve the last settings, and record them all."""
    steps = (plan.config.num_steps or 0) - plan.start.step
    if steps < 1:
        raise UserError(f"The run in {plan.folder.path} has reached step {plan.start.step}. Raise --num_steps.")
    intervals = {
        "report_interval": max(steps // sizing.REPORTS, 1),
        "checkpoint_interval": max(steps // CHECKPOINTS, 1),
    }
    config = plan.resolve(**intervals)
    if config.stage2_start_step > config.num_steps:
        log.warning(
            "The run ends before --stage2_start_step=%d, so its learning rate does not finish decaying and it has no "
            "stage 2. --stage2_start_step=none fits the schedule to a new run.",
            config.stage2_start_step,
        )
    plan.record.settings = asdict(replace(config, drafter=start.family, **start.settings))
    plan.save()
    return config
