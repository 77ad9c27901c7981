"""No command deletes or replaces what it did not write."""

import contextlib
import json
import shutil
from dataclasses import fields
from pathlib import Path
from unittest.mock import Mock

import pytest
from safetensors import SafetensorError
from tiny import SMALL_RUN

from speculator.cli import COMMANDS, main

MODEL, SPECULATOR, CPU = "--model_path=model", "--speculator_path=run", "--device=cpu"
RUN = SMALL_RUN | {"num_steps": 2, "stage2_start_step": 2, "corpus_tokens": 100, "keep_checkpoints": 1}
# For each command with an output: its flags, and those that make it write something else there.
WRITERS = {
    "train": ([MODEL, *(f"--{name}={value}" for name, value in RUN.items())], "--corpus_tokens=200"),
    "evaluate": ([SPECULATOR, CPU, "--prompts=prompts.jsonl", "--max_new_tokens=2", "--tree_size=1"], "--raw"),
    "export": ([SPECULATOR, "--format=fms"], "--format=arctic"),
    "prepare": ([MODEL, CPU, "--input=text.txt"], "--input=mine/README.md"),
    "capture": ([MODEL, CPU, "--prompts=prompts.jsonl", "--modules=model.norm"], "--raw"),
    "report": (["run"], "--runs=run,run"),
}
OUTPUT_FLAGS = {"output", "ckpt_save_path"}
USERS_NAMES = "README.md", "config.json", "config.yaml", "model.safetensors", "shards/0000000.arrow"


def files(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def output_flags(command):
    return OUTPUT_FLAGS & {field.name for field in fields(COMMANDS[command])}


def run(command, output, *more):
    (flag,) = output_flags(command)
    main([command, *WRITERS[command][0], f"--{flag}={output}", *more])


@pytest.fixture(autouse=True)
def workplace(finished_run, tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for chart in "training_chart", "category_chart":
        monkeypatch.setattr(f"speculator.evaluation.html_report.{chart}", lambda _: b"")
    shutil.copytree(finished_run, "run")
    shutil.copytree(tiny_folder, "model")
    Path("prompts.jsonl").write_text('{"prompt": "one"}\n')
    Path("text.txt").write_text("Some running text, which is long enough. " * 30)
    Path("mine/shards").mkdir(parents=True)
    for name in USERS_NAMES:
        Path("mine", name).write_text(f"My own {name}, with a few words in it. " * 9)


def test_every_command_that_writes_is_tested_here():
    only_print = {"plan", "vllm"}  # and take train's flags
    needs_a_server = {"bench", "tune"}  # test_bench.py and test_tune.py have the same checks
    assert {command for command in COMMANDS if output_flags(command)} - only_print - needs_a_server == WRITERS.keys()


@pytest.mark.parametrize("command", WRITERS)
def test_an_output_that_names_the_users_files_is_refused(command, refusal):
    before = files()
    for output in "prompts.jsonl", "model/model.safetensors", "model/config.json", "run/plan.json", "mine":
        assert output in refusal(run, command, output)
        assert files().items() >= before.items(), output


@pytest.mark.parametrize("command", WRITERS)
def test_what_the_user_adds_to_an_output_is_kept(command):
    run(command, "out")
    folders = [path for path in (Path("out"), *Path("out").rglob("*")) if path.is_dir()]
    added = {folder / name: f"{folder}/{name}".encode() for folder in folders for name in ("notes.txt", ".git/HEAD")}
    for path, content in added.items():
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content)
    before = files()
    # These may refuse, since an added file could be taken for a part of their output.
    with contextlib.suppress(*[SystemExit] * (command in ("export", "prepare"))):
        run(command, "out", WRITERS[command][1])
        assert files() != before
    assert set(files().values()) >= set(added.values())


def test_a_repeated_run_keeps_the_users_edits(train):
    edited = [Path("run", name) for name in ("config.yaml", "evaluation.json", "report.html", "speculator/README.md")]
    for path in edited:
        path.write_text(f"# My {path}")
    train(Path("run"), num_steps=13)
    assert [Path(f"{path}.kept").read_text() for path in edited] == [f"# My {path}" for path in edited]


def test_a_finished_run_stays_as_it_is_with_its_figures(train, capsys):
    for name in "checkpoints", "corpus", "index":
        shutil.rmtree(Path("run", name))
    before = files("run")
    train(Path("run"), evaluate=False)
    assert "This run is finished, at step 12" in capsys.readouterr().err
    assert files("run") == before and json.loads(before[Path("run/speculator/config.json")])["figures"]


def test_a_full_disk_leaves_the_earlier_speculator(train, refusal, monkeypatch):
    before = files("run/speculator")
    with monkeypatch.context() as patch:
        full = Mock(side_effect=SafetensorError("No space left on device"))
        patch.setattr("speculator.drafters.stored.save_file", full)
        assert "Check the free space" in refusal(train, Path("run"), num_steps=13)
    assert files("run/speculator") == before
    assert train(Path("run"), num_steps=13)[1][-1]["step"] == 13 and files("run/speculator") != before


def test_a_run_that_made_nothing_starts_afresh(train, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr("fms_fsdp.base.stored_traces.write_shard", Mock(side_effect=KeyboardInterrupt))
        train(Path("out"), num_steps=1)
    assert Path("out/plan.json").exists()
    assert len(train(Path("out"), num_steps=1, data_path="text.txt")[1]) == 1


def test_a_killed_shard_is_removed(train, monkeypatch):
    def killed(path, *_):
        path.parent.mkdir(exist_ok=True)
        path.with_name(".shard_000099.arrow.123.partial").touch()
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr("fms_fsdp.base.stored_traces.write_shard", killed)
        train(Path("out"), num_steps=1)
    assert list(Path("out").rglob("*.partial"))
    train(Path("out"), num_steps=1)
    assert not list(Path("out").rglob("*.partial"))
