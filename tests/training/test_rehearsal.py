"""Whole default runs of large models, played against a clock that goes by an H200's measured rates.

The models are on the meta device. The course, the sizing and the scheduler of the batch are those of a real run.
"""

import re

import pytest
import torch
from kills import BUDGETED
from machine import Machine
from transformers import GptOssConfig, LlamaConfig, Qwen3Config, Qwen3MoeConfig

from benchmarks.setting import LLAMA_8B
from fms_fsdp.mesh import World
from fms_fsdp.options import parse
from speculator.cli import main
from speculator.settings.train import TrainConfig
from speculator.training.plan.estimate import Estimate
from speculator.training.plan.forecast import H200, Forecast, Rates
from speculator.training.plan.memory_check import shortage
from speculator.training.plan.recipes import with_defaults
from speculator.training.plan.rehearsal import Rehearsal
from speculator.training.plan.room import Room

QWEN = {"vocab_size": 151936, "num_attention_heads": 32, "head_dim": 128, "max_position_embeddings": 40960}
EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "num_key_value_heads": 4}
MODELS = {
    "Llama 3.1 8B": LlamaConfig(**LLAMA_8B),
    "Qwen3-8B": Qwen3Config(
        **QWEN, hidden_size=4096, intermediate_size=12288, num_hidden_layers=36, num_key_value_heads=8
    ),
    "Qwen3-30B-A3B": Qwen3MoeConfig(
        **QWEN, **EXPERTS, hidden_size=2048, moe_intermediate_size=768, num_hidden_layers=48
    ),
}
QWEN3_235B = Qwen3MoeConfig(
    **QWEN | {"num_attention_heads": 64}, **EXPERTS, hidden_size=4096, moe_intermediate_size=1536, num_hidden_layers=94
)


def estimate_of(model, folder, ranks=1, memory=141e9, reasons=False, **flags):
    model.dtype = torch.bfloat16
    model.save_pretrained(folder)
    world = World(torch.device("cuda"), size=ranks, ranks_per_node=min(ranks, 8))
    config = parse(TrainConfig, {"model_path": folder, "drafter": "eagle3", **flags})
    return Estimate(with_defaults(config, world, reasons), world, memory)


def played(name, ranks, memory, folder):
    estimate = estimate_of(MODELS[name], folder, ranks, memory, reasons=name.startswith("Qwen"))
    assert not shortage(estimate, 2e12)
    return Rehearsal(Forecast(estimate, estimate.drafter, H200), Room.beside(estimate, 1e12, 128e9)).play()


@pytest.mark.parametrize(("ranks", "memory"), [(1, 141e9), (8, 141e9), (64, 141e9), (8, 80e9)])
@pytest.mark.parametrize("name", MODELS)
def test_the_default_run_keeps_its_budget_uses_its_text_and_memorises_none(name, ranks, memory, tmp_path):
    account = played(name, ranks, memory, tmp_path)
    print(name, ranks, memory, f"{account.minutes:.1f} minutes", account)
    assert account.minutes == pytest.approx(20, rel=0.1) and 1 <= account.epochs <= 4
    assert account.thrown_away < 0.05 * account.tokens and account.buffer_tokens > 0
    if name == "Qwen3-8B" and memory > 100e9:  # which thinks
        assert account.tokens / ranks > 2e6


@pytest.mark.parametrize(("step", "fewest", "most"), [(0.02, 2.9, 4), (0.25, 1.5, 2.8), (4, 0.9, 1.2)])
def test_a_start_repeats_its_text_for_as_long_as_that_took_to_make(step, fewest, most, tmp_path, monkeypatch):
    """The text of a step takes some 0.6 seconds to make."""
    estimate = estimate_of(MODELS["Llama 3.1 8B"], tmp_path, init_from="any", stage2_share=0)
    forecast = Forecast(estimate, estimate.drafter, H200)
    token = 0.5 * forecast.answer_tokens / forecast.chat_tokens / forecast.step_targets
    monkeypatch.setattr(Forecast, "step", lambda *_: step)
    monkeypatch.setattr(Forecast, "prefill", lambda _, tokens, *__: tokens * token)
    monkeypatch.setattr(Forecast, "decoding_pass", lambda _, rows, *__: rows * token)
    account = Rehearsal(forecast, Room(disk=0, device=1e13, host=0, ranks=1, limit=1e13)).play()
    assert fewest <= account.epochs <= most and account.minutes == pytest.approx(20, rel=0.1)
    if 1 < fewest < 2:
        assert account.seconds[1] == pytest.approx(account.seconds[0], rel=0.15)


