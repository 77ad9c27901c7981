"""`train --engine` and `plan --engine`, with the engine at hand and without."""

import json
import shlex

import pytest
from fake_engine import acceptance_length
from faking import FakeEngine
from serving import flags, save_ascii_model

from fms_fsdp.folders import changed_files
from speculator.cli import main
from speculator.evaluation.stored_figures import StepCost, read_forecast

BRIEF = {"num_steps": 2, "stage2_start_step": 2, "corpus_tokens": 100, "speculator_width": None}
BRIEF |= {"evaluate": True, "eval_prompts": 2, "eval_tokens": 32}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_ascii_model(tmp_path_factory.mktemp("deep"), num_hidden_layers=8)


@pytest.fixture(autouse=True)
def short_forecast(monkeypatch):
    monkeypatch.setattr("speculator.tuning.forecast.MOST_ROUNDS", 3)


def test_a_run_begins_with_a_forecast_and_ends_with_the_engines_own_speed(model, train, tmp_path, capsys, monkeypatch):
    engine, run = FakeEngine(tmp_path), tmp_path / "run"
    monkeypatch.setenv("MASTER_PORT", "1")
    command = engine.command("--rate=0.9", "--draft-cost=0.05")
    train(run, model_path=model, engine="llama.cpp", engine_command=command, tune_minutes=0.2, **BRIEF)
    said = capsys.readouterr()
    result = json.loads((run / "tune.json").read_text())
    assert said.out.splitlines()[-1] == shlex.join(result["command"]) and result["drafts"]
    assert str(run / "gguf/base.gguf") in result["command"]
    headline = f"llama.cpp serves {model.rpartition('/')[2]} {result['speedup']:.2f} ("
    marks = [
        said.err.index(text) for text in ("breaks even at", "Training the", "The export is", "Evaluating", headline)
    ]
    assert marks == sorted(marks)
    assert json.loads((run / "evaluation.json").read_text())["speedup"] is None
    page = (run / "report.html").read_text()
    assert page.index(headline) < page.index("Acceptance length")
    for folder in run / "gguf", run / "speculator":
        card = (folder / "README.md").read_text().replace("\\", "")
        assert card.index(headline) < card.index("Acceptance length") and not changed_files(folder)
    tokens = result["best"]["draft"]["tokens"]
    assert f"--spec-draft-n-max {tokens} " in (run / "gguf/README.md").read_text()
    assert [cost.draft_tokens for cost in read_forecast(run / "forecast.json").costs] == [1, 7]
    assert not list(run.glob(".forecast*")) and not engine.survivors()
    assert not any("MASTER_PORT" in start["environment"] for start in engine.notes("words"))


def test_without_the_engine_the_command_is_marked_and_the_line_that_is_given_measures_it(
    model, train, tmp_path, capsys, monkeypatch
):
    run = tmp_path / "a run"
    monkeypatch.setattr("speculator.engines.vllm.Vllm.program", "no-vllm-here")
    train(run, model_path=model, engine="vllm", chat_template_kwargs='{"a": 1}', **BRIEF)
    said = capsys.readouterr()
    assert "Not measured" in said.err and said.out.splitlines()[-1].startswith("vllm serve")
    assert "not measured" in (run / "speculators/README.md").read_text() and not (run / "tune.json").exists()
    (line,) = (line for line in said.err.splitlines() if line.strip().startswith("speculator tune"))
    command = FakeEngine(tmp_path).command("serve", "--rate=0.9", "--draft-cost=0.02")
    main([*shlex.split(line)[1:], *flags(engine_command=command, minutes=0.2, max_new_tokens=32)])
    words = shlex.split(capsys.readouterr().out)
    assert json.loads(words[words.index("--default-chat-template-kwargs") + 1]) == {"a": 1}
    for name in "report.html", "speculators/README.md":
        assert "times as fast" in (run / name).read_text()

    train(run, model_path=model, engine="vllm", **BRIEF | {"num_steps": 3, "stage2_start_step": 3})
    assert not (run / "tune.json").exists() and "times as fast" not in (run / "speculators/README.md").read_text()


def test_an_engine_that_cannot_load_the_drafter_is_found_before_training(model, train, refusal, tmp_path):
    command = FakeEngine(tmp_path).command("--fault=ignores")
    said = refusal(train, tmp_path / "run", model_path=model, engine="llama.cpp", engine_command=command, **BRIEF)
    assert "vocab mismatch" in said and not (tmp_path / "run/corpus").exists()
    assert "needs --engine" in refusal(train, tmp_path / "other", candidates=model)


def test_plan_gives_the_cost_of_a_step(model, tmp_path, capsys):
    command = FakeEngine(tmp_path).command("--rate=0.3", "--draft-cost=2")
    main(["plan", *flags(model_path=model, engine="llama.cpp", engine_command=command)])
    lines = capsys.readouterr().out.partition("Forecast for llama.cpp")[2].splitlines()
    break_even = {int(line.split()[0]): float(line.split()[1]) for line in lines if line[:1].isdigit()}
    assert break_even == pytest.approx({1: 3, 7: 15}, rel=0.4)
    assert "will not pay" in lines[-1]


@pytest.mark.parametrize("drafts", [1, 3, 7])
def test_the_forecast_is_the_time_of_a_simulated_answer(drafts):
    cost, length = StepCost(draft_tokens=drafts, step=1.7, prefill=12, plain_prefill=10), acceptance_length(0.6, drafts)
    written, seconds = 1, 12
    while written < 1000:
        written, seconds = written + length, seconds + 1.7
    assert cost.speedup(length, 1000) == pytest.approx((10 + 999) / seconds, rel=0.01)
    assert cost.speedup(cost.break_even(128), 128) == pytest.approx(1)
