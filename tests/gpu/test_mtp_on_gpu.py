"""An MTP head trains on a GPU, on one rank and on two, and drafts without waiting for it."""

import json

import pytest
import torch
from drafting import anchors_at, begin, random_tokens
from gpus import counting_waits, on_gpu
from mtp_models import opened, save_with_head

from fms_fsdp.base.trace import FINAL, Trace
from speculator.cli import main
from speculator.drafters.draft_cache import DraftCache
from speculator.drafters.interface import Anchors

RUN = {
    **{"drafter": "mtp", "num_steps": 3, "stage2_start_step": 2, "seq_length": 32, "answer_length": 16},
    **{"corpus_tokens": 300, "global_batch_size": 4, "batch_size": 2, "learning_rate": 0.01, "report_interval": 1},
    **{"stage2_batch_size": 2, "stage2_prompt_length": 6, "stage2_seq_length": 6, "recipe": "tuned"},
    **{"smoke_test": "none", "device": "cuda"},
}


def run(model, folder, flags):
    settings = {"model_path": model, "ckpt_save_path": folder, **RUN}
    main(["train", *(f"--{name}={value}" for name, value in settings.items()), *flags])


def losses(folder):
    return [json.loads(line)["loss"] for line in (folder / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    ("architecture", "flags"),
    [("deepseek_v3", []), pytest.param("qwen3_5_moe", ["--freeze_experts"], marks=pytest.mark.slow)],
)
def test_a_head_is_trained_measured_and_written_back(architecture, flags, tmp_path):
    model, folder = save_with_head(tmp_path / "model", architecture, torch.bfloat16), tmp_path / "run"
    on_gpu(run, model, folder, [*flags, "--eval_prompts=1", "--eval_tokens=8"])
    assert "chain_acceptance_length_before" in json.loads((folder / "evaluation.json").read_text())
    main(["export", f"--speculator_path={folder}", "--format=mtp", f"--output={tmp_path / 'out'}"])
    assert not torch.equal(opened(model)[1].eh_proj.weight, opened(tmp_path / "out")[1].eh_proj.weight)


def test_two_ranks_that_shard_the_head_give_the_losses_of_one(tmp_path):
    model = save_with_head(tmp_path / "model", "glm4_moe")
    exact = ["--base_dtype=fp32", "--mixed_precision=false", "--evaluate=false", "--speculator_sharding=fsdp"]
    for ranks in 1, 2:
        on_gpu(run, model, tmp_path / str(ranks), exact, ranks=ranks)
    assert losses(tmp_path / "2") == pytest.approx(losses(tmp_path / "1"), abs=1e-4)


def waits_of(model):
    drafter, tokens, documents = opened(model)[1].cuda(), random_tokens(2, 24), (torch.arange(24) // 10).repeat(2, 1)
    states, chosen = torch.randn(2, 24, 32).cuda(), anchors_at(tokens, range(20), 3)
    trace, text = Trace(tokens, documents, tokens >= 0, {FINAL: states}), tokens[0].cuda()
    anchors = Anchors(chosen.positions.cuda(), chosen.tokens.cuda())
    for _ in "the first pass checks the flash kernel", "the second":
        with counting_waits() as training, torch.autocast("cuda", torch.bfloat16):
            drafter.unroll(trace, anchors).float().square().sum().backward()
    drafter, cache, features = drafter.bfloat16(), DraftCache(), states[0].bfloat16()
    with counting_waits() as drafting, torch.no_grad():
        for seen, length in (0, 9), (8, 12):
            state = begin(drafter, cache, text[:length], features[seen : length - 1])
            drafter.advance(cache, state, text[:1], 1)
    return training + drafting


@pytest.mark.parametrize("architecture", ["deepseek_v3", "qwen3_5_moe"])
def test_neither_training_nor_drafting_waits_for_the_device(architecture, tmp_path):
    assert on_gpu(waits_of, save_with_head(tmp_path, architecture)) == {}
