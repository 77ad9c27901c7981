"""The general path does the fast path's job, whatever its model's cache can do."""

import json
import random

import pytest
import torch
from agreement import TEXT, assert_close, load, plain_pass
from tiny import save_tiny, tiny_model

from fms_fsdp.base.models.general import GeneralModel
from fms_fsdp.base.trace import FINAL
from speculator.cli import main


def evaluate(run, folder, *flags):
    prompts, figures = folder / "prompts.jsonl", folder / "figures.json"
    prompts.write_text('{"prompt": "Why?"}\n{"prompt": "And why not, then?"}\n')
    settings = f"--prompts={prompts}", f"--output={figures}", "--max_new_tokens=16", "--tree_size=3", "--device=cpu"
    main(["evaluate", f"--speculator_path={run}", *settings, *flags])
    return json.loads(figures.read_text())


def test_a_drafter_is_accepted_as_often_on_either_path(finished_run, tmp_path):
    fast, general = evaluate(finished_run, tmp_path), evaluate(finished_run, tmp_path, "--general_path")
    assert general["chain_acceptance_length"] == fast["chain_acceptance_length"]
    assert general["mismatches"] == 0 and general["speedup"] > 0


def test_with_no_rollback_acceptance_is_measured_and_no_speed_up(finished_run, tmp_path, monkeypatch, capsys):
    expected = evaluate(finished_run, tmp_path, "--general_path")
    monkeypatch.setattr("transformers.DynamicCache.is_croppable", False)
    found = evaluate(finished_run, tmp_path, "--general_path")
    assert found["acceptance_length"] == expected["acceptance_length"] and found["speedup"] is None
    assert "no speed-up is timed" in "".join(capsys.readouterr())


@pytest.mark.parametrize("lacks", [None, "caches", "extends", "rolls_back"])
def test_any_run_of_passes_and_rollbacks_gives_the_plain_pass(tmp_path, lacks):
    """Chains of any length, also too long to be recorded, on a model with a sliding window."""
    base, stock = load(save_tiny(tmp_path, "gemma2"), general_path=True), tiny_model("gemma2")
    assert isinstance(base, GeneralModel) and base.caches and base.extends and base.rolls_back
    if lacks:
        setattr(base, lacks, False)
    draws, cache, text = random.Random(0), base.new_cache(500), []
    for count in 3, 1, 5, 70, 1, 4, 66, 2, 9:
        new, past = draws.choices(TEXT, k=count), len(text)
        final = base.run(torch.tensor([new]), past + torch.arange(count)[None], None, cache)[FINAL][0]
        assert_close(base.logits(final), plain_pass(stock, text + new)[0][past:])
        kept = draws.choice([count, draws.randint(1, count)])
        cache.keep_slots(past, list(range(past, past + kept)))
        text += new[:kept]
