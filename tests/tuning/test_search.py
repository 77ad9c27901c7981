"""The search, on speeds that are formulas."""

import random
from itertools import product

import pytest
from fake_engine import acceptance_length

from fms_fsdp.data.prompts import Prompt
from speculator.engines import SERVERS
from speculator.engines.interface import TOKENS
from speculator.engines.served import Draft
from speculator.tuning.candidates import Candidate, lookup
from speculator.tuning.search import Climb, most_promising
from speculator.tuning.tuner import rounds_of

KNOBS = {"tokens": TOKENS, "threshold": (0.0, 0.4, 0.6, 0.8), "precision": (None, "Q4_0")}


@pytest.mark.parametrize("seed", range(30))
def test_a_climb_ends_near_the_best_of_the_grid_in_a_third_of_its_trials(seed):
    generator = random.Random(seed)
    rate, cost, threshold, smaller = (generator.uniform(*x) for x in ((0.2, 0.9), (0.05, 0.5), (0, 0.9), (0.7, 1.3)))

    def speedup(tokens, own_threshold, precision):
        step = 1 + tokens * cost * (smaller if precision else 1)
        return acceptance_length(rate, tokens) / step * (1 - (own_threshold - threshold) ** 2)

    climb, tried = Climb(Draft("llama"), KNOBS), []
    while draft := climb.next:
        tried.append(draft)
        climb.record(speedup(draft.tokens, draft.threshold, draft.precision))
    grid = [speedup(*point) for point in product(*KNOBS.values())]
    assert max(climb.speedups.values()) > 0.98 * max(grid)
    assert len(set(tried)) == len(tried) <= len(grid) / 3


def test_a_jump_in_the_cost_of_verifying_does_not_hide_the_count_below_it():
    """The costs are near those of llama.cpp in F16 with AVX2."""
    verifying = dict(zip(TOKENS, (1.05, 1.1, 1.6, 1.8, 2.3, 3.5, 4.5), strict=True))
    speedups = {tokens: acceptance_length(0.8, tokens) / (cost + 0.07 * tokens) for tokens, cost in verifying.items()}
    climb = Climb(Draft("llama", tokens=3), {"tokens": TOKENS})
    while draft := climb.next:
        climb.record(speedups[draft.tokens])
    assert max(climb.speedups.values()) == speedups[2] > speedups[5] > speedups[3]


def test_every_candidate_gets_a_trial_and_then_the_best_get_the_most():
    speedups, order = [0.0, 0.8, 1.5], []
    climbs = [Climb(Draft("llama"), KNOBS) for _ in speedups]
    while (number := most_promising(climbs)) is not None:
        order.append(number)
        climbs[number].record(speedups[number])
    assert order[:5] == [0, 1, 2, 2, 2] and order.count(0) == 1 and order.count(1) == order.count(2)


@pytest.mark.parametrize("engine", SERVERS.values())
def test_every_search_starts_on_its_knobs_and_stays_within_the_drafters_block(engine):
    block = Candidate("b", Draft("dflash", "path", 7), most_tokens=7)
    for candidate, has_gpu, samples in product([block, lookup(engine.usual())], [False, True], [False, True]):
        knobs = candidate.knobs(engine.usual(), has_gpu, samples)
        assert all(getattr(candidate.first, name) in values for name, values in knobs.items())
        assert samples or "sampled" not in knobs
    assert block.knobs(engine.usual(), False, False)["tokens"] == [1, 2, 3, 5, 7]


@pytest.mark.parametrize(("count", "concurrency"), [(4, 1), (80, 1), (32, 8), (500, 8)])
def test_rounds_fill_the_server_and_never_share_a_prompt(count, concurrency):
    rounds = rounds_of([Prompt.from_text(str(number)) for number in range(count)] * 2, concurrency)
    texts = [prompt.text for batch in rounds for _, prompt in batch]
    assert len(rounds) >= 4 and len(set(texts)) == len(texts) and texts != sorted(texts, key=int)
    assert all(len(batch) % concurrency == 0 for batch in rounds)