def test_the_forecast_is_near_what_an_h200_took_and_not_under_it(tmp_path):
    """There, 128 rows gave 11,200 tokens a second, and 32 rows of 128 new tokens with their step took 1.07 s."""
    estimate = estimate_of(MODELS["Llama 3.1 8B"], tmp_path, drafter="mlp", batch_size=1, stage2_batch_size=32)
    forecast = Forecast(estimate, estimate.drafter, H200)
    assert 0.75 < 128 / forecast.decoding_pass(128, 128 * 320) / 11_200 <= 1
    assert 1 <= forecast.stage2_step(64) / 1.07 < 1.25


def test_plan_tells_of_the_run_that_train_then_makes(train, tiny_folder, tmp_path, monkeypatch, capsys):
    """On a machine that is as fast as the forecast has it."""
    flags = {"minutes": 1, "answer_length": 200, "seq_length": 128, "speculator_width": 32, "stage2_share": 0}
    machine = Machine(step_seconds=2, token_seconds=0.01).install(monkeypatch)
    monkeypatch.setattr(Forecast, "step", lambda *_: machine.step_seconds)
    monkeypatch.setattr(Forecast, "prefill", lambda _, tokens, *__: tokens * machine.token_seconds)
    monkeypatch.setattr(Forecast, "decoding_pass", lambda _, rows, *__: rows * machine.token_seconds)
    main(["plan", f"--model_path={tiny_folder}", *(f"--{name}={value}" for name, value in flags.items())])
    said = dict(re.findall(r"  (\S.*?)  +([\d,.]+)\n", capsys.readouterr().out))
    _, lines = train(tmp_path, **BUDGETED | flags)
    assert lines[-1]["step"] == pytest.approx(int(said["steps of stage 1"]), rel=0.25)
    assert float(said["minutes in all"]) == pytest.approx(1, abs=0.1)


def test_a_node_that_cannot_load_a_mixture_on_every_rank_is_refused(tmp_path):
    flags = {"ranks": 8, "sharding_strategy": "tp", "tp_size": 4, "memory": 180e9}
    assert "With --low_cpu_fsdp only" in shortage(estimate_of(QWEN3_235B, tmp_path, **flags), 2e12)
    assert not shortage(estimate_of(QWEN3_235B, tmp_path, **flags, low_cpu_fsdp=True), 2e12)


def test_the_scores_of_a_model_without_fused_attention_are_counted(tmp_path):
    footprint = estimate_of(GptOssConfig(num_hidden_layers=2), tmp_path).footprint
    assert footprint.reading(8192, 2048, 0) > 8192 * 2048 * 64 * 2 * 2 and not footprint.is_paged


def test_sixteen_bits_shorten_only_the_matmuls_of_a_step_on_a_cpu(monkeypatch):
    peaks = {torch.float32: 100.0, torch.bfloat16: 500.0}
    monkeypatch.setattr("speculator.training.plan.forecast.peak_flops", lambda _, dtype: peaks[dtype])
    cpu, gpu, work = torch.device("cpu"), torch.device("cuda"), 600

    # Six seconds of matmuls and four of all else; then a fifth of the six.
    assert work / Rates.of(cpu, torch.float32).flops == pytest.approx(6 + 4)
    assert work / Rates.of(cpu, torch.bfloat16).flops == pytest.approx(6 / 5 + 4)
    assert Rates.of(gpu, torch.bfloat16).flops == pytest.approx(0.44 * 500)
