"""More --minutes or --corpus_tokens extend a finished run."""

import json
import shutil

import pytest
import yaml
from kills import BUDGETED, Killed, dying, same
from machine import Machine
from safetensors.torch import load_file

from fms_fsdp import folders
from fms_fsdp.base import stored_traces
from fms_fsdp.data.stream.shards import read_shard
from fms_fsdp.optim.schedule import rate_factor
from speculator.cli import main
from speculator.storage import plan_file
from speculator.training import run as training
from speculator.training.plan.run_plan import Plan
from speculator.training.trainer import Trainer

FIRST = {"num_steps": 4, "stage2_start_step": 3, "corpus_tokens": 300, "checkpoint_interval": 2, "draft_vocab_size": 99}
MORE = FIRST | {"corpus_tokens": 600}


def texts(run, name="corpus"):
    return [
        document["tokens"].tobytes() for path in sorted(run.glob(f"{name}/*.arrow")) for document in read_shard(path)
    ]


def settings(run):
    return yaml.safe_load((run / "config.yaml").read_text())


@pytest.fixture(scope="module")
def runs(train, tmp_path_factory):
    """A finished run, and a copy that was extended without a break."""
    first, extended = (tmp_path_factory.mktemp("growing") / "run" for _ in range(2))
    train(first, **FIRST)
    train(shutil.copytree(first, extended), **MORE)
    return first, extended


def test_more_tokens_add_new_text_and_as_many_steps_for_each(runs, train, tmp_path, capsys):
    first, extended = runs
    old, new = texts(first), texts(extended)
    vocabularies = [load_file(run / "speculator/model.safetensors")["vocabulary"].tolist() for run in runs]
    assert vocabularies[0] != vocabularies[1]
    assert new[: len(old)] == old and len(set(new)) == len(new) > len(old)
    assert [settings(extended)[name] for name in ("corpus_tokens", "stage2_start_step", "num_steps")] == [600, 7, 8]
    run = shutil.copytree(extended, tmp_path / "run")
    for flags in MORE, FIRST:
        _, lines = train(run, **flags)
        assert "This run is finished, at step 8" in capsys.readouterr().err
    assert [line["stage"] for line in lines] == [1, 1, 1, 2] * 2


def test_an_extension_killed_at_any_point_resumes_bit_for_bit(runs, train, tmp_path, monkeypatch):
    """Each start dies in turn at one of the places where something has been, or is about to be, stored."""
    first, extended = runs
    run, weights = shutil.copytree(first, tmp_path / "run"), "speculator/model.safetensors"
    points = [
        (plan_file, "write_json", 2),  # between the plan and its spare copy
        (stored_traces, "write_shard", 1),
        (Plan, "follow_the_clock", 1),  # after the new shard
        (training, "_schedule", 1),
        (Trainer, "step", 1),
        (Trainer, "step", 2),  # before the extension's first checkpoint
        (Trainer, "step", 4),
        (training, "write_speculator", 1),
        (folders, "_update", 1),
    ]
    for owner, name, fatal in points:
        with monkeypatch.context() as patch, pytest.raises(Killed):
            patch.setattr(owner, name, dying(getattr(owner, name), fatal))
            train(run, **MORE)
        assert (run / weights).read_bytes() == (first / weights).read_bytes(), name
    _, lines = train(run, **MORE)
    assert (run / weights).read_bytes() == (extended / weights).read_bytes() != (first / weights).read_bytes()
    unbroken = map(json.loads, (extended / "metrics.jsonl").read_text().splitlines())
    assert [line["loss"] for line in lines] == [line["loss"] for line in unbroken]


def test_an_extension_needs_no_checkpoint_and_writes_a_damaged_shard_again(runs, train, tmp_path):
    first, _ = runs
    run = shutil.copytree(first, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    (run / "corpus/shard_000000.arrow").write_bytes(b"")
    train(run, **MORE | {"corpus_tokens": 900})
    assert texts(run)[: len(texts(first))] == texts(first) and settings(run)["num_steps"] == 12


def test_more_minutes_extend_a_run_once_it_is_finished(train, tmp_path, monkeypatch, capsys):
    Machine(step_seconds=5, token_seconds=0.1).install(monkeypatch)
    flags = BUDGETED | {"stage2_share": 0, "report_interval": 1}
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(training, "write_speculator", dying(training.write_speculator, 1))
        train(tmp_path, minutes=1, **flags)
    steps = settings(tmp_path)["num_steps"]
    assert f"The time allowed only {steps} steps" in capsys.readouterr().err
    weights, lines = train(tmp_path, minutes=2, **flags)
    assert "goes on with its planned --minutes=1" in capsys.readouterr().err and len(lines) == steps

    old, measured = texts(tmp_path), {"evaluate": True, "eval_prompts": 1, "eval_tokens": 4}
    grown, lines = train(tmp_path, minutes=2, **flags | measured)
    assert 1.5 < len(lines) / steps < 2.7 and not same(grown, weights) and (tmp_path / "evaluation.json").exists()
    assert len(texts(tmp_path)) > len(old) and settings(tmp_path)["minutes"] == 2

    main(["train", f"--config={tmp_path}/config.yaml", "--minutes=3", "--evaluate=false"])
    assert settings(tmp_path)["num_steps"] > len(lines) and not (tmp_path / "evaluation.json").exists()
    assert json.loads((tmp_path / "plan.json").read_text())["seconds_spent"] == pytest.approx(180, abs=10)


def test_more_minutes_replay_more_of_the_users_data(train, tmp_path, monkeypatch):
    Machine(token_seconds=0.01).install(monkeypatch)
    data, run = tmp_path / "text.jsonl", tmp_path / "run"
    data.write_text("".join(json.dumps({"text": f"{number:03d} " * 15 + "end"}) + "\n" for number in range(100)))
    flags = BUDGETED | {"stage2_share": 0, "data_path": data, "validation_share": 0}
    train(run, minutes=1, **flags)
    old = texts(run, "traces")
    train(run, minutes=2, **flags)
    new = texts(run, "traces")
    assert new[: len(old)] == old and len(set(new)) == len(new) > 1.3 * len(old)


def test_an_extension_warms_up_and_decays_again():
    rates = [rate_factor(step, 390, 400, first_step=200) for step in range(200, 400)]
    peak = rates.index(max(rates))
    assert rates[0] == 0 and 0 < peak < 12 and rates[peak:] == sorted(rates[peak:], reverse=True)
    assert rates[190] == pytest.approx(max(rates) / 10, rel=0.02)
