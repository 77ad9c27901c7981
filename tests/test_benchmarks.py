"""The benchmark's baselines are the recipe that they claim to be, and its parts run. Nothing here is timed."""

import copy
import json
from pathlib import Path

import pytest
import torch
from tiny import VOCAB_SIZE, tiny_base, tiny_model

from benchmarks import __main__ as benchmark
from benchmarks import data, setting, steps
from benchmarks.plain import DEPTH, PlainRecipe, run_requests
from fms_fsdp.base.generation import Request, Turn, generate
from speculator.settings.train import ObjectiveOptions
from speculator.training.objective.alignment import Objective, align


def test_the_plain_recipe_has_the_loss_of_our_cross_entropy():
    base, recipe = tiny_base(), PlainRecipe(tiny_model(), 32)
    rows = torch.randint(VOCAB_SIZE, (2, 20 + DEPTH + 1), generator=torch.Generator().manual_seed(0))
    batch = align(base.read(rows, torch.zeros_like(rows), rows >= 0), DEPTH)
    batch.valid[batch.positions >= 20] = False  # the plain recipe trains only the entries that have every depth
    objective = Objective(copy.deepcopy(recipe.drafter), base.head, ObjectiveOptions("ce", depth_decay=1.0))
    assert recipe.stage1(rows, 0.0) == pytest.approx(objective(batch, batch.valid.sum((0, 1)))[0].item(), rel=1e-5)


def test_the_plain_corpus_is_ours_where_sampling_has_one_choice():
    scripts = [Request([Turn([5] * (row + 1), 8), Turn([7, 8], 12)], [row]) for row in range(20)]
    trace = generate(tiny_base(), scripts, top_k=1)
    ours = [tokens[documents == 0].tolist() for tokens, documents in zip(trace.tokens, trace.documents)]
    assert run_requests(tiny_model(), scripts, top_k=1) == ours


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="memory is read from /proc")
def test_the_parts_for_a_gpu_run_on_a_random_model(tmp_path, monkeypatch):
    small = {"vocab_size": 300, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    monkeypatch.setattr(setting, "LLAMA_8B", setting.LLAMA_8B | small)
    monkeypatch.setitem(steps.STAGE_SHAPES, "cpu", {"seq_length": 16, "speculator_width": 32})
    device = "cuda" if torch.cuda.is_available() else "cpu"
    benchmark.main(device=device, model_path=setting.RANDOM, folder=tmp_path, length=16, stock_batches=[2])
    results = json.loads((tmp_path / "benchmark.json").read_text())
    assert results.keys() >= {part.__name__ for part in benchmark.QUICK_PARTS}
    assert results["stages"]["speed_ratios"].keys() == {"stage1", "stage1_replayed", "stage2"}


def test_all_decoders_in_the_race_give_one_text(tiny_folder, finished_run, tmp_path):
    flags = {"speculator_path": str(finished_run), "assistant": tiny_folder, "every": (32, 32, 32)}
    benchmark.main("decoding", model_path=tiny_folder, folder=tmp_path, **flags)
    result = json.loads((tmp_path / "benchmark.json").read_text())["decoding"]
    mismatches = {name: figures["mismatches"] for name, figures in result["race"].items()}
    assert mismatches == dict.fromkeys(["ours", "generate", "prompt_lookup", "assistant_model"], 0)


def test_the_parts_on_chats_and_data_run(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(data, "IDS_EACH", 60)
    parts = "prefill", "general_path", "stream", "prepare", "checkpoint"
    sizes = {"lengths": [400], "rows": 10, "tokens": 10**5, "shards": 3, "characters": 5000, "megabytes": 4}
    benchmark.main(*parts, model_path=tiny_folder, folder=tmp_path, new_tokens=2, mean_words=20, **sizes)
    results = json.loads((tmp_path / "benchmark.json").read_text())
    assert results.keys() >= set(parts) and results["prefill"]["400 tokens"]["top_token_agreement"] > 0.9
