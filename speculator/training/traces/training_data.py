"""Getting the data ready to train on, round by round: the model's own corpus, or the user's."""

import logging
import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fms_fsdp.arithmetic import ceil_div
from fms_fsdp.backends.devices import host_memory
from fms_fsdp.base.models.description import BaseDescription
from fms_fsdp.base.stored_traces import state_columns
from fms_fsdp.base.trace import FINAL, Trace
from fms_fsdp.data.options import DataOptions
from fms_fsdp.data.prepare.preparation import ensure_shards
from fms_fsdp.data.stream.corpus import Corpus
from fms_fsdp.data.stream.rows import DummyStream, Stream, WholeChats
from fms_fsdp.data.stream.shards import digest
from fms_fsdp.terminal import Progress
from speculator.settings.train import TrainConfig
from speculator.storage.plan_file import Position, Round
from speculator.training.corpus.answerer import answerer
from speculator.training.corpus.writer import OwnText
from speculator.training.plan import supply
from speculator.training.plan.course import Course
from speculator.training.plan.forecast import Forecast
from speculator.training.plan.room import Room, free_disk
from speculator.training.plan.run_plan import DATA, Plan
from speculator.training.traces.buffer import COMPUTED_AGAIN, Buffer
from speculator.training.traces.held_out import prompts_of, share_for, turns_of, write_prompts
from speculator.training.traces.provenance import objection_to
from speculator.training.traces.runner import Runner
from speculator.training.traces.sources import Generating, Passes, Reading, first_parts
from speculator.training.traces.texts import Text, UserText

log = logging.getLogger(__name__)
# Validation takes this many targets, unless their prompts come to more tokens than this.
HELD_OUT_TARGETS, HELD_OUT_TOKENS = 4096, 8192
NO_ROOM = "There is no room for the hidden states of one step, so the base model runs again in every step."


def users_corpus(base: BaseDescription, runner: Runner, plan: Plan) -> Corpus | None:
    """As shards, with its prompts answered. It must be the data that the run began with."""
    config, is_begun = plan.config, DATA in plan.record.facts
    if config.use_dummy_dataset:
        plan.check_matches({DATA: "dummy"})
    if config.use_dummy_dataset or not config.data_path:
        return None
    may_grow, settings = is_begun and bool(config.validation_share), conversion_settings(config, base, runner)
    options = ensure_shards(config, plan.folder.prepared, base.tokenizer, may_grow, world=plan.world, **settings)
    opened = partial(
        Corpus,
        tokenizer=base.tokenizer,
        vocab_size=base.config.vocab_size,
        index_dir=plan.folder.index,
        context_length=base.context_length,
    )
    corpus = opened(options)
    # Shards with hidden states are a run's corpus, and nobody's traffic.
    is_judged = corpus.longest_chat and not corpus.columns and config.validation_share
    if is_judged and not is_begun and plan.given.validation_share is None:
        plan.revise(validation_share=share_for(corpus))
        corpus = opened(replace(options, validation_share=plan.config.validation_share))
    if corpus.cut_chats:
        log.warning(
            "%d of the chats go past the model's context of %d tokens, and are trained only up to there.",
            corpus.cut_chats,
            base.context_length,
        )
    plan.check_matches({DATA: corpus.fingerprint})
    if is_judged:
        plan.held_out = prompts_of(turns_of(corpus, len(base.tokenizer)))
        plan.world.on_leader(lambda: write_prompts(plan.held_out, plan.folder.held_out))
    return corpus


def conversion_settings(config: TrainConfig, base: BaseDescription, runner: Runner) -> dict[str, Any]:
    """Those of a Converter for the run's data."""
    answering = config.answer_length, config.seed, config.answer_temperature
    return {
        "regenerate": config.regenerate,
        "answer": answerer(runner, base.context_length, *answering),
        "answerer_identity": " ".join(str(part) for part in (base.fingerprint, *answering) if part is not None),
        "context_length": base.context_length,
    }


