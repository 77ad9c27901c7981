import json
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny import SMALL_RUN, save_tiny, stock_answer
from transformers import AutoTokenizer

from speculator.cli import main
from speculator.commands.job import SMOKE_PROMPTS, SMOKE_TOKENS
from speculator.decoding.tree import Tree


@pytest.mark.parametrize("where", [".", "speculator", "checkpoints/step_9_ckp"])
def test_generate_prints_the_models_answer_alone(where, finished_run, capsys):
    main(
        [
            "generate",
            f"--speculator_path={finished_run / where}",
            "--prompt=1e3",
            "--max_new_tokens=20",
            "--device=cpu",
        ]
    )
    assert capsys.readouterr().out == stock_answer("1e3", 20) + "\n"


@pytest.fixture
def evaluate(tmp_path):
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text('{"category": "a", "turns": ["one one one"]}\n{"category": "b", "turns": ["two two"]}\n')

    def run(speculator, *flags):
        files = f"--speculator_path={speculator}", f"--prompts={prompts}", f"--output={tmp_path}/out.json"
        main(["evaluate", *files, "--max_new_tokens=40", "--tree_size=30", "--device=cpu", *flags])
        return json.loads((tmp_path / "out.json").read_text())

    return run


def test_evaluate_reports_by_category(finished_run, evaluate):
    result = evaluate(finished_run)
    assert (
        result["device"].endswith("float32") and result["mismatches"] == 0 and list(result["categories"]) == ["a", "b"]
    )
    assert "".join(text for text, _ in result["answers"][0]["spans"]) == stock_answer("one one one", 40).rstrip(
        "\ufffd"
    )
    untimed = evaluate(finished_run, "--timed=false")
    assert untimed["answers"] == result["answers"] and untimed["speedup"] is untimed["mismatches"] is None
    assert evaluate(finished_run, "--tree_size=0")["acceptance_length"] == 1.0
    assert evaluate(finished_run, "--temperature=1")["mismatches"] is None


def test_evaluate_lists_the_mismatches_of_a_faulty_verifier(finished_run, evaluate, monkeypatch):
    honest = Tree.verify
    monkeypatch.setattr(
        Tree, "verify", lambda tree, pick: honest(tree, lambda n: pick(n) if len(tree.tokens) == 1 else 9)
    )
    result = evaluate(finished_run)
    assert result["mismatches"] == 2 and all(item["logit_gap"] > 0 for item in result["mismatch_list"])


def test_an_export_evaluates_as_its_speculator_does(finished_run, evaluate, tmp_path):
    main(["export", f"--speculator_path={finished_run}", "--format=fms", f"--output={tmp_path}/fms"])
    assert evaluate(tmp_path / "fms")["chain_acceptance_length"] == evaluate(finished_run)["chain_acceptance_length"]
    assert "Speed-up" in (tmp_path / "fms/README.md").read_text()


def test_mistakes_get_one_message(finished_run, tiny_folder, tmp_path, refusal):
    generate = ["generate", f"--speculator_path={finished_run}", "--prompt=hi"]
    wider = save_tiny(tmp_path / "wider", hidden_size=64)
    assert "whose hidden_size is 32" in refusal(main, [*generate, f"--model_path={wider}"])
    assert "context is 512" in refusal(main, [*generate, f"--prompt={'x' * 600}"])
    assert "no folder" in refusal(main, [*generate, f"--speculator_path={tmp_path}/nothing"])
    assert "Did you mean evaluate" in refusal(main, ["evalute"])
    assert "Cannot load" in refusal(main, ["train", f"--model_path={tmp_path}/nothing"])
    (tmp_path / "file").touch()
    assert "Cannot write" in refusal(
        main, ["train", f"--model_path={tiny_folder}", f"--ckpt_save_path={tmp_path}/file/run"]
    )
    damaged = shutil.copytree(finished_run / "speculator", tmp_path / "damaged")
    (damaged / "model.safetensors").write_bytes(b"cut")
    assert "is missing or damaged" in refusal(main, [*generate, f"--speculator_path={damaged}"])


def test_weights_that_outgrow_the_memory_are_refused_before_any_work(train, tmp_path, refusal):
    message = refusal(train, tmp_path, speculator_width=2**16, speculator_tie_weights=False, n_speculator_heads=64)
    assert "too little memory" in message and "--speculator_width" in message
    assert not (tmp_path / "corpus").exists()
    assert len(train(tmp_path, use_dummy_dataset=True)[1]) == 12


def test_an_allocation_that_fails_gets_one_message(train, tmp_path, refusal, monkeypatch):
    monkeypatch.setattr("speculator.commands.train.train_speculator", lambda *_: torch.empty(2**58))
    assert "too little memory. Lower --batch_size" in refusal(train, tmp_path)


def test_rows_longer_than_the_context_are_shortened_to_it(train, tmp_path):
    flags = {"use_dummy_dataset": True, "num_steps": 1, "stage2_start_step": 1, "batch_size": 1}
    assert 500 < train(tmp_path, seq_length=4096, **flags)[1][0]["tokens_seen"] <= 512


def test_a_run_is_quiet_but_hides_no_warning_of_others(tiny_folder, tmp_path):
    model = shutil.copytree(tiny_folder, tmp_path / "model")
    AutoTokenizer.from_pretrained(model, model_max_length=8).save_pretrained(model)
    weights = load_file(model / "model.safetensors") | {"vision_tower.weight": torch.zeros(1)}
    save_file(weights, model / "model.safetensors")
    flags = SMALL_RUN | {"model_path": model, "num_steps": 2, "stage2_start_step": 1, "corpus_tokens": 100}
    flags["base_dtype"] = "fp32"  # some processors default to bfloat16
    arguments = ["train", *(f"--{name}={value}" for name, value in flags.items()), "--smoke_test=chat"]
    code = f"""import warnings, speculator.cli as cli
cli.main({arguments})
warnings.warn("from Python")
import transformers
transformers.logging.get_logger("transformers.modeling_utils").warning("from transformers")"""
    said = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    warned = [line for line in said.splitlines() if "Warning" in line or "[transformers]" in line]
    assert len(warned) == 2 and "from Python" in warned[0] and "from transformers" in warned[1]
    assert stock_answer(SMOKE_PROMPTS["chat"], SMOKE_TOKENS).rstrip("\ufffd") in said
