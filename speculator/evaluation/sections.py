"""What is said of an evaluation. The terminal and the HTML report show the same sections."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from speculator.decoding.model_sampling import left_out_sentence
from speculator.drafters.model_card import printable
from speculator.evaluation.stored_figures import TITLES, Evaluation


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


def by_position(shares: Sequence[float]) -> str:
    return f"Acceptance rate at each draft position: {', '.join(f'{share:.0%}' for share in shares)}."


def cell(value: float | None, interval: Sequence[float] | None = None) -> str:
    if not isinstance(value, float):
        return "-" if value is None else str(value)
    return f"{value:.2f} ({interval[0]:.2f} to {interval[1]:.2f})" if interval else f"{value:.2f}"


def summary(figures: dict[str, Any]) -> str:
    """An evaluation, for the terminal."""
    result = Evaluation.model_validate(figures)
    return f"{evaluation_section(result)}\n\n{outcome(result)}"