class TrainingData:
    """`corpus` is the user's, or the model's own up to the first round of the run's latest part, or None for dummy
    data. The draft vocabulary, the held-out text and stage 2's prompts come from it."""

    def __init__(self, base: BaseDescription, runner: Runner, plan: Plan, forecast: Forecast, at: Position) -> None:
        self.base, self.runner, self.plan, self.world, self.forecast = base, runner, plan, plan.world, forecast
        self.layers = tuple({FINAL, *forecast.drafter.aux_layers})
        self.corpus = corpus = users_corpus(base, runner, plan)
        config, length = plan.config, forecast.row_length
        as_served = bool(corpus.longest_chat and not self._has_states(corpus) if corpus else config.has_examples)
        self.passes = Passes(self.world, length, self.layers, as_served)
        self.buffer: Buffer | None = None
        self._round: Round | None = None  # whose states are at hand
        self._reading: Reading | None = None
        self.course = self._course()
        if corpus and not self._columns(corpus):
            runner.check_lengths(
                max(length, corpus.longest_chat, self.buffer.text.longest_row if self.buffer else 0), 0
            )
        if self.buffer and not corpus:
            self.corpus = self._own_corpus(self.buffer, at)
        stream: Stream | DummyStream
        if self.corpus:
            stream = Stream(self.corpus, length, config.seed)
        else:
            stream = DummyStream(min(config.vocab_size or 2**31, base.config.vocab_size), length, config.seed)
            self._reading = Reading(stream, runner, self.passes, config.seed)
        self.stage2 = Generating(stream, runner, self.passes, config, base)
        generates = config.num_steps is None or (config.stage2_start_step or 0) < config.num_steps
        runner.check_lengths(0 if self.corpus else length, self.stage2.longest if generates else 0)
        if self.course.allowed:
            self.course.costs.steps[2] = self.world.from_leader(forecast.stage2_step(self.stage2.mean_prompt()))

    def stage1(self, at: Position) -> Reading:
        """The source for this step. If the last one's text has had its epochs, that takes a new round."""
        if self.buffer and self.course.wants_text(at.step):
            self._fill(self.buffer, at)
        if self.buffer and (current := self.course.round_at(at.step)):
            self._take_up(self.buffer, current)
            self._reading = self._reading or self._reading_of(self.buffer, current)
        elif self._reading is None:
            assert self.corpus
            self._reading = self._reading_from(self.corpus, self.passes, self.plan.config.seed)
        return self._reading

    def held_out(self) -> list[Trace]:
        assert self.corpus
        length = min(self.plan.config.seq_length, self.base.context_length)
        source = self._reading_from(self._reopened(self.corpus), Passes(self.world, length, self.layers), 0, True)
        rows = min(source.stream.rows_per_epoch, ceil_div(HELD_OUT_TARGETS, length))
        if rows and source.runner:
            source.runner.start()
        with self.plan.clock.running(not self.plan.record.clocked_step):
            return list(first_parts(source, rows, HELD_OUT_TOKENS, self.world))

    def _course(self) -> Course:
        """And the buffer, if the run needs one."""
        plan, corpus, world = self.plan, self.corpus, self.world
        allowed, is_stored = plan.seconds_allowed if plan.is_timed else None, bool(corpus and self._columns(corpus))
        if plan.config.use_dummy_dataset or is_stored:
            sizing = world.from_leader(supply.Sizing(self.forecast.costs(generates=False, online=not corpus), None))
        else:
            disk = world.from_leader(free_disk(plan.folder.traces if corpus else plan.folder.corpus))
            room = Room.beside(self.forecast.estimate, disk, min(world.gather(host_memory(world.ranks_per_node))))
            seconds = allowed or math.inf
            text, sizing = self._users_text(corpus, room, seconds) if corpus else self._own_text(room, seconds)
            sizing = world.from_leader(sizing)
            self.buffer = Buffer(self.base, plan, text, self.layers, sizing, room) if sizing.supply else None
        return Course(
            plan.record,
            plan.config,
            ranks=world.size,
            step_targets=self.forecast.step_targets,
            costs=sizing.costs,
            left=plan.clock.left,
            allowed=allowed,
            first_step=plan.start.step,
            fixed_stage1=plan.fixed_stage1,
            own_text=plan.config.regenerate or not corpus or is_stored,
            supply=sizing.supply,
            data_targets=corpus.targets if corpus else math.inf,
            on_change=plan.follow_the_clock,
        )

    def _users_text(self, corpus: Corpus, room: Room, seconds: float) -> tuple[Text, supply.Sizing]:
        plan, stage1, asked = self.plan, self.plan.fixed_stage1, self.plan.given.replay_tokens
        if self._has_states(corpus):
            log.info(COMPUTED_AGAIN, corpus.options.data_path, self._objection(corpus))
        if stage1 is not None:
            asked = plan.resolve(replay_tokens=supply.replayed_tokens(plan.config, corpus, stage1)).replay_tokens
        tokens = min(corpus.tokens if asked is None else asked, corpus.tokens) * (stage1 != 0)
        sizing = supply.of_data(self.forecast, room, corpus, tokens, seconds, stage1, self.layers)
        if tokens and not sizing.supply:
            log.info(NO_ROOM)
        length = supply.recorded_length(plan.config, self.base.context_length)
        stream = WholeChats(corpus, length, plan.config.seed)
        cycle = stream.rows_in_all if tokens == corpus.tokens else ceil_div(max(tokens, 1), length)
        has_chats = bool(corpus.longest_chat)
        return UserText(stream, cycle, has_chats, self.runner, self.world, plan.folder.traces, length), sizing

    def _own_text(self, room: Room, seconds: float) -> tuple[Text, supply.Sizing]:
        plan, limit, every = self.plan, self.plan.given.corpus_tokens, self.forecast.estimate.every_layer
        text = OwnText(self.base, self.runner, plan, plan.folder.corpus)
        if examples := text.prompts.examples:
            plan.check_matches({"the examples (a hash of them)": digest(examples.every)})
        if plan.fixed_stage1 is not None:
            limit = plan.resolve(corpus_tokens=supply.own_tokens(plan.config, plan.fixed_stage1)).corpus_tokens
        plan.check_matches({"answer_length": plan.config.answer_length} | ({"corpus_tokens": limit} if limit else {}))
        every = tuple({*every, *self.layers}) if self.runner.gives(every) else self.layers
        forecast = replace(self.forecast, in_8_bits=text.in_8_bits)
        sizing = supply.of_own_corpus(forecast, room, limit or math.inf, seconds, self.layers, every)
        if not sizing.layers:
            log.info(NO_ROOM)
        return text, sizing

    def _own_corpus(self, buffer: Buffer, at: Position) -> Corpus:
        rounds, first_step = self.plan.record.rounds, self.plan.start.step
        if (at.step <= first_step or not rounds) and self.course.wants_text(at.step):
            self._fill(buffer, at)
        early = [each for each in rounds if each.step <= first_step] or rounds[:1]
        for each in early:
            if each is self.course.round_at(at.step):
                self._take_up(buffer, each)
            else:
                buffer.restore(each, with_states=False)
        return self._open([path for each in early for path, _ in buffer.shards_of(each)])

    def _fill(self, buffer: Buffer, at: Position) -> None:
        course, rounds = self.course, self.plan.record.rounds
        if rounds and not rounds[-1].steps:  # it was stopped while it was being filled
            self._take_up(buffer, rounds[-1])
        else:
            self._reading = None
            buffer.release()
        buffer.text.runner.start()
        with self.plan.clock.running(), Progress(buffer.text.title, 1, "tokens") as progress:

            def show(tokens: int) -> None:
                progress.show(rounds[-1].tokens + tokens, total=course.expected_tokens)

            course.fill(at.step, at.row, sorted(buffer.sizing.layers), lambda lap: buffer.make(lap, show))
            progress.show(rounds[-1].tokens, total=rounds[-1].tokens)
        self._round, self._reading = rounds[-1], None

    def _take_up(self, buffer: Buffer, current: Round) -> None:
        if current is not self._round:
            self._round, self._reading = current, None
            buffer.release()
            with self.plan.clock.running(False):
                buffer.restore(current)

    def _reading_of(self, buffer: Buffer, current: Round) -> Reading:
        """All ranks read states on disk alike. Those in memory are each rank's own."""
        config, world, paths = self.plan.config, self.world, [path for path, _ in buffer.shards_of(current)]
        if world.any(not any(buffer.held.values())):
            reading = self._reading_from(self._open(paths), self.passes, config.seed)
            return replace(reading, place=lambda number: number - current.row)
        own = self._open(list(buffer.held))
        stream, batch = Stream(own, self.passes.length, config.seed, held=buffer.held), config.global_batch_size

        def place(number: int) -> int:
            step, row = divmod(number - current.row, batch)
            return step * batch // world.size + row % (batch // world.size)

        return Reading(stream, None, self.passes, config.seed, place)

    def _reading_from(self, corpus: Corpus, passes: Passes, seed: int, held_out: bool = False) -> Reading:
        columns = self._columns(corpus)
        stream = Stream(corpus, passes.length, seed, columns, held_out)
        return Reading(stream, None if columns else self.runner, passes, seed)

    def _columns(self, corpus: Corpus) -> dict[int, str]:
        """Those of the states that the drafter needs, if the corpus holds them all and this run takes them."""
        usable = self._has_states(corpus) and not self._objection(corpus)
        return state_columns(self.layers, self.base.fingerprint) if usable else {}

    def _has_states(self, corpus: Corpus) -> bool:
        return corpus.columns >= set(state_columns(self.layers, self.base.fingerprint).values())

    def _objection(self, corpus: Corpus) -> str:
        """A run's own shards of version 1 were written under the settings that it still has."""
        is_own = Path(corpus.options.data_path) in (self.plan.folder.corpus, self.plan.folder.traces)
        found = (found for found in corpus.provenances if found or not is_own)
        return max((objection_to(each, self.base, self.plan.config) for each in found), default="")

    def _reopened(self, corpus: Corpus) -> Corpus:
        """The buffer may have dropped some of its states since."""
        return self._open(corpus.files) if corpus.files else corpus

    def _open(self, files: list[Path]) -> Corpus:
        """The user's held-out text never reaches the buffer."""
        base, share = self.base, 0 if self.plan.config.data_path else self.plan.config.validation_share
        options = DataOptions(str(files[0].parent), validation_share=share)
        return Corpus(
            options, base.tokenizer, base.config.vocab_size, self.plan.folder.index, base.context_length, files
        )
