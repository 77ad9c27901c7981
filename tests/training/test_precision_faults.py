"""Sixteen bits on a CPU, and states that overflow them."""

import json

import pytest
import torch
from tiny import tiny_model, tiny_tokenizer

from speculator.cli import main


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_a_model_in_sixteen_bits_decodes_on_any_cpu(finished_run, tmp_path, dtype):
    flags = [f"--base_dtype={dtype}", "--device=cpu", "--max_prompts=2", "--max_new_tokens=12", "--tree_size=4"]
    main(["evaluate", f"--speculator_path={finished_run}", f"--output={tmp_path}/figures.json", *flags])
    figures = json.loads((tmp_path / "figures.json").read_text())
    assert figures["mismatches"] == 0 and figures["ties"] == len(figures["mismatch_list"])


def test_states_that_overflow_float16_are_blamed_on_the_base_model(train, refusal, tmp_path):
    model = tiny_model()
    with torch.no_grad():
        model.model.embed_tokens.weight[[20, 21]] = 1e5  # tokens that the check at load does not meet
    model.save_pretrained(tmp_path / "model")
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    flags = {"model_path": tmp_path / "model", "use_dummy_dataset": True, "base_dtype": "fp16", "vocab_size": 32}
    assert "--base_dtype=bf16" in refusal(train, tmp_path / "run", **flags)
