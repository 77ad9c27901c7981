"""`--engine` chooses what the engine serves, and refuses the rest before training."""

import json
import shlex

import pytest
from mtp_models import save_with_head
from tiny import save_tiny
from transformers import AutoTokenizer

import speculator
from fms_fsdp.options import parse
from speculator.settings.train import TrainConfig
from speculator.training.plan.drafter_flags import for_engine

BRIEF = {"num_steps": 2, "stage2_start_step": 2, "corpus_tokens": 100, "speculator_width": None}


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("deep"), num_hidden_layers=8)


def chosen(model, **flags):
    return for_engine(parse(TrainConfig, {"model_path": model, **flags})).family


@pytest.mark.parametrize(
    ("engine", "family", "format", "program"),
    [
        ("vllm", "eagle3", "speculators", "vllm serve"),
        ("SGLang", "eagle3", "sglang", "python -m sglang.launch_server"),
        ("llama.cpp", "eagle3", "gguf", "llama-server"),
        ("transformers", "llama", "transformers", "assistant_model"),
    ],
)
def test_a_run_ends_with_the_export_and_its_command(engine, family, format, program, deep, train, tmp_path, capsys):
    run = tmp_path / "a run"
    train(run, model_path=deep, engine=engine, **BRIEF)
    command = capsys.readouterr().out
    assert program in command and str(run / format) in command
    assert json.loads((run / "speculator/config.json").read_text())["drafter"] == family
    assert speculator.load(run / format, tree_size=2, device="cpu").generate("Hi", max_new_tokens=4) is not None
    if format == "transformers":
        assert (
            AutoTokenizer.from_pretrained(run / format).get_vocab() == AutoTokenizer.from_pretrained(deep).get_vocab()
        )

    (run / format / "notes.txt").write_text("mine")
    train(run, config=run / "config.yaml", model_path=deep, **BRIEF)
    assert capsys.readouterr().out == command and (run / format / "notes.txt").exists()


def test_the_choice_follows_the_model(deep, tiny_folder, tmp_path):
    gemma2, with_head = save_tiny(tmp_path / "gemma2", "gemma2"), save_with_head(tmp_path / "glm", "glm4_moe")
    assert chosen(deep) == "mlp"
    assert [chosen(gemma2, engine=engine) for engine in ("vllm", "sglang", "llama.cpp")] == ["llama"] * 3
    assert [chosen(with_head, engine=engine) for engine in ("vllm", "sglang")] == ["mtp"] * 2
    assert chosen(tiny_folder, engine="llama.cpp") == "dspark"  # too shallow for EAGLE-3's three layers


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"engine": "llama.cpp", "drafter": "mlp"}, "serves no mlp drafter. Train with --drafter=eagle3"),
        ({"engine": "transformers", "drafter": "eagle3"}, "--drafter=llama"),
        ({"engine": "llama.cpp", "drafter": "eagle3", "fc_norm": True}, "Leave out --fc_norm"),
        ({"engine": "sglang", "drafter": "eagle3", "sliding_window": 8}, "has a sliding window"),
        ({"engine": "ollama"}, "one of vllm, sglang, llama.cpp, transformers"),
    ],
)
def test_what_the_engine_cannot_serve_is_refused_before_any_work(flags, message, deep, train, refusal, tmp_path):
    assert message in refusal(train, tmp_path / "run", model_path=deep, **BRIEF, **flags)
    assert not (tmp_path / "run").exists()


def test_a_drafter_to_start_from_is_checked_too(finished_run, train, refusal, tmp_path, capsys):
    assert "serves no mlp" in refusal(train, tmp_path / "a", engine="sglang", init_from=finished_run, **BRIEF)
    assert not (tmp_path / "a/corpus").exists()
    train(tmp_path / "b", engine="vllm", init_from=finished_run, **BRIEF)
    assert json.loads(shlex.split(capsys.readouterr().out)[-1])["method"] == "mlp_speculator"
