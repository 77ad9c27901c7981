"""Whether one way of drafting beats another along the same answers, and how many more prompts would tell."""

import math
from collections.abc import Hashable, Sequence
from statistics import NormalDist

import numpy as np
from pydantic import BaseModel

# With fewer independent prompts, the spread of the difference is itself too uncertain.
FEWEST = 5
CONFIDENCE, POWER = 0.95, 0.8
# Differences under this share of the acceptance length are not worth more prompts.
SLIGHT = 0.01
LOOKUP, START = "lookup alone", "its start"
BUILT_IN, HELD_OUT, EARLIER = "built-in prompts", "held-out conversations", "earlier held-out conversations"


class Comparison(BaseModel):
    """Of acceptance lengths."""

    on: str  # which prompts
    baseline: str
    prompts: int
    acceptance_length: float
    baseline_acceptance_length: float
    difference: float
    interval: tuple[float, float] | None  # of the difference
    better: bool
    more_prompts: int | None  # that would probably settle it, if it is open and more would

    def loses(self, share: float = 0) -> bool:
        """Whether it is shown to be behind by more than this share."""
        return bool(self.interval and self.interval[1] < -share * self.baseline_acceptance_length)

    @property
    def verdict(self) -> str:
        if self.better or self.loses():
            return "better" if self.better else "worse"
        return f"about {self.more_prompts:,} more prompts would settle it" if self.more_prompts else "no different"


def compare(on: str, baseline: str, counts: Sequence[tuple[int, int, int]], groups: Sequence[Hashable]) -> Comparison:
    """`counts` are each answer's tokens, our passes and the baseline's. Answers of one group are not independent.

    The interval is Student's, with the jackknife's standard error: a bootstrap's is too narrow for a few prompts.
    """
    numbers = {group: number for number, group in enumerate(dict.fromkeys(groups))}
    sums = np.zeros((len(numbers), 3))
    np.add.at(sums, [numbers[group] for group in groups], counts)
    sums = sums[sums[:, 0] > 0]  # an answer of one token has no drafts
    total, count = sums.sum(0), len(sums)
    ours, theirs = (total[0] / total[1:]).tolist() if count else (1.0, 1.0)
    difference, interval, more = ours - theirs, None, max(FEWEST - count, 0)
    if not more:
        rest = total - sums
        error = float(np.std(rest[:, 0] / rest[:, 1] - rest[:, 0] / rest[:, 2])) * math.sqrt(count - 1)
        reach = _student(count - 1) * error
        interval = difference - reach, difference + reach
        if 0 < reach >= abs(difference) and max(map(abs, interval)) > SLIGHT * theirs:
            needed = (reach + NormalDist().inv_cdf(POWER) * error) / max(abs(difference), SLIGHT * theirs)
            more = max(math.ceil(len(counts) * (needed**2 - 1)), 1)
    return Comparison(
        on=on,
        baseline=baseline,
        prompts=len(counts),
        acceptance_length=ours,
        baseline_acceptance_length=theirs,
        difference=difference,
        interval=interval,
        better=bool(interval and interval[0] > 0),
        more_prompts=more or None,
    )


def _student(freedom: int) -> float:
    """The two-sided quantile, by Fisher's expansion. From four degrees of freedom on it is within 0.3%."""
    z = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)
    terms = (z**3 + z) / 4, (5 * z**5 + 16 * z**3 + 3 * z) / 96, (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384
    return z + sum(term / freedom**power for power, term in enumerate(terms, 1))
