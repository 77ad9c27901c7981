"""Under a time budget the clock ends each phase, and a resume follows what it decided."""

import json
import shutil

import pytest
import yaml
from kills import BUDGETED, kill_at, same
from machine import Machine

from fms_fsdp.data.stream.packing import drafted
from fms_fsdp.data.stream.shards import read_shard
from speculator.cli import main

RUN = BUDGETED | {"minutes": 2, "report_interval": 1, "stage2_batch_size": 2, "generation_batch_size": 32}
STEP_TARGETS = 32 + 3 + 1
SPEEDS = {
    "steady": lambda _: 1,
    "half as fast from the middle": lambda now: 1 + (now > 60),
    "half as fast while it generates": lambda now: 1 + (now > 15),
    "three times as fast once it trains": lambda now: 1 if now < 45 else 1 / 3,
}


def record(run):
    return json.loads((run / "plan.json").read_text())


def most_epochs(run, lines):
    """By the targets that the shards really hold."""
    rounds, shards = record(run)["rounds"], iter(sorted(run.glob("*/shard_*.arrow")))
    ends = [*(each["step"] for each in rounds[1:]), sum(line["stage"] == 1 for line in lines)]
    targets = [
        sum(len(drafted(text["mask"])) for _ in each["shards"] for text in read_shard(next(shards))) for each in rounds
    ]
    return max((end - each["step"]) * STEP_TARGETS / held for each, end, held in zip(rounds, ends, targets))


@pytest.mark.parametrize("speed", SPEEDS)
def test_a_run_ends_on_time_with_its_schedule_finished_and_nothing_memorised(speed, train, tmp_path, monkeypatch):
    Machine(slowness=SPEEDS[speed]).install(monkeypatch)
    _, lines = train(tmp_path, **RUN)
    assert record(tmp_path)["seconds_spent"] == pytest.approx(120, rel=0.05)
    rates = [line["lr"] for line in lines if line["stage"] == 1]
    assert max(rates) == pytest.approx(3e-3, rel=0.05) and rates[-1] < 0.12 * 3e-3 and lines[-1]["stage"] == 2
    assert 0.5 < most_epochs(tmp_path, lines) <= 4


def test_a_machine_that_trains_faster_than_forecast_gets_more_text(train, tmp_path, monkeypatch):
    Machine(step_seconds=0.15).install(monkeypatch)
    _, lines = train(tmp_path, **RUN | {"minutes": 1})
    assert len(record(tmp_path)["rounds"]) > 1 and most_epochs(tmp_path, lines) <= 4
    assert record(tmp_path)["seconds_spent"] == pytest.approx(60, rel=0.05)


@pytest.mark.parametrize("share", [None, 0])
def test_time_that_the_data_cannot_fill_goes_to_new_samples_or_is_left(share, train, tmp_path, monkeypatch, capsys):
    Machine().install(monkeypatch)
    (tmp_path / "data.txt").write_text("Some text to read, again and again. " * 4)
    _, lines = train(tmp_path / "run", **RUN | {"minutes": 1}, data_path=tmp_path / "data.txt", stage2_share=share)
    assert 3 < sum(line["stage"] == 1 for line in lines) * STEP_TARGETS / (36 * 4) <= 4.1
    assert ("would memorise its text" in capsys.readouterr().err) == (share == 0)
    assert (record(tmp_path / "run")["seconds_spent"] > 55) == (share is None)


def test_a_resume_repeats_what_the_clock_decided_on_any_machine(train, tmp_path, monkeypatch, capsys):
    """The first machine slows down, and the buffer holds a part of the text, so there are several of each decision."""
    machine, flags = Machine(slowness=lambda now: 1 + (now > 30)).install(monkeypatch), RUN | {"trace_gb": 4e-5}
    flags |= {"minutes": 3, "keep_checkpoints": 100, "report_interval": None}
    weights, lines = train(run := tmp_path / "run", **flags)
    decided = record(run)
    assert len(decided["paces"]) > 1 and len(decided["rounds"]) > 1
    assert f"held-out acceptance length {lines[-1]['validation_acceptance_length']:.2f}" in capsys.readouterr().err

    machine.slowness = lambda _: 7
    shutil.rmtree(run / "speculator")
    for checkpoint in sorted(run.glob("checkpoints/*"), key=lambda path: int(path.name.split("_")[1]))[1:]:
        shutil.rmtree(checkpoint)
    assert same(train(run, **flags)[0], weights) and record(run)["seconds_spent"] == decided["seconds_spent"]
    main(["train", f"--config={run}/config.yaml", f"--ckpt_save_path={tmp_path}/again"])
    assert (tmp_path / "again/speculator/model.safetensors").read_bytes() == (
        run / "speculator/model.safetensors"
    ).read_bytes()


def test_a_course_that_was_edited_is_refused_and_one_for_other_counts_is_passed_over(train, tmp_path, refusal, capsys):
    assert "--course is not as a run wrote it" in refusal(train, tmp_path, course='{"rounds": 3}')
    assert len(train(tmp_path, course='{"chosen": {"num_steps": 5}}', num_steps=2, stage2_start_step=2)[1]) == 2
    assert "--course has no effect" in capsys.readouterr().err


def test_a_killed_run_keeps_to_its_budget(train, tmp_path, monkeypatch):
    Machine().install(monkeypatch)
    kill_at(20, monkeypatch, train, tmp_path, **RUN)
    _, lines = train(tmp_path, **RUN)
    assert [line["step"] for line in lines] == list(
        range(1, yaml.safe_load((tmp_path / "config.yaml").read_text())["num_steps"] + 1)
    )
    assert record(tmp_path)["seconds_spent"] == pytest.approx(120, rel=0.05)
