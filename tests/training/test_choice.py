"""What --engine chooses, for an 8B model on GPUs and in an engine whose costs are a formula."""

import json

import pytest
import torch
from faking import FakeEngine
from serving import save_ascii_model
from tiny import tiny_tokenizer
from transformers import LlamaConfig

from benchmarks.setting import LLAMA_8B
from fms_fsdp.mesh import World
from fms_fsdp.options import parse
from speculator.cli import main
from speculator.commands.in_engine import choose
from speculator.settings.train import TrainConfig
from speculator.training.plan import choice
from speculator.training.plan.drafter_flags import for_engine
from speculator.training.plan.estimate import Estimate
from speculator.training.plan.forecast import H200

BRIEF = {"num_steps": 2, "stage2_start_step": 2, "corpus_tokens": 100, "speculator_width": None}


@pytest.fixture(scope="module")
def chosen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("8b")
    LlamaConfig(**LLAMA_8B, architectures=["LlamaForCausalLM"]).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)

    def call(gpus, **flags):
        given = parse(TrainConfig, {"model_path": str(folder), "engine": "vllm", **flags})
        world = World(torch.device("cuda"), size=gpus, ranks_per_node=min(gpus, 8))
        config, _ = choose(given, None, Estimate(for_engine(given), world, 141e9), H200)
        return config.drafter, config.speculator_layers, config.n_speculator_heads

    return call


def test_a_longer_budget_buys_a_block_drafter(chosen, tmp_path):
    assert chosen(1)[0] == chosen(1, n_speculator_heads=7)[0] == "eagle3"
    assert chosen(64, minutes=600)[:2] == ("dspark", 5)
    (tmp_path / "chats.jsonl").write_text('{"text": "Too little for any budget."}\n' * 100)
    assert chosen(64, minutes=600, data_path=str(tmp_path))[0] == "eagle3"


def test_flags_are_not_chosen_over(chosen):
    assert chosen(64, minutes=600, drafter="eagle3", n_speculator_heads=2) == ("eagle3", None, 2)
    assert chosen(1, minutes=2, drafter="dflash2", speculator_layers=3)[:2] == ("dflash2", 3)
    assert chosen(64, minutes=600, drafter="llama") == ("llama", None, None)


@pytest.mark.parametrize("accepted", [0.3, 1.5, 4.0])
def test_more_drafts_add_less_and_less(accepted):
    lengths = torch.tensor([choice.acceptance_length(accepted, depth) for depth in range(1, 16)])
    assert lengths[6] == pytest.approx(1 + accepted) and (lengths.diff() > 0).all() and (lengths.diff(2) < 1e-6).all()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_ascii_model(tmp_path_factory.mktemp("deep"), num_hidden_layers=8)


@pytest.mark.parametrize(("cost", "depths"), [(0.0, (5, 7)), (1.0, (3,))])
def test_the_depth_follows_what_a_draft_costs_in_the_engine(model, tmp_path, capsys, monkeypatch, cost, depths):
    monkeypatch.setattr("speculator.tuning.forecast.MOST_ROUNDS", 3)
    monkeypatch.setitem(choice.ACCEPTED, ("eagle3", 1), {1: 4.0})
    command = FakeEngine(tmp_path).command(f"--draft-cost={cost}")
    main(["plan", f"--model_path={model}", "--engine=llama.cpp", f"--engine_command={command}"])
    said = capsys.readouterr().err
    assert any(f"is eagle3, with {depth} drafts" in said for depth in depths) and "measured to cost" in said


def test_a_run_keeps_what_was_chosen_for_it(model, train, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    flags = [f"--model_path={model}", "--engine=vllm", "--evaluate=false", "--smoke_test=none", "--seq_length=32"]
    flags += ["--answer_length=24", "--corpus_tokens=100", "--stage2_share=0"]
    with monkeypatch.context() as patch:
        patch.setitem(choice.ACCEPTED, ("block", 2), {1: 6.0})
        main(["train", *flags, "--num_steps=2"])
    main(["train", *flags, "--num_steps=3", "--stage2_start_step=3"])
    (run,) = (tmp_path / "runs").iterdir()
    stored = json.loads((run / "speculator/config.json").read_text())
    assert run.name.endswith("-dspark-vllm") and (stored["drafter"], stored["shape"]["depth"]) == ("dspark", 15)
    assert "Resuming" in capsys.readouterr().err
