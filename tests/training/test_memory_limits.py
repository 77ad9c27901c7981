"""Batches follow the memory that there is, and a run that cannot fit is refused."""

import json
import re

import pytest
import torch
from tiny import save_tiny, tiny_base, tiny_model

from fms_fsdp.backends import devices
from fms_fsdp.backends.plain import Plain
from fms_fsdp.base.generation import Request, Turn, batch, generate
from fms_fsdp.base.models import footprint
from fms_fsdp.base.trace import FINAL
from fms_fsdp.data.stream.packing import TOKENS_PER_TARGET
from speculator.cli import main
from speculator.decoding import decoder
from speculator.decoding.drafting import Strategy
from speculator.training.traces import sources as trace_sources
from speculator.training.trainer import Trainer

REQUESTS = [Request([Turn([3 + row] * (1 + 5 * row), 6)], [row]) for row in range(8)]


def limit_container(monkeypatch, folder, groups, files):
    monkeypatch.setattr(devices, "CGROUPS", folder)
    monkeypatch.setattr(devices, "OWN_CGROUPS", folder / "own")
    for name, text in {"own": groups, **files}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")


@pytest.mark.parametrize(
    ("groups", "files", "slurm"),
    [
        ("0::/", {"memory.max": 2**30}, ""),
        ("0::/job/step", {"job/memory.max": 2**30, "job/step/memory.max": "max"}, "0"),
        ("5:cpu:/a\n4:memory:/a", {"memory/a/memory.limit_in_bytes": 2**30}, ""),
        ("0::/", {"memory.max": "max"}, "1024"),
    ],
)
def test_the_limit_of_a_container_or_a_job_counts(monkeypatch, tmp_path, groups, files, slurm):
    limit_container(monkeypatch, tmp_path, groups, files)
    monkeypatch.setenv("SLURM_MEM_PER_NODE", slurm)
    assert devices.usable_memory(torch.device("cpu"), ranks_per_node=2) == 2**29


@pytest.mark.parametrize(
    ("flags", "cure"),
    [
        ({"batch_size": 2**14, "seq_length": 256}, "Lower --batch_size"),
        ({"stage2_batch_size": 2**20}, "Lower --stage2_batch_size"),
        ({"speculator_width": 2**14}, "Lower --speculator_width"),
    ],
)
def test_a_run_too_large_for_its_container_is_refused_before_the_weights_load(
    train, refusal, monkeypatch, tmp_path, flags, cure
):
    limit_container(monkeypatch, tmp_path, "0::/", {"memory.max": 2**31})
    monkeypatch.setattr("transformers.PreTrainedModel.from_pretrained", lambda *_, **__: pytest.fail("weights loaded"))
    message = refusal(train, tmp_path / "run", **flags)
    assert "may use 2.1" in message and cure in message


def test_a_start_is_counted_at_its_own_size(train, tiny_folder, refusal, monkeypatch, tmp_path, capsys):
    sizes = {"intermediate_size": 2**15, "tie_word_embeddings": False}
    start, parameters = save_tiny(tmp_path / "start", **sizes), tiny_model(**sizes).num_parameters()
    main(["plan", f"--model_path={tiny_folder}", f"--init_from={start}", "--device=cuda", "--world_size=2"])
    assert re.search(rf"llama drafter, no_shard +{parameters / 1e6:.1f} million", capsys.readouterr().out)

    # Weights, gradients and momentum alone would fill this.
    limit_container(monkeypatch, tmp_path, "0::/", {"memory.max": int(Plain.runtime_bytes) + 12 * parameters})
    train(tmp_path / "small", init_from=tiny_folder, speculator_width=None, num_steps=1, stage2_start_step=1)
    monkeypatch.setattr("speculator.commands.job.open_base", lambda *_: pytest.fail("the blocks were loaded"))
    assert "too little memory" in refusal(train, tmp_path / "run", init_from=start, speculator_width=None)


def test_a_refused_run_can_be_tried_anyway(train, refusal, monkeypatch, tmp_path):
    monkeypatch.setattr(Plain, "runtime_bytes", 1e15)
    assert "--check_memory=false tries anyway" in refusal(train, tmp_path / "run")
    assert len(train(tmp_path / "run", check_memory=False, num_steps=2, stage2_start_step=1)[1]) == 2


