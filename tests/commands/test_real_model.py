"""Downloads HuggingFaceTB/SmolLM2-135M-Instruct."""

import json

import torch

from fms_fsdp.backends import backend_of
from speculator.cli import main


def test_brief_training_raises_acceptance_on_prompts_it_never_saw(tmp_path):
    def chain_after(steps, timed):
        flags = {
            "model_path": "HuggingFaceTB/SmolLM2-135M-Instruct",
            "ckpt_save_path": tmp_path,
            "num_steps": steps,
            "stage2_start_step": 100,
            "corpus_tokens": 9000,
            "answer_length": 64,
            "seq_length": 128,
            "batch_size": 3,
            "speculator_width": 512,
            "draft_vocab_size": 1024,
            "learning_rate": 3e-3,
            "corpus_int8": backend_of(torch.device("cpu")).has_int8(torch.empty(0, 576)),
            "smoke_test": "none",
            "base_dtype": "fp32",
            "evaluate": False,
        }
        main(["train", *(f"--{name}={value}" for name, value in flags.items())])
        how = "--max_prompts=4", "--max_new_tokens=48", f"--timed={timed}", f"--output={tmp_path}/figures.json"
        main(["evaluate", f"--speculator_path={tmp_path}", *how])
        result = json.loads((tmp_path / "figures.json").read_text())
        assert all(mismatch["logit_gap"] < 1e-3 for mismatch in result["mismatch_list"])
        return result["chain_acceptance_length"]

    untrained = chain_after(1, timed=False)
    assert untrained < 1.03 and chain_after(100, timed=True) > untrained + 0.06
