"""What a drafter will be worth in an engine, before it is trained. A speculative step costs the same whether or not
its drafts are accepted, so an untrained drafter of the same shape gives that cost."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from speculator.engines.served import Draft
from speculator.evaluation.stored_figures import Forecast, StepCost
from speculator.server.load import ACCEPTED, Batch, Round
from speculator.tuning.deployment import Deployment, machine
from speculator.tuning.process import RunningEngine

TOKENS, FEWEST_ROUNDS, MOST_ROUNDS = 48, 2, 8
FEWEST_TOKENS = 2  # an answer that ends so soon need have no draft
SECONDS = 40  # for each count of draft tokens


@dataclass(frozen=True)
class Timing:
    prefill: float
    decoding: float
    answer: Round

    @property
    def steps(self) -> int:
        return self.answer.tokens - len(self.answer.replies) - self.answer.counts[ACCEPTED]


def forecast(deployment: Deployment, draft: Draft, rounds: Sequence[Batch]) -> Forecast:
    """For the drafter's own count of tokens, and for one, which is best where verifying is dear."""
    costs, plain, start = list[StepCost](), 0.0, time.monotonic()
    for tokens in dict.fromkeys([draft.tokens, 1]):
        if not costs or time.monotonic() - start < 3 * SECONDS:
            cost, plain = _cost(deployment, replace(draft, tokens=tokens), rounds)
            costs.insert(0, cost)
    return Forecast(
        engine=deployment.engine.name,
        method=draft.method,
        machine=machine(),
        max_new_tokens=deployment.sampling.max_new_tokens,
        plain_tokens_per_second=1 / plain,
        costs=costs,
    )


def _cost(deployment: Deployment, draft: Draft, rounds: Sequence[Batch]) -> tuple[StepCost, float]:
    """With the plain server's seconds for a token."""
    deadline = time.monotonic() + SECONDS
    pairs = deployment.in_turns(
        draft,
        rounds[:MOST_ROUNDS],
        SECONDS,
        partial(_timing, deployment),
        lambda pairs: len(pairs) >= FEWEST_ROUNDS and time.monotonic() > deadline,
    )
    step, token = (sum(x.decoding for x in side) / max(sum(x.steps for x in side), 1) for side in zip(*pairs))
    prefill, plain_prefill = (sum(x.prefill for x in side) / len(side) / token for side in zip(*pairs))
    return StepCost(draft_tokens=draft.tokens, step=step / token, prefill=prefill, plain_prefill=plain_prefill), token


def _timing(deployment: Deployment, engine: RunningEngine, batch: Batch) -> Timing:
    """An engine may cache a prompt, so the prefill that is taken off the answer's time is a repeated one's."""
    first, again, answer = (
        engine.run(batch, replace(deployment.sampling, max_new_tokens=tokens), 1, deployment.patience)
        for tokens in (1, 1, TOKENS)
    )
    if answer.tokens > FEWEST_TOKENS:
        engine.check_drafts([answer])
    return Timing(first.seconds, max(answer.seconds - again.seconds, answer.seconds / TOKENS), answer)
