"""Playing a whole run against a simulated clock: the run's own course and batches, with forecast times for the work."""

import math
from collections import deque
from dataclasses import dataclass, field, replace

import numpy as np

from fms_fsdp.arithmetic import ceil_div, round_up
from fms_fsdp.base.generation.scheduler import Claim, Scheduler
from fms_fsdp.base.trace import FINAL
from speculator.storage.plan_file import Lot, PlanRecord
from speculator.training.corpus.prompts import FOLLOW_UP_SHARE, latest_answer
from speculator.training.plan import supply
from speculator.training.plan.course import Course, Lap
from speculator.training.plan.forecast import PROMPT_TOKENS, Forecast
from speculator.training.plan.room import Room, token_bytes

# The spread of the logarithm of an answer's length.
SPREAD = 0.7
# Decoding passes are played so many at a time, and a budget's steps in so many strides.
PASSES, STRIDES = 16, 1000
# From a GPU's host, in bytes a second: a copy to pinned memory, and one to the device.
HOST_BANDWIDTH = 7e9


@dataclass
class Account:
    tokens: int = 0  # of text that went through the base model for stage 1
    thrown_away: float = 0  # of those, the ones that were never trained on, held-out text included
    epochs: float = 0  # the most over any of them
    rounds: int = 0
    steps: dict[int, int] = field(default_factory=lambda: {1: 0, 2: 0})
    seconds: dict[int, float] = field(default_factory=lambda: {0: 0.0, 1: 0.0, 2: 0.0})  # by stage, and 0 for the text
    buffer_tokens: float = 0
    buffer_bytes: dict[str, float] = field(default_factory=dict)  # by place, of all ranks

    @property
    def minutes(self) -> float:
        return sum(self.seconds.values()) / 60


@dataclass
class AmpleData:
    """Stands for the user's, which is taken not to run out."""

    tokens: int
    targets: int
    distinct_share: float = 1


@dataclass(kw_only=True, eq=False)
class _Chat(Claim):
    end: int


@dataclass(frozen=True)
class _Shard:
    tokens: int
    target_share: float
    seconds: float
    is_cut: bool


