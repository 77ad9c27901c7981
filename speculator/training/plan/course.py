"""The course of a run: how much text to make, when to make more, and at which steps the stages end.

A run goes in rounds. Each fills the buffer with new text, and trains on that for a few epochs. Under a time budget the
clock decides, and every decision is recorded, so that a resume follows it. No tensor is touched here, which lets
`speculator plan` play a whole run against a simulated clock.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from fms_fsdp.arithmetic import ceil_div
from speculator.settings.train import TrainConfig
from speculator.storage.plan_file import Lot, Pace, PlanRecord, Round

# A round's text is meant for so many epochs. Past the most, a drafter memorises it.
EPOCHS, MOST_EPOCHS = 3, 4
# Stage 2 uses each costly token once. It matters less where stage 1 already read the model's own text.
STAGE2_SHARE = {"own text": 0.025, "other text": 0.1}
# Shares of the budget: for the last validations and checkpoint; a drift that is let pass; the span over which a step's
# time is averaged; and the longest prefill, which cannot be cut short.
CLOSING, DRIFT, HORIZON, LONGEST_PREFILL = 0.02, 0.015, 0.05, 0.05
# A round is full once less than this share is missing.
NEARLY = 0.05
# A round needs some targets, however late it is, unless the text seems to have none.
MOST_EMPTY_LAPS = 20
# A batch is slow while its last rows finish. So the clock gets more rows than it has time for, and cuts them off.
SPARE_ROWS, FEWEST_ROWS = 1.2, 2


@dataclass
class Costs:
    """In seconds. They are forecasts until the clock has measured them."""

    token: float  # of text, which all ranks make together
    steps: dict[int, float]  # by stage


@dataclass(frozen=True)
class Supply:
    """The text that a run can have."""

    tokens: float
    row_tokens: float  # of a generated row, a guess
    target_share: float  # of its tokens, also a guess
    is_generated: bool
    room: float  # the tokens that the buffer holds
    shard_tokens: float  # the most in one shard
    shard_rows: int = 2**31


@dataclass(frozen=True)
class Lap:
    """The rows of which every rank makes a shard at once."""

    rows: range
    ranks: int
    wanted: float  # tokens, past which whole rows are left out
    # A rank cuts its rows short once they fill its room, or once training on them would take all the time that is left.
    room: float
    seconds: float = math.inf
    training_seconds: float = 0  # for each token

    def rows_of(self, rank: int) -> range:
        return self.rows[len(self.rows) * rank // self.ranks : len(self.rows) * (rank + 1) // self.ranks]

    def is_enough(self, tokens: int, elapsed: float) -> bool:
        return tokens >= self.room or elapsed + tokens * self.ranks * self.training_seconds >= self.seconds


@dataclass
class Course:
    """All ranks make the same calls, and `left` gives them all the same seconds."""

    record: PlanRecord
    config: TrainConfig
    ranks: int
    step_targets: int
    costs: Costs
    left: Callable[[], float]
    allowed: float | None  # seconds, if the clock rules
    first_step: int  # of the run, or of its latest extension
    fixed_stage1: int | None  # its last step, if that is not the clock's to choose
    own_text: bool
    supply: Supply | None = None  # None where stage 1 reads the data as it is
    data_targets: float = math.inf  # of that data
    on_change: Callable[[], None] = lambda: None  # of the record

    def __post_init__(self) -> None:
        self._mark, self._measured = 0.0, {1: 0, 2: 0}
        self.expected_tokens = 1  # of the round that is being filled

    def pace_at(self, step: int) -> Pace:
        paces, given = self.record.paces, Pace(0, self.config.stage2_start_step, self.config.num_steps)
        if not self.allowed and not (paces and replace(paces[-1], step=0) == given):
            return given
        return next((pace for pace in reversed(paces) if pace.step <= step), paces[0])

    def round_at(self, step: int) -> Round | None:
        return next((each for each in reversed(self.record.rounds) if each.step <= step), None)

    def wants_text(self, step: int) -> bool:
        """Whether a round is to be filled before this step."""
        current = self.round_at(step)
        if self.supply is None or current is None:
            return bool(self.supply and not self.record.rounds)
        if current is not self.record.rounds[-1] or not current.steps:
            return not current.steps
        last = self.fixed_stage1 if self.fixed_stage1 is not None else math.inf
        last = self.record.paces[-1].stage2_start_step if self.allowed and self.record.paces else last
        if not self._text_left or step >= last or step < self.record.clocked_step:
            return False
        if current.step < self.first_step:
            return True
        is_over = step >= current.step + current.steps
        return is_over and (self.fixed_stage1 is not None or not self._lasts(step, self._stage1_seconds()))

    def fill(self, step: int, row: int, layers: list[int], make: Callable[[Lap], tuple[list[Lot], int]]) -> None:
        """Begin a round, or go on filling it. `make` gives a lap's shards and their targets."""
        rounds = self.record.rounds
        if not rounds or rounds[-1].steps:
            rounds.append(Round(step, row if rounds else 0, layers))
        current, self.record.clocked_step = rounds[-1], step if self.allowed else 0
        while lap := self._next_lap(current):
            before = self.left()
            lots, targets = make(lap)
            current.add(lots, targets, before - self.left())
            self.on_change()
        current.steps = self._steps_of(current)
        if self.record.paces:
            self.revise(step, force=True)
            self.start_timing()
        self.on_change()

    def start_timing(self) -> None:
        self._mark = self.left()

    def stepped(self, step: int, stage: int, steps: int = 1) -> None:
        """After so many steps, with the time since those before."""
        if not self.allowed or step <= self.record.clocked_step:
            return
        left = self.left()
        seconds, self._mark, count = max(self._mark - left, 1e-6), left, self._measured[stage]
        if not count and stage == 1:  # which warms up
            seconds = min(seconds, 3 * steps * self.costs.steps[1])
        weight = min(max(1 / max(count, 1), seconds / (HORIZON * self.allowed)), 1)
        self.costs.steps[stage] += weight * (seconds / steps - self.costs.steps[stage])
        self._measured[stage] += 1
        self.revise(step)

    def revise(self, step: int, force: bool = False) -> None:
        """Move the ends of the stages, if they would miss their deadlines."""
        paces = self.record.paces
        if not self.allowed or step < self.record.clocked_step or (paces and paces[-1].num_steps < step):
            return
        left, costs = self.left() - CLOSING * self.allowed, self.costs.steps
        if paces and paces[-1].stage2_start_step <= step > self.first_step:
            end = paces[-1].stage2_start_step
        else:
            steps, seconds = self._stage1(step, left - self._stage2_reserve)
            end, left = step + steps, left - seconds
        done = max(step - end, 0)
        if (share := self.config.stage2_share) is not None and self.fixed_stage1 is None:
            left = min(left, share * self.allowed - done * costs[2])
        least = int(not done and (bool(self._stage2_reserve) or end == self.first_step))
        pace = Pace(step, end, end + done + max(math.floor(left / max(costs[2], 1e-6)), least))
        if paces and not force:
            first, last = end - paces[-1].stage2_start_step, pace.num_steps - paces[-1].num_steps
            if abs(first) * costs[1] + abs(last - first) * costs[2] <= DRIFT * self.allowed:
                return
        paces[:] = [*(each for each in paces if each.step < step), pace]
        self.record.clocked_step = step
        self.on_change()

    def epoch_steps(self, current: Round | None) -> float:
        targets = current.targets * (1 - self.config.validation_share) if current else self.data_targets
        return max(targets / self.step_targets, 1 / MOST_EPOCHS)

    @property
    def made_tokens(self) -> int:
        return sum(each.tokens for each in self.record.rounds)

    @property
    def _text_left(self) -> float:
        return max(self.supply.tokens - self.made_tokens, 0) if self.supply else 0

    @property
    def _stage2_reserve(self) -> float:
        """Unless it is asked for, there is no stage 2 where one step would take more than its share."""
        share, step = self.config.stage2_share, self.costs.steps[2]
        if share is not None:
            return share and max(share * (self.allowed or 0), step)
        seconds = STAGE2_SHARE["own text" if self.own_text else "other text"] * (self.allowed or 0)
        return seconds * (step <= seconds and self.fixed_stage1 is None)

    def _stage1_seconds(self) -> float:
        return self.left() - CLOSING * (self.allowed or 0) - self._stage2_reserve

    def _measure(self) -> tuple[float, float, float]:
        """The seconds to make a token, the steps of one epoch for each token, and the tokens in a row."""
        assert self.supply
        latest = next((each for each in reversed(self.record.rounds) if each.tokens), None)
        if latest is None:
            return self.costs.token, self.supply.target_share / self.step_targets, self.supply.row_tokens
        whole = [lot for lot in latest.shards if lot.is_whole and self.supply.is_generated]
        row = sum(lot.tokens for lot in whole) / sum(lot.rows for lot in whole) if whole else self.supply.row_tokens
        return latest.seconds / latest.tokens or self.costs.token, self.epoch_steps(latest) / latest.tokens, row

    def _epochs(self) -> float:
        """A trained start knows most of a general corpus, and soon memorises the rest. So it repeats a text for no
        longer than that took to make."""
        config, (making, epoch, _) = self.config, self._measure()
        if not config.init_from or config.data_path or config.has_examples:
            return EPOCHS
        return min(max(making / (epoch * self.costs.steps[1]), 1), EPOCHS)

    def _next_lap(self, current: Round) -> Lap | None:
        assert self.supply
        supply, (making, epoch, row_tokens) = self.supply, self._measure()
        room, seconds, training = supply.room - current.tokens, math.inf, self._epochs() * epoch * self.costs.steps[1]
        wanted = room
        if self.allowed and self.fixed_stage1 is None:
            seconds = self._stage1_seconds() - current.tokens * training
            wanted = min(room, seconds / (making + training))
        is_begun = current.targets or len(current.shards) > MOST_EMPTY_LAPS * self.ranks
        if not self._text_left or (is_begun and wanted < NEARLY * current.tokens):
            return None
        self.expected_tokens = current.tokens + int(max(min(wanted, self._text_left), 1))
        if self.allowed and not supply.is_generated:
            wanted = min(wanted, LONGEST_PREFILL * self.allowed / making)
        wanted = min(wanted, self.ranks * supply.shard_tokens)
        if supply.is_generated:
            rows = math.ceil(min(wanted * (SPARE_ROWS if self.allowed else 1), self._text_left * 1.02) / row_tokens)
        else:
            rows = math.ceil(min(wanted, self._text_left) / row_tokens)
        rows = min(max(rows, FEWEST_ROWS if supply.is_generated else 1), self.ranks * supply.shard_rows)
        first = next((each.shards[-1].stop for each in reversed(self.record.rounds) if each.shards), 0)
        each_rank = min(room / self.ranks, supply.shard_tokens)
        return Lap(range(first, first + rows), self.ranks, self._text_left, each_rank, seconds, training)

    def _steps_of(self, current: Round) -> int:
        """Text that will run out is spread over all the steps."""
        share = current.tokens / (current.tokens + self._text_left or 1)
        if self.fixed_stage1 is not None:
            return max(round((self.fixed_stage1 - current.step) * share), 1)
        epoch = self.epoch_steps(current)
        spread = share and (self._stage1_seconds() - self._text_left * self._measure()[0]) * share / self.costs.steps[1]
        return max(math.floor(min(max(self._epochs() * epoch, spread), MOST_EPOCHS * epoch)), 1)

    def _lasts(self, step: int, seconds: float) -> bool:
        """Whether the text at hand does for so many more seconds of training."""
        current = self.round_at(step)
        if current is None or not self._text_left:
            return True
        last = current.step + MOST_EPOCHS * self.epoch_steps(current)
        return seconds - (last - step) * self.costs.steps[1] <= DRIFT * (self.allowed or 0)

    def _stage1(self, step: int, seconds: float) -> tuple[int, float]:
        """The steps that are left of it, and the seconds that they and their text will take."""
        current, each, making = self.round_at(step), self.costs.steps[1], self._measure()[0] if self.supply else 0
        if self.fixed_stage1 is not None:
            return max(self.fixed_stage1 - step, 0), (self.fixed_stage1 - step) * each + self._text_left * making
        if current is None or self._lasts(step, seconds):
            most = (current.step if current else 0) + MOST_EPOCHS * self.epoch_steps(current) - step
            steps = max(math.floor(min(seconds / each, most)), int(step == self.first_step))
            return steps, steps * each
        own, tokens = max(current.step + current.steps - step, 0), current.tokens / current.steps
        later = max(math.floor(min((seconds - own * each) / (each + tokens * making), self._text_left / tokens)), 1)
        return own + later, own * each + later * (each + tokens * making)


def stage1_targets(config: TrainConfig, last_step: int) -> int:
    return min(last_step, config.num_steps or last_step) * config.global_batch_size * config.seq_length


def passes_over(tokens: int, targets: int, trained_targets: int, room: float) -> int:
    """Data that outgrows the buffer is read again rather than memorised a buffer at a time."""
    return 1 if tokens <= room else max(ceil_div(trained_targets, MOST_EPOCHS * max(targets, 1)), 1)
