"""The paired comparison, against scipy and against its promises, and `evaluate --baseline`."""

import json

import numpy as np
import pytest
from data_fixtures import write_jsonl
from scipy import stats
from tiny import save_tiny

from speculator.cli import main
from speculator.evaluation.answers import lookup_passes
from speculator.evaluation.comparison import compare


@pytest.mark.parametrize("depth", [1, 3, 7])
def test_lookup_is_given_as_many_drafts_as_the_drafter(depth):
    passage = list(range(100, 125))
    assert lookup_passes([1, *passage, 2], passage, depth) == 24 / (depth + 1)
    assert lookup_passes([1, 2], passage, depth) == 24


def trial(random, prompts, gain):
    """Prompts differ far more from each other than the two drafters do."""
    tokens, lengths = random.integers(20, 128, prompts), random.uniform(1.3, 4, prompts)
    passes = [random.binomial(tokens, 1 / (lengths * factor)) + 1 for factor in (1 + gain, 1)]
    return compare("prompts", "other", list(zip(tokens, *passes)), range(prompts))


@pytest.mark.parametrize("prompts", [5, 12, 200])
def test_where_the_ratio_is_a_mean_the_interval_is_that_of_a_paired_t_test(prompts):
    tokens = np.random.default_rng(prompts).integers(20, 128, prompts)
    found = compare("prompts", "other", [(each, 10, 20) for each in tokens], range(prompts))
    expected = stats.ttest_rel(tokens / 10, tokens / 20).confidence_interval()
    assert np.diff(found.interval) == pytest.approx(np.diff(expected), rel=0.004)
    assert np.mean(found.interval) == pytest.approx(np.mean(expected))


@pytest.mark.parametrize("prompts", [5, 8, 40])
def test_an_equal_drafter_is_seldom_called_better(prompts):
    random = np.random.default_rng(0)
    assert 0.005 < np.mean([trial(random, prompts, 0).better for _ in range(2000)]) < 0.035


def test_the_prompts_that_it_asks_for_usually_settle_it():
    random = np.random.default_rng(0)
    open_ones = [found for _ in range(300) if (found := trial(random, 30, 0.05)).more_prompts]
    assert np.mean([trial(random, min(30 + found.more_prompts, 3000), 0.05).better for found in open_ones]) > 0.8


def test_repeating_a_prompt_settles_nothing():
    assert compare("prompts", "other", [(100, 40, 50 + n % 2) for n in range(50)], [0, 1] * 25).interval is None


@pytest.fixture
def evaluate(tiny_folder, tmp_path):
    prompts = write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": f"Question {number}"} for number in range(8)])

    def run(ours, baseline, *flags):
        output, status = tmp_path / "figures.json", 0
        paths = [f"--speculator_path={ours}", f"--baseline={baseline}", f"--prompts={prompts}", f"--output={output}"]
        try:
            main(["evaluate", f"--model_path={tiny_folder}", "--max_new_tokens=24", *paths, *flags])
        except SystemExit as stop:
            status = stop.code
        return status, json.loads(output.read_text())

    return run


def test_the_model_itself_beats_another_family_and_the_reverse_loses(evaluate, tiny_folder, finished_run, capsys):
    status, won = evaluate(tiny_folder, finished_run)
    other_status, lost = evaluate(finished_run, tiny_folder, "--timed")
    assert (status, other_status) == (0, 3) and "worse" in capsys.readouterr().err and lost["speedup"]
    assert won["comparisons"][0]["acceptance_length"] == won["chain_acceptance_length"] > 3.5
    assert won["comparisons"][0]["baseline_acceptance_length"] == pytest.approx(lost["chain_acceptance_length"])
    assert lost["comparisons"][0]["interval"] == pytest.approx(
        [-end for end in won["comparisons"][0]["interval"][::-1]]
    )


@pytest.mark.parametrize("flags", [[], ["--temperature=1"], ["--timed"]])
def test_a_drafter_is_never_better_than_itself(evaluate, finished_run, flags):
    status, figures = evaluate(finished_run, finished_run / "speculator", *flags)
    assert status == 3 and figures["comparisons"][0]["interval"] == [0, 0]


def test_too_few_prompts_say_how_many_more(evaluate, tiny_folder, finished_run, capsys):
    assert evaluate(tiny_folder, finished_run, "--max_prompts=3")[0] == 3
    assert "about 2 more prompts" in capsys.readouterr().err


def test_a_baseline_for_another_model_is_refused(finished_run, refusal, tmp_path):
    other = save_tiny(tmp_path / "other", vocab_size=1000)
    assert "vocab_size" in refusal(main, ["evaluate", f"--speculator_path={finished_run}", f"--baseline={other}"])