class Rehearsal:
    """One rank is played, and the others are taken to be like it."""

    def __init__(self, forecast: Forecast, room: Room) -> None:
        self.forecast, self.room, self.account = forecast, room, Account()
        self.estimate, self.config = forecast.estimate, forecast.estimate.config
        self._random, self._making = np.random.default_rng(0), 0.0
        self._played: dict[str, tuple[int, _Shard]] = {}

    def play(self) -> Account:
        config, account, forecast = self.config, self.account, self.forecast
        allowed = None if config.num_steps else config.minutes * 60  # type: ignore[operator]
        stage1, layers = config.stage2_start_step, tuple({FINAL, *forecast.drafter.aux_layers})
        sizing = self._sizing(allowed or math.inf, stage1, layers)
        prompt = PROMPT_TOKENS if sizing.supply and sizing.supply.is_generated else self.estimate.longest_prompt / 2
        self._making, seconds = sizing.costs.token, sizing.costs.steps | {2: forecast.stage2_step(prompt)}
        sizing.costs.steps[2] = seconds[2]
        course = Course(
            PlanRecord(),
            config,
            self.estimate.world.size,
            forecast.step_targets,
            sizing.costs,
            lambda: (allowed or 0) - 60 * account.minutes,
            allowed,
            0,
            stage1,
            config.regenerate or not config.data_path,
            sizing.supply,
        )
        step, each = 0, token_bytes(self.estimate, len(sizing.layers))
        while True:
            if course.wants_text(step):
                course.fill(step, 0, [*sizing.layers], self._generate if not config.data_path else self._prefill)
            if not step:
                course.revise(0)
                course.start_timing()
            pace, current = course.pace_at(step), course.round_at(step)
            if step >= pace.num_steps:
                break
            stage = 1 if step < pace.stage2_start_step else 2
            ends = pace.stage2_start_step, pace.num_steps, current.step + current.steps if current else 0
            steps = min(end - step for end in ends if end > step)
            steps = min(steps, math.ceil(allowed / STRIDES / seconds[stage])) if allowed else steps
            account.seconds[stage] += steps * seconds[stage]
            if stage == 1 and current and self.estimate.backend.has_own_memory and each:
                held = current.tokens * each / self.room.ranks
                fetched = 1 if sizing.on_disk else max(1 - self.room.device / held, 0)
                account.seconds[1] += steps * fetched * held / course.epoch_steps(current) / HOST_BANDWIDTH
            account.steps[stage], step = account.steps[stage] + steps, step + steps
            course.stepped(step, stage, steps)
        self._close(course, sizing, each)
        return account

    def _sizing(self, seconds: float, stage1: int | None, layers: tuple[int, ...]) -> supply.Sizing:
        config, forecast = self.config, self.forecast
        if config.data_path or config.use_dummy_dataset:
            data = AmpleData(2**60, int(2**60 / self.estimate.lengths.tokens_per_target))
            tokens = (
                supply.replayed_tokens(config, data, stage1) if config.replay_tokens is None else config.replay_tokens
            )
            return supply.of_data(forecast, self.room, data, tokens * bool(config.data_path), seconds, stage1, layers)
        most = config.corpus_tokens or (math.inf if stage1 is None else supply.own_tokens(config, stage1))
        return supply.of_own_corpus(forecast, self.room, most, seconds, layers, self.estimate.every_layer)

    def _close(self, course: Course, sizing: supply.Sizing, each: int) -> None:
        account, rounds = self.account, course.record.rounds
        held_out = 0 if self.config.data_path else self.config.validation_share
        account.rounds, account.tokens = len(rounds), course.made_tokens
        for current, last in zip(rounds, [*(later.step for later in rounds[1:]), account.steps[1]]):
            epochs = (last - current.step) / course.epoch_steps(current)
            account.epochs = max(account.epochs, epochs)
            account.thrown_away += current.tokens * (held_out + (1 - held_out) * max(1 - epochs, 0))
            account.buffer_tokens = max(account.buffer_tokens, current.tokens * bool(each))
        size = account.buffer_tokens * each
        on_device = min(size, self.room.device * self.room.ranks)
        places = {"on disk": size} if sizing.on_disk else {"on the GPUs": on_device, "in host memory": size - on_device}
        account.buffer_bytes = {place: size for place, size in places.items() if size}

    def _prefill(self, lap: Lap) -> tuple[list[Lot], int]:
        tokens = len(lap.rows) * supply.recorded_length(self.config, self.estimate.context_length)
        self.account.seconds[0] += tokens * self._making
        return [Lot(lap.rows.start, len(lap.rows), tokens)], int(tokens / self.estimate.lengths.tokens_per_target)

    def _generate(self, lap: Lap) -> tuple[list[Lot], int]:
        """A long run has many laps that are much alike, and one stands for those that the clock does not cut."""
        key = f"{len(lap.rows):.1e} {lap.room:.1e}"
        rows, played = self._played.get(key, (0, None))
        if played is None or replace(lap, room=math.inf).is_enough(played.tokens, played.seconds):
            rows, played = len(lap.rows), self._batch(lap)
            if not played.is_cut or played.tokens >= lap.room:
                self._played[key] = rows, played
        scale = len(lap.rows) / rows
        self.account.seconds[0] += played.seconds * scale
        tokens = played.tokens * len(lap.rows) / math.ceil(rows / lap.ranks)
        kept = min(tokens, lap.wanted)
        self.account.thrown_away += tokens - kept
        return [Lot(lap.rows.start, len(lap.rows), math.ceil(kept), played.is_cut)], int(kept * played.target_share)

    def _batch(self, lap: Lap) -> _Shard:
        estimate, backend, pooling = self.estimate, self.estimate.backend, self.config.tp_size
        chats = [self._chat() for _ in range(math.ceil(len(lap.rows) / lap.ranks) * pooling)]
        longest, mean = max(chat.most for chat in chats), sum(chat.most for chat in chats) / len(chats)
        rows, slots = estimate.batch(len(chats), longest, mean)
        page, bucket = backend.page_slots, backend.pool_bucket(slots)
        scheduler, waiting = Scheduler[_Chat](rows, ceil_div(slots, page), page), deque(chats)
        seconds, tokens, is_cut, has_finished = 0.0, 0, False, False
        while not is_cut:
            for chat in scheduler.arrange(waiting, PASSES):
                tokens += chat.length * (chat.length == PROMPT_TOKENS)
                seconds += self.forecast.prefill(chat.length / pooling, self.forecast.in_8_bits)
            if not (running := scheduler.running):
                break
            if not estimate.footprint.is_paged:
                read = len(running) * max(chat.length for chat in running)
            elif backend.has_own_memory:  # the pool, up to its last page in use
                read = min(round_up(page * max(max(chat.pages) for chat in running), bucket), slots)
            else:
                read = sum(chat.length for chat in running)
            size = min(backend.batch_rows(len(running), True), rows)
            seconds += PASSES * self.forecast.decoding_pass(size, read, self.forecast.in_8_bits)
            for chat in running:
                tokens += min(PASSES, chat.end - chat.length)
                chat.length = min(chat.length + PASSES, chat.end)
                chat.is_done = chat.length == chat.end
                has_finished |= chat.is_done
            is_cut = has_finished and lap.is_enough(tokens // pooling, seconds)
        return _Shard(tokens // pooling, sum(chat.length - PROMPT_TOKENS for chat in chats) / tokens, seconds, is_cut)

    def _chat(self) -> _Chat:
        length, typical = self.config.answer_length, self.forecast.answer_tokens
        answer = min(self._random.lognormal(math.log(typical) - SPREAD**2 / 2, SPREAD), length)
        most = PROMPT_TOKENS + length + (latest_answer(length) if self._random.random() < FOLLOW_UP_SHARE else 0)
        most = min(most, self.estimate.context_length)
        return _Chat(
            length=PROMPT_TOKENS, most=most, end=max(min(PROMPT_TOKENS + int(answer), most), PROMPT_TOKENS + 1)
        )