def batch_sizes(monkeypatch, most=8):
    sizes, decode = [], batch._Generation._decode

    def watched(self, jobs, *rest):
        sizes.append(sum(map(bool, jobs)))
        if sizes[-1] > most:
            raise torch.OutOfMemoryError("CUDA out of memory")
        decode(self, jobs, *rest)

    monkeypatch.setattr(batch._Generation, "_decode", watched)
    return sizes


def test_generation_sizes_its_batches_by_their_tokens(monkeypatch):
    base, expected = tiny_base(), generate(tiny_base(), REQUESTS, [FINAL])
    room = base.footprint.generating(4, 2 * 64, 42, 1) / footprint.FREE_SHARE
    monkeypatch.setattr(batch, "free_memory", lambda *_: room + 1)
    sizes = batch_sizes(monkeypatch)
    assert torch.equal(generate(base, REQUESTS, [FINAL]).tokens, expected.tokens)
    assert list(dict.fromkeys(sizes)) == [4, 3, 1]  # the last two prompts grow into a second page


def test_generation_that_runs_out_of_memory_halves_its_batch(monkeypatch):
    expected, sizes = generate(tiny_base(), REQUESTS, [FINAL]), batch_sizes(monkeypatch, most=3)
    assert torch.equal(generate(tiny_base(), REQUESTS, [FINAL]).tokens, expected.tokens)
    assert sizes[0] == 8 and sizes[1] <= 5 and max(sizes[3:]) <= 3


def test_long_prompts_and_many_rows_are_read_in_parts(monkeypatch):
    base, stock, prompt = tiny_base(), tiny_model(), list(range(3, 43))
    expected = stock.generate(torch.tensor([prompt]), max_new_tokens=5, do_sample=False)[0].tolist()
    passes, run = [], base.run
    monkeypatch.setattr(base, "run", lambda tokens, *rest: passes.append(tokens.numel()) or run(tokens, *rest))
    monkeypatch.setattr(decoder, "PREFILL_TOKENS", 16)
    monkeypatch.setattr(Plain, "prefill_tokens", 16)
    monkeypatch.setattr(footprint, "READ_TOKENS", 16)
    assert generate(base, [Request([Turn(prompt, 5)], [0]), *REQUESTS], top_k=1).tokens[0].tolist() == expected
    assert prompt + decoder.tokens_of(decoder.decode(base, Strategy(), prompt, decoder.Sampling(5))) == expected
    rows = torch.tensor(prompt).view(5, 8)
    states = base.read(rows, rows * 0, rows > 0).states[FINAL]
    torch.testing.assert_close(states, stock.model(rows)[0], atol=1e-4, rtol=0)
    assert max(passes) <= 16


def test_long_chats_make_no_pass_of_stage_2_larger_than_one_of_stage_1(
    train, tiny_folder, monkeypatch, tmp_path, capsys
):
    chats = tmp_path / "chats.jsonl"
    turns = ([{"role": "user", "content": "x" * size}, {"role": "assistant", "content": "yes"}] for size in (2, 90) * 9)
    chats.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in turns))
    flags = {"data_path": chats, "corpus_tokens": None, "answer_length": None, "seq_length": 32}
    flags |= {"num_steps": 1, "stage2_start_step": 0, "batch_size": 2, "stage2_batch_size": 8}
    flags |= {"base_dtype": "fp32", "param_dtype": "fp32"}  # some processors default to bfloat16
    _, whole = train(tmp_path / "whole", **flags)

    passes, step = [], Trainer.step
    monkeypatch.setattr(trace_sources, "SMALLEST_PASS", 1)
    monkeypatch.setattr(Trainer, "step", lambda self, parts, *rest: passes.extend(parts) or step(self, parts, *rest))
    _, divided = train(tmp_path / "divided", **flags)
    assert len(passes) > 1 and max(part.text.tokens.numel() for part in passes) <= 2 * TOKENS_PER_TARGET * 36
    assert divided[0]["loss"] == pytest.approx(whole[0]["loss"], abs=1e-5)

    capsys.readouterr()
    main(["plan", f"--model_path={tiny_folder}", f"--data_path={chats}"])
    longest = max(int(part.text.positions[~part.text.mask & part.text.mask.roll(-1, 1)].max()) + 1 for part in passes)
    assert ["a prompt of stage 2, at most", str(longest)] in [
        line.strip().rsplit(maxsplit=1) for line in capsys.readouterr().out.splitlines()
    ]
