"""`speculator train` on logs that have grown: tune the served drafter on them, and serve the result if it is better."""

import logging
from contextlib import suppress
from dataclasses import replace

from fms_fsdp.data.options import DataOptions
from fms_fsdp.data.prepare.preparation import prepare_more, shards_of, unread_files
from fms_fsdp.data.stream.corpus import Corpus, NothingToDraft
from fms_fsdp.data.stream.packing import Piece
from fms_fsdp.data.stream.shards import tokenizer_identity
from fms_fsdp.errors import UserError
from fms_fsdp.mesh import World
from speculator.commands.job import Job
from speculator.commands.served import copy_served, export_path, served_by, write_export
from speculator.evaluation.closing import record_evaluation
from speculator.evaluation.comparison import EARLIER, FEWEST, HELD_OUT, START, Comparison
from speculator.evaluation.sections import comparison_section
from speculator.evaluation.stored_figures import read_evaluation
from speculator.server.completions import Server
from speculator.settings.train import TrainConfig
from speculator.storage.plan_file import ASKED, PlanRecord, read_plan
from speculator.storage.run_folder import RunFolder
from speculator.storage.updates import Ending, Outcome, Update, updates_of
from speculator.training.plan.memory_check import check_memory
from speculator.training.plan.recipes import fill, with_defaults
from speculator.training.plan.run_plan import Plan
from speculator.training.run import MODEL, train_speculator
from speculator.training.traces.held_out import prompts_of, turns_of, write_prompts
from speculator.training.traces.mixture import is_junk, write_mixture
from speculator.training.traces.training_data import conversion_settings

log = logging.getLogger(__name__)
# A winner may be behind on earlier traffic by this share, or traffic that has moved on would hold it back for good.
FORGIVEN = 0.01


def is_updated(config: TrainConfig, run: RunFolder) -> bool:
    """Whether this start is for an update: the run has had one, or it is finished and its logs have grown."""
    record = read_plan(run, quiet=True)
    if run.updates.exists() and record.finished:
        return True
    is_gated = record.finished and record.settings["validation_share"] and config.data_path
    return bool(is_gated and unread_files(config, [run.prepared]))


def update(given: TrainConfig, run: RunFolder, server: Server | None, world: World, reasons: bool) -> Ending | None:
    """Finish the update that was stopped, or make a new one. None if there is nothing to do."""
    first = read_plan(run, quiet=True)
    if not given.data_path or given.datasets:
        raise UserError(
            f"The run in {run.path} follows a folder of logs. Give that as --data_path, with no --datasets."
        )
    if given.validation_share not in (None, share := first.settings["validation_share"]):
        raise UserError(f"The run in {run.path} holds out {share} of its conversations. Leave out --validation_share.")
    formats = world.on_leader(lambda: _exported(given, run))
    if not (current := world.on_leader(lambda: _next(given, run))):
        return None
    if not (ending := world.from_leader(current.ending)):
        ending = _Attempt(_settings(given, first, current), given, current, server, world, reasons).make(first)
        if world.leader:
            if ending.outcome == "won":  # put aside before the win is recorded, so that no kill can lose it
                copy_served(run, run.previous, formats)
            current.end(ending)
    if world.leader:
        if ending.outcome == "won":
            copy_served(current.work, run, _exported(given, current.work))
            current.end(ending := ending.model_copy(update={"outcome": "served"}))
        for each in updates_of(run):
            each.tidy()
    return ending


def _exported(config: TrainConfig, run: RunFolder) -> list[str]:
    """The formats to keep up. An export that is missing, as after a kill, is written now."""
    if not config.engine:
        return []
    served = served_by(run, config.trust_remote_code)
    if not (path := export_path(run, served, config.engine)).exists():
        write_export(served, path)
    return [path.name]


def _next(config: TrainConfig, run: RunFolder) -> Update | None:
    first, *later = updates = updates_of(run)
    if not first.ending:
        figures = read_evaluation(run.evaluation).comparisons if run.evaluation.exists() else []
        comparisons, summary = [each.model_dump() for each in figures], "The first training."
        first.end(Ending(outcome="served", reason=summary, conversations=first.conversations, comparisons=comparisons))
    if later and (later[-1].ending is None or later[-1].ending.outcome == "won"):
        return later[-1]
    has_news = unread_files(config, [each.prepared for each in updates])
    return Update(run, updates[-1].number + 1) if has_news else None


def _settings(given: TrainConfig, first: PlanRecord, current: Update) -> TrainConfig:
    """Those of the run that an update is. A stopped one goes on with the length that it was given."""
    length = {name: first.facts[ASKED].get(name) for name in ("minutes", "num_steps", "stage2_start_step")}
    config = given if given.minutes or given.num_steps else fill(given, **length)
    config = fill(config, recipe=first.settings["recipe"], validation_share=first.settings["validation_share"])
    return replace(
        config,
        ckpt_save_path=str(current.work.path),
        init_from=str(current.run.speculator),
        data_path=str(current.mixture),
        ckpt_load_path=None,
        resuming_dataset=False,
        regenerate=False,
        course=None,
        file_type="auto",
        col_name=None,
    )


