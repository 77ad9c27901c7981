import base64
import json
import re
import shutil
import sys
from unittest.mock import Mock
from xml.etree import ElementTree

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fms_fsdp import trackers
from speculator.cli import main


def test_model_output_and_prompts_stay_text(finished_run, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "run")
    result = json.loads((run / "evaluation.json").read_text())
    result["answers"][0] |= {"prompt": "<script>a</script>", "spans": [["<img src=x>", True]]}
    result["categories"]["$\\bad{$"] = result["categories"]["writing"]
    (run / "evaluation.json").write_text(json.dumps(result))
    main(["report", str(run)])
    page = (run / "report.html").read_text()
    assert "<script>" not in page and "<mark>&lt;img src=x&gt;</mark>" in page
    assert f"{result['speedup']:.2f} times" in page and 'src="http' not in page


def test_an_untimed_evaluation_with_odd_categories_and_ties_is_reported(finished_run, tmp_path, capsys):
    run, prompts = shutil.copytree(finished_run, tmp_path / "run"), tmp_path / "prompts.jsonl"
    prompts.write_text(json.dumps({"category": "a\x01\x1b[2J", "turns": ["one"]}) + "\n")
    flags = f"--prompts={prompts}", "--timed=false", "--max_new_tokens=4", "--tree_size=2", "--device=cpu"
    main(["evaluate", f"--speculator_path={run}", f"--output={run}/evaluation.json", *flags])
    assert "\x1b" not in capsys.readouterr().out
    result = json.loads((run / "evaluation.json").read_text())
    result["mismatch_list"] = [{"prompt": "\ud800", "position": 3, "logit_gap": 0.0, "tie": True}]
    (run / "evaluation.json").write_text(json.dumps(result))
    main(["report", str(run)])
    page = (run / "report.html").read_text()
    assert "Decoding was not timed" in page and "a tie within rounding" in page
    charts = [ElementTree.fromstring(base64.b64decode(data)) for data in re.findall(r'base64,([^"]*)', page)]
    assert [chart.tag for chart in charts] == ["{http://www.w3.org/2000/svg}svg"] * 2


def test_a_run_in_progress_is_compared_with_a_finished_one(finished_run, tmp_path):
    unfinished = shutil.copytree(finished_run, tmp_path / "run", ignore=shutil.ignore_patterns("speculator", "eval*"))
    lines = (unfinished / "metrics.jsonl").read_text().splitlines(keepends=True)
    (unfinished / "metrics.jsonl").write_text("".join(lines[:4]) + lines[4][:20])
    main(["report", str(finished_run), str(unfinished), f"--output={tmp_path}/both.html"])
    page = (tmp_path / "both.html").read_text()
    assert "2 runs compared" in page and "At step 4 of 12" in page


def test_a_resumed_run_continues_its_tracker_run(train, tmp_path):
    train(tmp_path, tracker="tensorboard", num_steps=4)
    _, metrics = train(tmp_path, tracker="tensorboard", num_steps=6)
    (logged,) = (tmp_path / "tracker/speculator").iterdir()
    events = EventAccumulator(str(logged)).Reload().Scalars("loss")
    assert [(event.step, round(event.value, 3)) for event in events] == [
        (m["step"], round(m["loss"], 3)) for m in metrics
    ]


def test_a_failing_tracker_does_not_stop_training(train, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(trackers.TRACKERS, "tensorboard", lambda *_: (lambda *_: 1 / 0, lambda: None))
    assert len(train(tmp_path, tracker="tensorboard", num_steps=3)[1]) == 3
    assert capsys.readouterr().err.count("tracker failed") == 1


def test_wandb_is_given_steps_that_are_repeated_after_a_crash(tmp_path, monkeypatch):
    """It drops a line whose `step` argument is below the last one, so ours must be a metric."""
    monkeypatch.setitem(sys.modules, "wandb", wandb := Mock())
    tracker = trackers.Tracker("wandb", tmp_path, "project", "id", {})
    for step in 4, 5, 4:
        tracker.send(step, {"loss": 1.0})
    run = wandb.init.return_value
    run.define_metric.assert_called_once_with("*", step_metric="step")
    assert [(call.args[0]["step"], call.kwargs) for call in run.log.call_args_list] == [(4, {}), (5, {}), (4, {})]


def test_a_resumed_run_continues_its_aim_run(train, tmp_path):
    aim = pytest.importorskip("aim")
    train(tmp_path, tracker="aim", num_steps=4)
    _, metrics = train(tmp_path, tracker="aim", num_steps=6)
    repo = aim.Repo(str(tmp_path / "tracker"))
    (only,) = repo.list_all_runs()
    run = aim.Run(only, repo=repo, force_resume=True)
    steps, losses = run.get_metric("loss", aim.storage.context.Context({})).values.sparse_list()
    run.close()
    assert sorted(losses) == pytest.approx(sorted(line["loss"] for line in metrics)) and len(set(steps)) == 6


def test_a_resumed_run_continues_its_wandb_run(train, tmp_path, monkeypatch, capsys):
    pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    train(tmp_path, tracker="wandb", num_steps=4)
    _, metrics = train(tmp_path, tracker="wandb", num_steps=6)
    # Offline, each start writes a log of its own, and `wandb sync` joins those with one id.
    logs = sorted(tmp_path.glob("tracker/wandb/offline-run-*/*.wandb"))
    assert {log.name for log in logs} == {f"run-{json.loads((tmp_path / 'plan.json').read_text())['run_id']}.wandb"}
    assert f"{metrics[-1]['loss']:.8f}"[:6].encode() in logs[-1].read_bytes()
    assert "tracker failed" not in capsys.readouterr().err
