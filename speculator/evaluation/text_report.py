"""An evaluation as text for the terminal."""

from collections.abc import Sequence
from typing import Any

from speculator.decoding.model_sampling import left_out_sentence
from speculator.evaluation.intervals import with_interval

COLUMNS = {
    "prompts": "prompts",
    "acceptance_length": "acceptance",
    "tree_size": "tree size",
    "chain_acceptance_length": "chain",
    "lookup_acceptance_length": "lookup",
    "speedup": "speed-up",
    "mismatches": "mismatches",
}


def printable(name: str) -> str:
    """A user's name for something, without the control characters that a terminal obeys and SVG forbids."""
    return "".join(character if character.isprintable() else " " for character in name)


def sentence(result: dict[str, Any]) -> str:
    acceptance = (
        f"{result['acceptance_length']:.2f} tokens a pass "
        f"({result['chain_acceptance_length']:.2f} for the drafter's chain alone)"
    )
    if result["speedup"] is None:
        return f"{acceptance}. Decoding was not timed."
    wrong = result["mismatches"]
    checked = {None: "sampling the model's own distribution", 0: "with no mismatch", 1: "with 1 mismatch"}
    against = f" against {reference}" if (reference := result.get("checked_against")) else ""
    return (
        f"{result['speedup']:.2f} times the speed of plain decoding, at {acceptance}, "
        f"{checked.get(wrong, f'with {wrong} mismatches')}{against}."
    )


def before_and_after(result: dict[str, Any]) -> str:
    if "chain_acceptance_length_before" not in result:
        return ""
    return (
        f"A chain gave {result['chain_acceptance_length_before']:.2f} tokens a pass with the model's own head, and "
        f"gives {result['chain_acceptance_length']:.2f} after training."
    )


def table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return [row[0].ljust(widths[0]) + "".join(x.rjust(n + 3) for x, n in zip(row[1:], widths[1:])) for row in rows]


def by_position(shares: Sequence[float]) -> str:
    return f"Passes that accept the draft token at each position: {', '.join(f'{share:.0%}' for share in shares)}."


def details(result: dict[str, Any]) -> list[str]:
    """An evaluation of the first release has none of these."""
    if "acceptance_by_position" not in result:
        return []
    contexts = (f"{row['chain_acceptance_length']:.2f} up to {row['up_to']:,}" for row in result["context_lengths"])
    worth, drafted = result["draft_tokens_worth_serving"], result["draft_tokens"]
    on_cpu = result["draft_tokens_worth_serving_on_cpu"]
    further = " More may pay: measure with --draft_tokens." * (worth == drafted)
    lines = [
        by_position(result["acceptance_by_position"]),
        f"Of {drafted} draft tokens, an engine should serve about {worth} on a GPU and {on_cpu} on a CPU.{further}",
        f"The chain by tokens of context: {', '.join(contexts) or 'no pass verified a draft'}.",
    ]
    if intervals := {key: interval for key in COLUMNS if (interval := result["intervals"].get(key))}:
        listed = ", ".join(f"{COLUMNS[key]} {with_interval(result[key], x)}" for key, x in intervals.items())
        lines.append(f"With 95% intervals: {listed}.")
    if left_out := result["generation_config_left_out"]:
        lines.append(printable(left_out_sentence(left_out)))
    return lines


def summary(result: dict[str, Any]) -> str:
    rows = [["", *COLUMNS.values()]]
    for name, figures in [*result["categories"].items(), ("all", result)]:
        values = (figures[key] for key in COLUMNS)
        cells = (f"{x:.2f}" if isinstance(x, float) else "-" if x is None else str(x) for x in values)
        rows.append([printable(name), *cells])
    lines = [*table(rows), "", *details(result)]
    lines += [
        f"Mismatch at token {item['position']}, where the two logits differ by {item['logit_gap']:.2g}: "
        f"{item['prompt'][:60]!r}"
        for item in result["mismatch_list"]
        if not item.get("tie")
    ]
    if result.get("ties"):
        lines.append(f"Answers that part from plain decoding's where two logits tie within rounding: {result['ties']}.")
    if change := before_and_after(result):
        lines += ["", change]
    if result["baseline"]:
        speed = "{tokens_per_second:.1f} tokens/s on {device}. The faster plain decoder was {baseline}."
        lines += ["", sentence(result), speed.format_map(result)]
    return "\n".join(lines)