class _Attempt:
    def __init__(
        self,
        config: TrainConfig,
        given: TrainConfig,
        current: Update,
        server: Server | None,
        world: World,
        reasons: bool,
    ) -> None:
        self.config, self.given, self.current, self.world, self.reasons = config, given, current, world, reasons
        self.job = Job(with_defaults(config, world, reasons), server, world)
        self.earlier = [each for each in updates_of(current.run) if each.number < current.number]

    def make(self, first: PlanRecord) -> Ending:
        job, current, world = self.job, self.current, self.world
        if first.facts[MODEL] != job.base.fingerprint:
            raise UserError(
                f"The run in {current.run.path} is for other weights than {job.base.name} has. Start a new run with "
                f"another --ckpt_save_path, and --init_from={current.run.path}."
            )
        check_memory(job.config, world, not job.extracts)
        self._read()
        if not (latest := self._corpus([current])):
            return self._ending("too little", "The files that have changed hold no new answer.")
        learnt, unlearnt = self._learnt_and_not()
        old, new = self._corpus(learnt), self._corpus([*unlearnt, current]) or latest
        before, turns = self._turns(old), self._turns(new)
        if is_junk(self._turns(latest, False), self._turns(old, False), job.base, job.runner):
            return self._ending("junk", "The new answers are not this model's, so they are set aside.")
        if len(turns) < FEWEST:
            return self._ending(
                "too little", f"{len(turns)} new conversations are held out, and judging takes {FEWEST}."
            )

        identity = tokenizer_identity(job.base.tokenizer)
        if not world.any(current.mixture.exists()):
            world.on_leader(
                lambda: write_mixture(new, old, current.mixture, identity, self.config.seed + current.number)
            )
        with current.work.claimed(world):
            plan = Plan(self.config, current.work, world, self.reasons)
            trained = train_speculator(job.base, job.runner, plan, check_memory(plan.config, world, not job.extracts))
        served = served_by(current.run, self.config.trust_remote_code)
        prompts = {HELD_OUT: prompts_of(turns), EARLIER: prompts_of(before)}
        result = job.measure(trained.drafter, served.drafter, prompts, timed=False)
        if world.leader and result:
            record_evaluation(result, replace(trained, starts=served.starts), current.work)
            write_prompts(prompts[HELD_OUT], current.work.held_out)
        return self._judged([Comparison(**each) for each in world.from_leader(result or {})["comparisons"]])

    def _read(self) -> None:
        """A stopped update keeps what it had read."""
        job, output = self.job, self.current.prepared
        if not self.world.any((output / "shards").exists()):
            settings = conversion_settings(replace(job.config, regenerate=self.given.regenerate), job.base, job.runner)
            earlier = [each.prepared for each in self.earlier]
            summary = prepare_more(self.given, output, earlier, job.base.tokenizer, world=self.world, **settings)
            log.info("Update %d: %s", self.current.number, summary.counts())

    def _learnt_and_not(self) -> tuple[list[Update], list[Update]]:
        """Logs that gave no winner count as new until they do."""
        outcomes = {each: ending.outcome for each in self.earlier if (ending := each.ending)}
        latest = max(each.number for each, outcome in outcomes.items() if outcome == "served")
        kept = [each for each, outcome in outcomes.items() if outcome not in ("junk", "rolled back")]
        return [each for each in kept if each.number <= latest], [each for each in kept if each.number > latest]

    def _corpus(self, updates: list[Update]) -> Corpus | None:
        base, files = self.job.base, shards_of([each.prepared for each in updates])
        options = DataOptions(str(self.current.run.updates), validation_share=self.config.validation_share)
        with suppress(NothingToDraft):
            if files:
                return Corpus(
                    options, base.tokenizer, base.config.vocab_size, self.current.run.index, base.context_length, files
                )
        return None

    def _turns(self, corpus: Corpus | None, held_out: bool = True) -> list[Piece]:
        return turns_of(corpus, len(self.job.base.tokenizer), held_out) if corpus else []

    def _judged(self, comparisons: list[Comparison]) -> Ending:
        against = {each.on: each for each in comparisons if each.baseline == START}
        new, old = against[HELD_OUT], against.get(EARLIER)
        reason = (
            f"On new conversations it went from {new.baseline_acceptance_length:.2f} to {new.acceptance_length:.2f}"
        )
        is_ahead = new.better and not (old and old.loses(FORGIVEN))
        if not (is_ahead and self.config.evaluate):  # or the run's summary shows it
            log.info("\n%s\n", comparison_section(comparisons))
        if not new.better:
            return self._ending("not better", f"{reason}: {new.verdict}.", comparisons)
        if old and old.loses(FORGIVEN):
            return self._ending(
                "not better", f"{reason}, but it loses {-old.difference:.2f} on earlier ones.", comparisons
            )
        return self._ending("won", f"{reason}.", comparisons)

    def _ending(self, outcome: Outcome, reason: str, comparisons: list[Comparison] | None = None) -> Ending:
        stored = [each.model_dump() for each in comparisons or ()]
        return Ending(outcome=outcome, reason=reason, conversations=self.current.conversations, comparisons=stored)
