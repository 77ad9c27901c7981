"""What is said of the figures that an engine gave: those of `bench`, of `tune` and of a run's forecast."""

from collections.abc import Iterator

from speculator.engines import SERVERS
from speculator.evaluation.sections import Section, by_position, cell
from speculator.evaluation.stored_figures import Bench, Forecast, Level, Trial, Tuning

# Of a draft token, given that those before it were accepted.
ACCEPTANCE_RATES = 0.3, 0.5, 0.7


def bench_section(result: Bench) -> Section:
    conditions = f"{result.model}, {result.prompts} prompts, {_sampling(result)}. Intervals are of 95%."
    rows = [_bench_row(level) for level in result.concurrencies]
    return Section(f"Measured in {result.engine or 'a server'}", conditions, rows, list(_bench_remarks(result)))


def _bench_row(level: Level) -> dict[str, str]:
    row = {
        "concurrency": str(level.concurrency),
        "acceptance length": cell(level.acceptance_length, level.intervals.get("acceptance_length")),
        "tokens/s": f"{level.tokens_per_second:.1f}",
        "latency, s": cell(level.latency_median),
        "90% within": cell(level.latency_p90),
    }
    if level.baseline:
        row["baseline tokens/s"] = f"{level.baseline.tokens_per_second:.1f}"
        row["its latency"] = cell(level.baseline.latency_median)
        row["speed-up"] = cell(level.speedup, level.intervals.get("speedup"))
    return row


def _bench_remarks(result: Bench) -> Iterator[str]:
    levels, end = result.concurrencies, result.speedup_ends_at
    first = levels[0]
    if first.speedup is None:
        yield "The speed-up was not measured. That needs --baseline_server, or a saved --baseline."
    elif end == first.concurrency:
        yield f"The drafter does not pay at a concurrency of {end}: {first.speedup:.2f} times the speed."
    else:
        until = f"ends at a concurrency of {end}" if end else f"lasts up to {levels[-1].concurrency}, the most tried"
        yield f"{first.speedup:.2f} times the speed at a concurrency of {first.concurrency}. It {until}."
    if result.baseline_file:
        yield "The baseline was measured earlier, so a change in the machine's speed is part of the speed-up."
    if all(level.acceptance_length is None for level in levels):
        yield (
            "The server counted no drafts: it has no drafter, or does not show its counters. "
            "An export's README.md has the command that serves it."
        )
    elif first.acceptance_by_position:
        yield by_position(first.acceptance_by_position)
    if first.differing_answers:
        yield f"Greedy answers unlike the baseline's, as rounding can cause: {first.differing_answers}."
    for level in levels:
        if level.prompts_left_out:
            yield (
                f"At concurrency {level.concurrency}, the figures leave out {level.prompts_left_out} of "
                f"{result.prompts} prompts: those sent together with a request that failed."
            )
    if result.failures:
        yield f"Failed requests: {len(result.failures)}. The first: {result.failures[0]}"


def _sampling(result: Bench | Tuning) -> str:
    settings = [f"{name} {value:g}" for name in ("temperature", "top_p", "top_k") if (value := getattr(result, name))]
    if result.generation_config:
        settings.append("the server's own sampling")
    return f"up to {result.max_new_tokens} new tokens each, {', '.join(settings) or 'greedy'}"


def tuning_outcome(result: Tuning) -> str:
    """It names no path, since a model card has it."""
    engine, best, level = SERVERS[result.engine].title, result.best, result.confirmation
    plain = f"Nothing beat plain {engine} on {result.model}, so the command is the plain server's."
    if not (best and level and level.baseline):
        return f"{plain} No candidate could be measured."
    speedup = cell(level.speedup, level.intervals["speedup"])
    conditions = (
        f"{level.tokens_per_second:.1f} tokens/s against {level.baseline.tokens_per_second:.1f}, on {result.machine}; "
        f"{result.confirmation_prompts} prompts, {result.concurrency} at a time, {_sampling(result)}"
    )
    if result.drafts:
        return f"{engine} serves {result.model} {speedup} times as fast with {_named(best)}: {conditions}."
    return f"{plain} The best was {_named(best)}, at {speedup} times its speed: {conditions}."


def _named(trial: Trial) -> str:
    return f"{trial.candidate} ({trial.draft})"


def tuning_section(result: Tuning) -> Section:
    conditions = (
        f"each on the same {result.trial_prompts} prompts of up to {result.trial_tokens} new tokens. The best was then "
        "confirmed on others, with a 95% interval."
    )
    rows = [
        {
            "candidate": trial.candidate,
            "settings": str(trial.draft or ""),
            "acceptance length": cell(trial.acceptance_length),
            "speed-up": "failed" if trial.failure else cell(trial.speedup),
        }
        for trial in result.trials
    ]
    remarks = [f"{_named(trial)} failed. {trial.failure}" for trial in result.trials if trial.failure]
    if result.untried:
        remarks.append(f"There was no time for {', '.join(result.untried)}. Give more minutes.")
    if result.confirmation and (count := result.confirmation.differing_answers):
        remarks.append(f"Greedy answers unlike the plain server's, as rounding can cause: {count}.")
    return Section(f"Trials in {SERVERS[result.engine].title}", conditions, rows, remarks)


def forecast_section(result: Forecast) -> Section:
    tokens, rows, best = result.max_new_tokens, [], dict.fromkeys(ACCEPTANCE_RATES, 0.0)
    for cost in result.costs:
        row = {"draft tokens": str(cost.draft_tokens), "breaks even at": cell(cost.break_even(tokens))}
        for rate in ACCEPTANCE_RATES:
            length = sum(rate**position for position in range(cost.draft_tokens + 1))
            row[f"{rate:.0%} accepted"] = f"{cost.speedup(length, tokens):.2f}x at {length:.2f}"
            best[rate] = max(best[rate], cost.speedup(length, tokens))
        rows.append(row)
    low, middle, high = best.values()
    conditions = (
        f"the acceptance length at which the {result.method} drafter breaks even, and its speed-up at others. The "
        f"plain server gives {result.plain_tokens_per_second:.1f} tokens/s on {result.machine}."
    )
    remarks = [
        f"Expect a speed-up of {low:.2f} to {middle:.2f} from a short run, and {high:.2f} from one as long as a "
        "published drafter's."
    ]
    if middle <= 1:
        remarks.append("A short run will not pay here. `speculator tune --candidates` tries what needs no training.")
    return Section(f"Forecast for {SERVERS[result.engine].title}", conditions, rows, remarks)
