"""From answers to figures."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np

RESAMPLES, FEWEST_SAMPLES = 1000, 3
# A context's length is counted under the first of these that it does not pass.
CONTEXTS = [4**power for power in range(3, 13)]


@dataclass(frozen=True)
class Answer:
    passes: list[list[int]]  # the tokens of each forward pass of our decoder; the first is the prefill
    drafted: int
    prompt_length: int
    chain: list[int]  # how many tokens each verification would give in an engine
    lookup_passes: int
    seconds: float = 0.0
    plain_seconds: dict[str, float] = field(default_factory=dict)  # by decoder, for as many tokens as this answer has
    mismatch: dict[str, Any] | None = None
    checked_against: str | None = None
    baseline_passes: dict[str, int] = field(default_factory=dict)  # of other drafters' chains, by name


def figures_of(answers: Sequence[Answer], baseline: str | None, greedy: bool) -> dict[str, Any]:
    verified = [sum(answer.chain) for answer in answers]
    passes = [len(answer.passes) - 1 for answer in answers]
    ratios: dict[str, tuple[Sequence[float], Sequence[float]]] = {
        "chain_acceptance_length": (verified, [len(answer.chain) for answer in answers]),
        "acceptance_length": (verified, passes),
        "lookup_acceptance_length": (verified, [answer.lookup_passes for answer in answers]),
    }
    figures: dict[str, Any] = dict.fromkeys(["speedup", "tokens_per_second", "mismatches", "ties"])
    if baseline and answers:
        seconds = [answer.seconds for answer in answers]
        ratios["speedup"] = [answer.plain_seconds[baseline] for answer in answers], seconds
        figures["tokens_per_second"] = (sum(verified) + len(answers)) / sum(seconds)
        if greedy:
            ties = [answer.mismatch["tie"] for answer in answers if answer.mismatch]
            figures |= {"mismatches": ties.count(False), "ties": ties.count(True)}
    return {
        "prompts": len(answers),
        "tree_size": sum(answer.drafted for answer in answers) / max(sum(passes), 1),
        **figures,
        **{name: sum(above) / sum(below) if sum(below) else 1.0 for name, (above, below) in ratios.items()},
        "intervals": {name: ratio_interval(*ratio) for name, ratio in ratios.items()},
    }


def chain_figures(answers: Sequence[Answer], draft_tokens: int) -> dict[str, Any]:
    """The acceptance length, by position in the draft and by length of context."""
    lengths = np.array([length for answer in answers for length in answer.chain] or [1])
    by_context = defaultdict(list)
    for answer in answers:
        for length, context in zip(answer.chain, accumulate(answer.chain, initial=answer.prompt_length + 1)):
            by_context[next(most for most in CONTEXTS if context <= most)].append(length)
    return {
        "draft_tokens": draft_tokens,
        "acceptance_by_position": [float((lengths > position).mean()) for position in range(1, draft_tokens + 1)],
        "context_lengths": [
            {"up_to": most, "passes": len(own), "chain_acceptance_length": sum(own) / len(own)}
            for most, own in sorted(by_context.items())
        ],
    }


def ratio_interval(above: Sequence[float], below: Sequence[float]) -> list[float] | None:
    """The 95% bootstrap interval of sum(above) / sum(below), from pairs that are independent. None for too few."""
    pairs = np.array([pair for pair in zip(above, below) if pair[1]], dtype=float)
    if len(pairs) < FEWEST_SAMPLES:
        return None
    random = np.random.default_rng(0)
    sums = np.array([random.choice(pairs, len(pairs)).sum(0) for _ in range(RESAMPLES)])
    return np.quantile(sums[:, 0] / sums[:, 1], [0.025, 0.975]).tolist()
