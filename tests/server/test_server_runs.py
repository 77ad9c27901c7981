"""Whole commands against the stand-in for vLLM."""

import json
import os
import shlex
import shutil
import signal

import forked
import pytest
import torch
from safetensors.torch import load_file, save_file
from serving import BRIEF, assert_plain_states, extracting, flags, runner_of, stored_tokens
from stand_in import Reply, StandIn
from tiny import SMALL_RUN, save_tiny

from fms_fsdp.base.generation import Request, Turn
from fms_fsdp.base.trace import FINAL
from speculator.cli import main
from speculator.server.connection import KEY_VARIABLE
from speculator.server.server_runner import CHECK_PROMPTS

SHAPE = {"speculator_width": SMALL_RUN["speculator_width"], "num_steps": 1}


@pytest.fixture(scope="module")
def without_blocks(tiny_folder, tmp_path_factory):
    """A copy of the model from which no block could be loaded."""
    folder = shutil.copytree(tiny_folder, tmp_path_factory.mktemp("hollow") / "model")
    kept = {name: weight for name, weight in load_file(folder / "model.safetensors").items() if "layers" not in name}
    save_file(kept, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("family", [pytest.param("mlp", marks=pytest.mark.slow), "eagle3"])
def test_with_extraction_a_run_needs_no_block_and_learns_the_same(family, tiny_folder, without_blocks, train, tmp_path):
    run = {**BRIEF, "drafter": family, "evaluate": True, "eval_prompts": 1, "eval_tokens": 8}
    run |= {"base_dtype": "fp32", "param_dtype": "fp32"}  # some processors default to bfloat16
    with StandIn("serve", tiny_folder) as server:
        _, read_here = train(tmp_path / "text", server=server.url, **run)
    with extracting(tiny_folder, tmp_path / "states", drafter=family, **SHAPE) as server:
        _, extracted = train(tmp_path / "run", model_path=without_blocks, server=server.url, **run)
    assert stored_tokens(tmp_path / "run/corpus") == stored_tokens(tmp_path / "text/corpus")
    assert [line["loss"] for line in extracted] == pytest.approx([line["loss"] for line in read_here], rel=0.02)
    untimed, timed = (json.loads((tmp_path / name / "evaluation.json").read_text()) for name in ("run", "text"))
    assert untimed["chain_acceptance_length"] == timed["chain_acceptance_length"] and untimed["speedup"] is None
    assert not list(server.folder.iterdir())


def test_the_smoke_test_and_rows_of_data_go_to_an_extracting_server(
    tiny_folder, without_blocks, train, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr("speculator.commands.job.SMOKE_TOKENS", 4)
    data = tmp_path / "data.jsonl"
    data.write_text("".join(json.dumps({"text": f"Line {n} of the data. " * (n % 3 + 1)}) + "\n" for n in range(40)))
    run = {**BRIEF, "data_path": data, "corpus_tokens": None, "stage2_start_step": 5, "smoke_test": "code"}
    _, local = train(tmp_path / "local", **{**run, "server_timeout": None})
    said = capsys.readouterr().err.partition("Smoke test")[2].split("\n\n")[:2]
    with extracting(tiny_folder, tmp_path / "states", **SHAPE) as server:
        _, served = train(tmp_path / "run", model_path=without_blocks, server=server.url, **run)
    assert capsys.readouterr().err.partition("Smoke test")[2].split("\n\n")[:2] == said != [""]
    assert [line["loss"] for line in served] == pytest.approx([line["loss"] for line in local], rel=1e-3)


def test_the_printed_command_has_the_layers_of_each_family(tiny_folder, tmp_path, capsys):
    for family in "mlp", "eagle3", "dflash":
        main(["vllm", *flags(model_path=tiny_folder, drafter=family, nproc=2, hidden_states_path=tmp_path / "a b")])
        with StandIn(*shlex.split(capsys.readouterr().out)[1:]) as server:
            assert server.layers[-1] == 4 and (len(server.layers) > 1) == (family != "mlp")
            assert server.folder.parent == tmp_path / "a b"


@pytest.mark.parametrize("architecture", ["MixtralForCausalLM", "Glm4MoeForCausalLM", "DeepseekV32ForCausalLM"])
def test_no_command_is_printed_for_a_model_whose_states_vllm_cannot_extract(
    architecture, tiny_folder, tmp_path, refusal
):
    config = json.loads((shutil.copytree(tiny_folder, tmp_path / "model") / "config.json").read_text())
    (tmp_path / "model/config.json").write_text(json.dumps(config | {"architectures": [architecture]}))
    command = ["vllm", *flags(model_path=tmp_path / "model", hidden_states_path=tmp_path)]
    assert f"cannot extract all the hidden states of {architecture}" in refusal(main, command)


@pytest.mark.parametrize("gives_output", [True, False])
def test_one_request_gives_an_answer_and_its_states_where_the_server_can(gives_output, tiny_folder, tmp_path):
    requests = [Request([Turn([1, 40, 41], 3), Turn([7], 4 + row)], [row]) for row in range(3)]
    with extracting(tiny_folder, tmp_path / "states", **SHAPE) as server, runner_of(tiny_folder, server.url) as runner:
        server.gives_output, before = gives_output, len(server.requests)
        assert_plain_states(tiny_folder, runner.generate(requests, {FINAL}, 10), {FINAL})
    assert len(server.requests) - before == (6 if gives_output else 9)


def test_a_server_that_has_a_drafter_gets_few_requests_and_no_top_k(tiny_folder):
    with StandIn("serve", tiny_folder) as server:
        server.metrics = "vllm:spec_decode_num_drafts_total 7"
        with runner_of(tiny_folder, server.url, server_concurrency=None) as runner:
            runner.generate([Request([Turn([1, 40], 3)], [0])], (), 10)
    assert runner.concurrency == 32 and {request["top_k"] for request in server.requests} == {-1}


def test_the_printed_command_takes_as_many_gpus_as_the_heads_allow(tiny_folder, tmp_path, capsys):
    main(["vllm", *flags(model_path=tiny_folder, hidden_states_path=tmp_path, server_gpus=3)])
    assert capsys.readouterr().out.endswith(" --tensor-parallel-size 2\n")


def test_missing_layers_are_refused_with_the_command_that_works(tiny_folder, train, refusal, tmp_path):
    with extracting(tiny_folder, tmp_path / "states", drafter="mlp") as server:
        message = refusal(train, tmp_path / "run", server=server.url, drafter="eagle3", **BRIEF)
    assert "extracts layers [4], and this drafter needs" in message and not (tmp_path / "run/corpus").exists()
    with StandIn(*shlex.split(message.partition("  vllm")[2])) as server:
        train(tmp_path / "run", server=server.url, drafter="eagle3", **BRIEF)


def test_too_short_a_context_for_stage_2_is_refused_before_stage_1(tiny_folder, train, refusal, tmp_path):
    with StandIn("serve", tiny_folder, "--max-model-len", 120) as server:
        message = refusal(train, tmp_path / "run", server=server.url, **{**BRIEF, "stage2_seq_length": 200})
    assert "--max-model-len" in message and not (tmp_path / "run/metrics.jsonl").exists()


def fail_from_step(server, folder, step, fault=lambda: None):
    """Requests are sent ahead of the steps, so it is their place in the run that counts, and not the time."""
    seen = []

    def before(request):
        if (folder / "config.yaml").exists():
            seen.append(request["seed"])
            if list(dict.fromkeys(seen)).index(request["seed"]) >= 4 * (step - 3):
                fault()
                raise Reply(None)

    server.before = before


def test_a_server_that_stays_down_stops_the_run_with_its_work_saved(tiny_folder, train, refusal, tmp_path, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "open-sesame")
    folder, run = tmp_path / "run", {**BRIEF, "checkpoint_interval": 100, "server_concurrency": 1}
    with StandIn("serve", tiny_folder, "--api-key", "open-sesame") as server:
        unbroken, _ = train(tmp_path / "unbroken", server=server.url, **run)
        fail_from_step(server, folder, 4)
        message = refusal(train, folder, server=server.url, **{**run, "server_timeout": 3})
        assert "has failed for 3 s" in message and "same command" in message
        assert [path.name for path in (folder / "checkpoints").iterdir()] == ["step_3_ckp"]
        server.before = lambda _: None
        resumed, _ = train(folder, server=server.url, **run)
    torch.testing.assert_close(resumed, unbroken, atol=0, rtol=0)
    written = [path.read_bytes() for path in folder.rglob("*") if path.is_file()]
    assert not any(b"open-sesame" in text for text in [*written, message.encode()])


def test_a_signal_to_stop_does_not_wait_for_a_server_that_is_down(tiny_folder, train, tmp_path):
    def signal_at_step_4():
        if len((tmp_path / "run/metrics.jsonl").read_text().splitlines()) == 3 and not sent:
            sent.append(os.kill(os.getpid(), signal.SIGUSR1))

    sent, run = [], {**BRIEF, "checkpoint_interval": 100, "server_concurrency": 1}
    with StandIn("serve", tiny_folder) as server, pytest.raises(SystemExit) as stop:
        fail_from_step(server, tmp_path / "run", 4, signal_at_step_4)
        train(tmp_path / "run", server=server.url, **run)
    assert stop.value.code == 75 and (tmp_path / "run/checkpoints/step_3_ckp").exists()


def test_two_ranks_write_the_corpus_of_one_and_keep_it_when_they_resume(tiny_folder, train, tmp_path):
    run = {**SMALL_RUN, **BRIEF, "model_path": tiny_folder, "global_batch_size": 4, "generation_batch_size": 2}
    run |= {"corpus_tokens": 400, "stage2_batch_size": 2, "mixed_precision": False}
    with extracting(tiny_folder, tmp_path / "states", **SHAPE) as server:
        _, alone = train(tmp_path / "one", server=server.url, **run)
        command, log = ["train", *flags(ckpt_save_path=tmp_path / "two", server=server.url, **run)], tmp_path / "log"
        assert forked.finish(forked.start(2, main, command, log=log)) == [0, 0], log.read_text()
        shards = {path: path.stat().st_mtime_ns for path in (tmp_path / "two/corpus").iterdir()}
        assert forked.finish(forked.start(2, main, command, log=log)) == [0, 0], log.read_text()
    assert len(shards) > 1 and shards == {path: path.stat().st_mtime_ns for path in (tmp_path / "two/corpus").iterdir()}
    assert stored_tokens(tmp_path / "two/corpus") == stored_tokens(tmp_path / "one/corpus")
    together = [json.loads(line)["loss"] for line in (tmp_path / "two/metrics.jsonl").read_text().splitlines()]
    assert together == pytest.approx([line["loss"] for line in alone], rel=1e-3)


def test_prepare_stores_the_very_tokens_that_the_server_answered(tiny_folder, tmp_path):
    chats = [[{"role": "user", "content": f"Q{n}"}, {"role": "assistant", "content": "Old"}] for n in range(3)]
    (tmp_path / "chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    with StandIn("serve", tiny_folder) as server:
        exchanges = []
        server.after = lambda reply: exchanges.append(reply["choices"][0])
        given = flags(model_path=tiny_folder, input=tmp_path / "chats.jsonl", output=tmp_path / "out", device="cpu")
        main(["prepare", *given, *flags(server=server.url, regenerate=True, answer_length=9)])
    answered = [choice["prompt_token_ids"] + choice["token_ids"] for choice in exchanges[1 + len(CHECK_PROMPTS) :]]
    assert len(answered) == 3 and sorted(stored_tokens(tmp_path / "out")) == sorted(answered)


def test_prepare_refuses_a_server_of_other_weights(tiny_folder, without_blocks, refusal, tmp_path):
    (tmp_path / "prompts.txt").write_text("Q\n")
    other = save_tiny(tmp_path / "other", seed=1)
    given = ["prepare", *flags(input=tmp_path / "prompts.txt", output=tmp_path / "out", device="cpu", answer_length=4)]
    with StandIn("serve", other) as server:
        assert "greedy tokens" in refusal(main, [*given, *flags(model_path=tiny_folder, server=server.url)])
    with extracting(other, tmp_path / "states", **SHAPE) as server:
        assert "greedy tokens" in refusal(main, [*given, *flags(model_path=without_blocks, server=server.url)])
    assert not list(tmp_path.glob("out/**/*.arrow"))
    with extracting(tiny_folder, tmp_path / "states", **SHAPE) as server:
        main([*given, *flags(model_path=without_blocks, server=server.url)])
    assert len(stored_tokens(tmp_path / "out")) == 1


def test_a_servers_flags_need_a_server(train, refusal, tmp_path):
    assert "--server_concurrency needs" in refusal(train, tmp_path / "run", server_concurrency=3)
