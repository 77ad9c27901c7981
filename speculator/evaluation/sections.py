"""What is said of an evaluation. The terminal and the HTML report show the same sections."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from speculator.decoding.model_sampling import left_out_sentence
from speculator.drafters.model_card import printable
from speculator.evaluation.comparison import HELD_OUT, LOOKUP, START, Comparison
from speculator.evaluation.stored_figures import TITLES, Evaluation
from speculator.storage.updates import Ending


@dataclass(frozen=True)
class Section:
    title: str
    conditions: str
    rows: list[dict[str, str]]  # each by the titles of the columns
    remarks: list[str]

    def __str__(self) -> str:
        """Users' text is in it, without the control characters that a terminal obeys."""
        rows = [list(self.rows[0]), *([printable(text) for text in row.values()] for row in self.rows)]
        widths = [max(map(len, column)) for column in zip(*rows)]
        table = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
        return "\n".join(map(printable, [f"{self.title}: {self.conditions}", "", *table, "", *self.remarks]))


def outcome(result: Evaluation) -> str:
    before = result.chain_acceptance_length_before
    change = f" (from {before:.2f} at its start)" if before else ""
    where = f" on {result.on}" if result.on == HELD_OUT else ""
    acceptance = (
        f"Acceptance length {result.chain_acceptance_length:.2f}{change}{where}. "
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
    conditions = f"{result.prompts} {result.on}, up to {result.max_new_tokens} new tokens each, {sampling}."
    rows = [
        {"": name} | {title: cell(getattr(figures, key)) for key, title in TITLES.items()}
        for name, figures in [*result.categories.items(), ("all", result)]
    ]
    return Section(f"Measured on {result.device}", conditions, rows, list(_evaluation_remarks(result)))


def _evaluation_remarks(result: Evaluation) -> Iterator[str]:
    if known := [key for key in TITLES if result.intervals.get(key)]:
        cells = (f"{TITLES[key]} {cell(getattr(result, key), result.intervals[key])}" for key in known)
        yield f"With 95% intervals: {', '.join(cells)}."
    if result.context_lengths:
        yield by_position(result.acceptance_by_position)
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


def comparison_section(comparisons: Sequence[Comparison]) -> Section:
    rows = [
        {
            "on": f"{each.prompts} {each.on}",
            "beside": each.baseline,
            "acceptance length": cell(each.acceptance_length),
            "theirs": cell(each.baseline_acceptance_length),
            "difference": cell(each.difference, each.interval),
            "verdict": each.verdict,
        }
        for each in comparisons
    ]
    beaten = any(each.baseline == LOOKUP and each.loses() for each in comparisons)
    remarks = ["N-gram lookup is ahead here, and needs no drafter. `speculator tune` tries it in the engine."] * beaten
    return Section("Compared", "along the same answers, with 95% intervals of the difference.", rows, remarks)


def updates_section(endings: Mapping[int, Ending]) -> Section:
    rows = []
    for number, ending in endings.items():
        new = next((Comparison(**x) for x in ending.comparisons if (x["on"], x["baseline"]) == (HELD_OUT, START)), None)
        lengths = update_lengths(ending)
        rows.append(
            {"update": str(number), "date": ending.date[:10], "conversations": f"{ending.conversations:,}"}
            | {name: cell(length) for name, length in lengths.items()}
            | {"difference": cell(new.difference, new.interval) if new else "-", "outcome": ending.outcome}
        )
    remarks = [f"Update {number}: {x.reason}" for number, x in [*endings.items()][-3:] if x.outcome != "served"]
    return Section("Updates", "the acceptance length on each one's new held-out conversations.", rows, remarks)


def update_lengths(ending: Ending) -> dict[str, float | None]:
    """By what they are of."""
    own = {x["baseline"]: x for x in ending.comparisons if x["on"] == HELD_OUT}
    theirs = {name: own.get(name, {}).get("baseline_acceptance_length") for name in (START, LOOKUP)}
    return {
        "its drafter": own.get(LOOKUP, {}).get("acceptance_length"),
        "the one before": theirs[START],
        LOOKUP: theirs[LOOKUP],
    }


def by_position(shares: Sequence[float]) -> str:
    return f"Acceptance rate at each draft position: {', '.join(f'{share:.0%}' for share in shares)}."


def cell(value: float | None, interval: Sequence[float] | None = None) -> str:
    if not isinstance(value, float):
        return "-" if value is None else str(value)
    return f"{value:.2f} ({interval[0]:.2f} to {interval[1]:.2f})" if interval else f"{value:.2f}"


def summary(figures: dict[str, Any]) -> str:
    """An evaluation, for the terminal."""
    result = Evaluation.model_validate(figures)
    compared = [comparison_section(result.comparisons)] if result.comparisons else []
    return "\n\n".join(str(part).rstrip() for part in (evaluation_section(result), *compared, outcome(result)))
