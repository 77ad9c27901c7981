"""Fitting the corpus and the step counts to the time budget, from short timings."""

import logging
import math
from collections.abc import Callable

from fms_fsdp.backends.timing import Stopwatch, now
from fms_fsdp.base.trace import Trace
from fms_fsdp.data.stream.corpus import Corpus
from fms_fsdp.data.stream.shards import is_intact, tokens_in
from fms_fsdp.mesh import World
from speculator.drafters import FAMILIES
from speculator.settings.train import TrainConfig
from speculator.training.loop import REPORTS_PER_VALIDATION
from speculator.training.plan.run_plan import Plan
from speculator.training.traces.sources import Generating, TraceSource, step_parts
from speculator.training.trainer import Trainer

# With --num_steps, the corpus is sized for this many epochs.
EPOCHS = 3
# Stage 2 uses each costly token once. It matters less where stage 1 already read the model's own text.
STAGE2_SHARE = {"own text": 0.04, "other text": 0.15}
# Reports, validation and checkpoints.
OVERHEAD = 0.05
REPORTS = 50
FEW_STEPS = 50
# A shared machine's speed changes from second to second, so a long run times its steps for longer.
TIMED_SHARE, MOST_TIMED_STEPS = 0.03, 50
log = logging.getLogger(__name__)


def most_shard_rows(corpus_tokens: int, length: int) -> int:
    """Large batches generate fastest, but a corpus ends on a whole one."""
    return max(corpus_tokens // (2 * length), 2)


def corpus_tokens(plan: Plan, rate: Callable[[], float], length: int) -> int:
    """The size of the model's own corpus. `rate` measures the tokens that it writes in a second."""
    if plan.budgeted:
        tokens = rate() * plan.seconds_left * _corpus_share(plan)
        # The last shard overshoots by half its size, on average.
        tokens -= min(plan.config.generation_batch_size * length, tokens / 2) / 2
    else:
        tokens = _stage1_tokens(plan.config) / EPOCHS
    shards = plan.folder.corpus.glob("shard_*.arrow") if plan.record.extensions else ()
    return sum(map(tokens_in, filter(is_intact, shards))) + max(int(tokens), 4 * length)


def shard_rows(plan: Plan, shard: int, length: int) -> int:
    """Each extension has its own size of shard, which stays, so that a damaged one is written again as it was."""
    firsts, totals = [0, *plan.earlier("corpus_shards")], [0, *plan.earlier("corpus_tokens"), plan.config.corpus_tokens]
    part = max(number for number, first in enumerate(firsts) if first <= shard)
    added = (totals[part + 1] or 0) - ((totals[part] or 0) if firsts[part] else 0)
    return min(plan.config.generation_batch_size, most_shard_rows(added, length))


def replay_tokens(plan: Plan, corpus: Corpus, rate: Callable[[], float], fits: Callable[[int], bool]) -> int:
    """How much of the user's data to store with its hidden states. `rate` measures the tokens read in a second."""
    earlier = plan.earlier("replay_tokens")[-1:]
    if earlier == [0]:
        return 0
    if plan.budgeted:
        tokens = min(corpus.tokens, sum(earlier) + max(int(rate() * plan.seconds_left * _corpus_share(plan)), 1))
    else:  # storing pays from the second epoch on
        tokens = corpus.tokens if corpus.targets < _stage1_tokens(plan.config) else 0
    return max([*earlier, tokens if fits(tokens) else 0])


def _corpus_share(plan: Plan) -> float:
    return FAMILIES[plan.record.facts["drafter"]].corpus_share


def _stage1_tokens(config: TrainConfig) -> int:
    return min(config.stage2_start_step or 0, config.num_steps or 0) * config.global_batch_size * config.seq_length


def step_counts(
    trainer: Trainer, sources: dict[int, TraceSource], held_out: list[Trace], plan: Plan, own_text: bool
) -> dict[str, int]:
    """The steps of each stage that fit in the time left, and between reports. The trainer is thrown away."""
    config, world, done = plan.config, trainer.world, plan.start.step
    share = (
        STAGE2_SHARE["own text" if own_text else "other text"] if config.stage2_share is None else config.stage2_share
    )
    has_stage2 = share > 0 or config.stage2_start_step is not None
    for stage in (1, 2) if has_stage2 else (1,):
        if runner := sources[stage].runner:
            runner.start()
    start, rows = now(world.device), iter(range(0, 2**31, config.global_batch_size))

    def step(stage: int, row: int) -> None:
        trainer.step(step_parts(sources[stage], row, config, world, Stopwatch(world.device)), 0.0)

    first = _mean_seconds(lambda: step(1, next(rows)), world, plan.seconds_left * TIMED_SHARE)
    if config.stage2_share is None and config.stage2_start_step is None:
        has_stage2 = _affords(sources[2], plan.seconds_left * share)
    before = now(world.device)
    if has_stage2:
        step(2, 0)
    second = now(world.device) - before
    if held_out:
        trainer.validate(held_out)
    validation = now(world.device) - before - second
    # However long the corpus took, training keeps half of its share.
    seconds = max(plan.seconds_left, plan.seconds_allowed * (1 - _corpus_share(plan)) / 2)
    seconds = (seconds - (now(world.device) - start) - validation) * (1 - OVERHEAD)

    if config.stage2_start_step is None:
        stage2 = max(round(seconds * share / second), 1) if has_stage2 else 0
        stage1 = max(math.floor((seconds - stage2 * second) / first), 1)
    else:
        stage1 = max(config.stage2_start_step - done, 0)
        stage2 = max(math.floor((seconds - stage1 * first) / second), int(stage1 == 0))
    if stage1 + stage2 < FEW_STEPS:
        log.warning(
            "The time allows only %d steps, of %.2g seconds each, which teach a drafter little. Run the command again "
            "afterwards with more --minutes, on a machine that is not busy.",
            stage1 + stage2,
            first,
        )
    # A validation can cost several steps, so a short run reports less often.
    interval = max((stage1 + stage2) // REPORTS, math.ceil(validation / (first * OVERHEAD * REPORTS_PER_VALIDATION)), 1)
    return {"stage2_start_step": done + stage1, "num_steps": done + stage1 + stage2, "report_interval": interval}


def _mean_seconds(action: Callable[[], None], world: World, allowed: float) -> float:
    """On the slowest rank, after one run that warms it up."""
    action()
    start, runs, spent = now(world.device), 0, 0.0
    while not runs or (runs < MOST_TIMED_STEPS and spent < allowed):
        action()
        runs, spent = runs + 1, max(world.gather(now(world.device) - start))
    return spent / runs


def _affords(stage2: TraceSource, seconds: float) -> bool:
    """A step to time, and one to train on."""
    if isinstance(stage2, Generating) and 2 * (prefill := stage2.prefill_seconds()) > max(seconds, 0):
        log.info("Stage 2 is left out, since the prompts of one step would take %.0f seconds to read.", prefill)
        return False
    return True
