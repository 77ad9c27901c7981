"""What is said of an evaluation and of a benchmark. The terminal and the HTML report show the same sections."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from speculator.decoding.model_sampling import left_out_sentence
from speculator.drafters.model_card import printable
from speculator.evaluation.stored_figures import TITLES, Bench, Evaluation, Level


@dataclass(frozen=True)
class Section:
    title: str
    conditions: str
    rows: list[dict[str, str]]  # each by the titles of the columns
    remarks: list[str]

    def __str__(self) -> str:
        """Users' text is in it, without the control characters that a terminal obeys."""
        rows = [list(self.rows[0]), *([printable(cell) for cell in row.values()] for row in self.rows)]
        widths = [max(map(len, column)) for column in zip(*rows)]
        table = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
        return "\n".join(map(printable, [f"{self.title}: {self.conditions}", "", *table, "", *self.remarks]))


def outcome(result: Evaluation) -> str:
    before = result.chain_acceptance_length_before
    change = f" (from {before:.2f} tokens a pass with the model's own head)" if before else ""
    acceptance = (
        f"Acceptance length {result.chain_acceptance_length:.2f}{change}. "
        f"With our tree and lookup, {result.acceptance_length:.2f}"
    )
    if result.speedup is None:
        return f"{acceptance}. Decoding was not timed."
    checked = {None: "sampling the model's own distribution", 0: "with no mismatch", 1: "with 1 mismatch"}
    against = f" against {result.checked_against}" if result.checked_against else ""
    return (
        f"{acceptance} and {result.speedup:.2f} times the speed of plain decoding, "
        f"{checked.get(result.mismatches, f'with {result.mismatches} mismatches')}{against}."
    )


def evaluation_section(result: Evaluation) -> Section:
    sampling = f"temperature {result.temperature:g}" if result.temperature else "greedy"
    conditions = f"{result.prompts} prompts, up to {result.max_new_tokens} new tokens each, {sampling}."
    rows = [
        {"": name} | {title: _cell(getattr(figures, key)) for key, title in TITLES.items()}
        for name, figures in [*result.categories.items(), ("all", result)]
    ]
    return Section(f"Measured on {result.device}", conditions, rows, list(_evaluation_remarks(result)))


def _evaluation_remarks(result: Evaluation) -> Iterator[str]:
    if known := [key for key in TITLES if result.intervals.get(key)]:
        cells = (f"{TITLES[key]} {_cell(getattr(result, key), result.intervals[key])}" for key in known)
        yield f"With 95% intervals: {', '.join(cells)}."
    if result.context_lengths:
        yield _by_position(result.acceptance_by_position)
        contexts = (f"{row.chain_acceptance_length:.2f} up to {row.up_to:,}" for row in result.context_lengths)
        yield f"Acceptance length by tokens of context: {', '.join(contexts)}."
    if result.generation_config_left_out:
        yield left_out_sentence(result.generation_config_left_out)
    for item in result.mismatch_list:
        if not item.tie:
            yield f"Mismatch at token {item.position}, by {item.logit_gap:.2g} in logits: {item.prompt[:60]!r}"
    if ties := sum(item.tie for item in result.mismatch_list):
        yield f"Answers that part from plain decoding's at a tie within rounding: {ties}."
    if result.tokens_per_second:
        yield f"Our decoder gave {result.tokens_per_second:.1f} tokens/s. The faster plain one was {result.baseline}."


def bench_section(result: Bench) -> Section:
    settings = [f"{name} {value:g}" for name in ("temperature", "top_p", "top_k") if (value := getattr(result, name))]
    if result.generation_config:
        settings.append("the server's own sampling")
    conditions = (
        f"{result.model}, {result.prompts} prompts, up to {result.max_new_tokens} new tokens each, "
        f"{', '.join(settings) or 'greedy'}. Intervals are of 95%."
    )
    rows = [_bench_row(level) for level in result.concurrencies]
    return Section(f"Measured in {result.engine or 'a server'}", conditions, rows, list(_bench_remarks(result)))


def _bench_row(level: Level) -> dict[str, str]:
    row = {
        "concurrency": str(level.concurrency),
        "acceptance length": _cell(level.acceptance_length, level.intervals.get("acceptance_length")),
        "tokens/s": f"{level.tokens_per_second:.1f}",
        "latency, s": _cell(level.latency_median),
        "90% within": _cell(level.latency_p90),
    }
    if level.baseline:
        row["baseline tokens/s"] = f"{level.baseline.tokens_per_second:.1f}"
        row["its latency"] = _cell(level.baseline.latency_median)
        row["speed-up"] = _cell(level.speedup, level.intervals.get("speedup"))
    return row


def _bench_remarks(result: Bench) -> Iterator[str]:
    levels, end = result.concurrencies, result.speedup_ends_at
    first = levels[0]
    if first.speedup is None:
        yield "There is no speed-up without --baseline_server, a server of the same model with no drafter."
    elif end == first.concurrency:
        yield f"The drafter does not pay at a concurrency of {end}: {first.speedup:.2f} times the speed."
    else:
        until = f"ends at a concurrency of {end}" if end else f"lasts up to {levels[-1].concurrency}, the most tried"
        yield f"{first.speedup:.2f} times the speed at a concurrency of {first.concurrency}. It {until}."
    if all(level.acceptance_length is None for level in levels):
        yield (
            "The server counted no drafts: it has no drafter, or does not show its counters. "
            "An export's README.md has the command that serves it."
        )
    elif first.acceptance_by_position:
        yield _by_position(first.acceptance_by_position)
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


def _by_position(shares: Sequence[float]) -> str:
    return f"Acceptance rate at each draft position: {', '.join(f'{share:.0%}' for share in shares)}."


def _cell(value: float | None, interval: Sequence[float] | None = None) -> str:
    if not isinstance(value, float):
        return "-" if value is None else str(value)
    return f"{value:.2f} ({interval[0]:.2f} to {interval[1]:.2f})" if interval else f"{value:.2f}"


def summary(figures: dict[str, Any]) -> str:
    """An evaluation, for the terminal."""
    result = Evaluation.model_validate(figures)
    return f"{evaluation_section(result)}\n\n{outcome(result)}"
