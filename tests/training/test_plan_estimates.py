"""`speculator plan` against figures that are published or worked out by hand."""

import re
from pathlib import Path

import pytest
from transformers import LlamaConfig

from speculator.cli import main
from speculator.drafters import FROM_SCRATCH

CONFIGS = Path(__file__).parents[2] / "configs"
SHAPES = {
    "8b": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32},
    "70b": {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64},
}


@pytest.fixture
def plan(tmp_path, capsys):
    def run(size, *flags):
        common = {"vocab_size": 128256, "num_key_value_heads": 8, "max_position_embeddings": 131072}
        LlamaConfig(**SHAPES[size], **common, dtype="bfloat16").save_pretrained(tmp_path)  # and no weights
        main(["plan", f"--config={CONFIGS}/llama3.1-{size}.yaml", f"--model_path={tmp_path}", *flags])
        text = capsys.readouterr().out
        rows = re.findall(r"  (\S.*?)  +([\d,.]+)(?: GB)?\n", text)
        return text, {name: float(figure.replace(",", "")) for name, figure in rows}

    return run


def test_the_8b_example(plan):
    text, figures = plan("8b", "--world_size=8", "--data_path=data")
    assert "8,030 million parameters" in text and "copies x shards = 8 x 1" in text
    assert figures["base model"] == 16.06 and figures["base model, stage 1"] == 0
    assert figures["all 11,000 + 1,000 steps"] == 11_000 * 64 * 2048 + 1_000 * 64 * 16 * 256
    assert figures["peak"] < 70


def test_the_70b_example(plan):
    text, figures = plan("70b", "--world_size=64", "--data_path=data")
    assert "70,554 million parameters" in text and "copies x shards = 8 x 8" in text
    tables = 2 * 128256 * 8192
    assert figures["base model"] == pytest.approx(2 * (tables + (70.554e9 - tables) / 8) / 1e9, abs=0.01)
    one_sum = 16 * (4096 + 5) * 8192 * 2 * (2 * 7 / 8)
    assert figures["base model, stage 1"] == pytest.approx(2 * 80 * one_sum / 1e9, abs=0.01)
    assert figures["peak"] < 70


@pytest.mark.parametrize(("size", "ranks"), [("8b", 1), ("70b", 64)])
@pytest.mark.parametrize("data", [["--data_path=data"], ["--data_path=data", "--regenerate"], []], ids=str)
def test_the_presets_fit_a_gpu_of_80_gb_with_any_data(plan, size, ranks, data):
    text, figures = plan(size, f"--world_size={ranks}", *data)
    assert figures["peak"] < 70 and "would refuse" not in text


def test_a_model_that_no_gpu_holds_is_named_with_its_cure(plan):
    text, _ = plan("70b", "--world_size=8", "--sharding_strategy=ddp", "--data_path=data")
    assert "141.1 GB is for the base model. Divide it over more ranks with --sharding_strategy=tp" in text


@pytest.mark.parametrize("drafter", FROM_SCRATCH)
def test_memory_grows_with_the_batch_for_every_family(plan, drafter):
    small, large = (plan("8b", f"--drafter={drafter}", f"--batch_size={rows}")[1] for rows in (1, 16))
    assert small["in a step of stage 1"] < large["in a step of stage 1"]
    assert small["drafter and optimizer"] == large["drafter and optimizer"]


@pytest.mark.parametrize(
    ("flags", "reason"),
    [(["--world_size=4"], "On 4, use 1, 2 or 4"), (["--world_size=12"], "--nproc"), (["--world_size=24"], "128 rows")],
)
def test_a_plan_that_cannot_run_is_refused(plan, capsys, flags, reason):
    with pytest.raises(SystemExit):
        plan("70b", *flags)
    assert reason in capsys.readouterr().err
