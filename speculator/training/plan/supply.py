"""What text a run can have, and what it keeps of that text's hidden states."""

import math
from dataclasses import dataclass
from typing import Protocol

from speculator.settings.train import TrainConfig
from speculator.storage.plan_file import RECORDED_LENGTH
from speculator.training.plan.course import EPOCHS, Costs, Supply, passes_over, stage1_targets
from speculator.training.plan.forecast import Forecast
from speculator.training.plan.room import Room, token_bytes

# The forecast of the text that a budget buys may be this many times too low.
MARGIN = 2


class Data(Protocol):
    """The user's, as a Corpus tells of it."""

    tokens: int
    targets: int

    @property
    def distinct_share(self) -> float: ...


@dataclass(frozen=True)
class Sizing:
    costs: Costs
    supply: Supply | None  # None where the base model reads each row in the step that needs it
    layers: tuple[int, ...] = ()  # whose states are kept
    on_disk: bool = True


def recorded_length(config: TrainConfig, context_length: int) -> int:
    return min(max(config.seq_length, RECORDED_LENGTH), context_length)


def of_own_corpus(
    forecast: Forecast, room: Room, tokens: float, seconds: float, needed: tuple[int, ...], every: tuple[int, ...]
) -> Sizing:
    """With the layers of `every` family, where the disk has room, one corpus serves them all."""
    config, estimate = forecast.estimate.config, forecast.estimate
    costs, share = forecast.costs(generates=True), forecast.answer_tokens / forecast.chat_tokens
    likely = _likely(forecast, costs, share, tokens, seconds)
    layers = every if likely * token_bytes(estimate, len(every)) <= room.disk else needed
    on_disk, held, shard = _held(forecast, room, likely, token_bytes(estimate, len(layers)))
    if not held:
        costs, layers, held, shard = forecast.costs(generates=True, online=True), (), math.inf, math.inf
    # The clock cuts off rows that are too many, but a count of tokens leaves them unused.
    row = forecast.chat_tokens if tokens == math.inf else forecast.chat_tokens + config.answer_length
    return Sizing(costs, Supply(tokens, row, share, True, held, shard, config.generation_batch_size), layers, on_disk)


def own_tokens(config: TrainConfig, stage1: int) -> int:
    """For a run whose steps are given."""
    return max(stage1_targets(config, stage1) // EPOCHS, 6 * config.answer_length)


def replayed_tokens(config: TrainConfig, data: Data, stage1: int | None) -> int:
    """Storing states pays from the second epoch on."""
    return data.tokens if stage1 is None or data.targets < stage1_targets(config, stage1) else 0


def of_data(
    forecast: Forecast, room: Room, data: Data, tokens: int, seconds: float, stage1: int | None, needed: tuple[int, ...]
) -> Sizing:
    """Tokens are counted in whole chats, though only one copy of a shared prefix takes time and room."""
    config, estimate = forecast.estimate.config, forecast.estimate
    if not tokens:
        return Sizing(forecast.costs(generates=False, online=True), None)
    costs, share = forecast.costs(False, data.distinct_share), data.targets / data.tokens
    likely = _likely(forecast, costs, share, tokens, seconds)
    on_disk, held, shard = _held(forecast, room, likely, token_bytes(estimate, len(needed)) * data.distinct_share)
    if not held:
        return of_data(forecast, room, data, 0, seconds, stage1, needed)
    passes = 1 if stage1 is None else passes_over(tokens, int(tokens * share), stage1_targets(config, stage1), held)
    row = recorded_length(config, estimate.context_length)
    return Sizing(costs, Supply(tokens * passes, row, share, False, held, shard), needed, on_disk)


def _likely(forecast: Forecast, costs: Costs, target_share: float, tokens: float, seconds: float) -> float:
    training = EPOCHS * target_share / forecast.step_targets * costs.steps[1]
    return min(tokens, MARGIN * seconds / (costs.token + training))


def _held(forecast: Forecast, room: Room, likely: float, each: float) -> tuple[bool, float, float]:
    """Whether on disk, the tokens that the buffer holds, and the most of a shard. It is of no use under one step's."""
    on_disk, held = room.choose(likely, each)
    # A shard waits in memory until it is written.
    shard = forecast.estimate.backend.held_states_bytes / each if on_disk else held
    return on_disk, held * (held >= min(forecast.step_targets, likely)), shard
