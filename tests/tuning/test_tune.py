"""`speculator tune`, against a real llama.cpp and against an engine whose speed is a formula and that can misbehave."""

import json
import shlex
import signal
import subprocess
import sys
import time

import pytest
from faking import FakeEngine
from llama_cpp import LlamaServer, program
from serving import flags, save_ascii_model

from speculator.cli import main
from speculator.tuning import deployment, supervisor
from speculator.tuning.process import telling_line

PROMPTS = [f"Question {number}: {'why ' * number}?" for number in range(9)]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return save_ascii_model(folder / "large", hidden_size=64), save_ascii_model(folder / "small", num_hidden_layers=1)


@pytest.fixture
def engine(tmp_path):
    return FakeEngine(tmp_path)


@pytest.fixture
def words(models, engine, tmp_path):
    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS))

    def of(*engine_flags, **given):
        usual = {"engine": "vllm", "model_path": models[0], "candidates": models[1], "minutes": 0.5}
        usual |= {"prompts": tmp_path / "prompts.txt", "max_new_tokens": 32, "output": tmp_path / "tune.json"}
        usual |= {"work_path": tmp_path / "work", "engine_command": engine.command(*engine_flags)}
        return ["tune", *flags(**usual | given)]

    return of


@pytest.fixture
def tune(words, tmp_path):
    def run(*engine_flags, **given):
        main(words(*engine_flags, **given))
        return json.loads((tmp_path / "tune.json").read_text())

    return run


def test_it_prints_the_command_that_pays_and_confirms_it_on_other_prompts(tune, engine, models, capsys):
    result = tune("serve", "--port", 8123, "--host=0.0.0.0", "--rate=0.9", "--draft-cost=0.02")
    command = result["command"]
    assert capsys.readouterr().out == shlex.join(command) + "\n"
    assert command[command.index("serve") + 1 :][:4] == [models[0], "--port", "8123", "--host=0.0.0.0"]
    assert json.loads(command[-1])["model"] == models[1]
    low, high = result["intervals"]["speedup"]
    assert 1 < low <= result["speedup"] <= high
    assert {trial["candidate"] for trial in result["trials"]} == {"no drafter", "small", "n-gram lookup"}

    starts = engine.notes("words")
    assert all("--host=0.0.0.0" not in start["words"] and "127.0.0.1" in start["words"] for start in starts)
    asked = [[note["prompt"] for note in engine.notes("prompt") if note["pid"] == start["pid"]][1:] for start in starts]
    *_, last_trial, plain, drafting = asked
    assert drafting == plain and len(plain) == result["confirmation_prompts"] >= 3
    assert {tuple(prompts) for prompts in asked[1:-2]} == {tuple(last_trial)} and not set(last_trial) & set(plain)
    turns = [bool(note["drafts"]) for note in engine.notes("prompt")][-2 * len(plain) :]
    assert turns[:6] == [True, False, False, True, True, False]
    assert not engine.survivors()


@pytest.fixture
def in_llama_cpp(tune):
    return lambda *engine_flags, **given: tune(*engine_flags, engine="llama.cpp", **given)


def test_where_nothing_pays_the_command_is_the_plain_servers(in_llama_cpp, capsys):
    result = in_llama_cpp("--rate=0.1", "--draft-cost=1", minutes=0.15)
    assert result["command"] == result["trials"][0]["command"] and result["command"][-2] == "--model"
    assert (result["speedup"], result["drafts"]) == (1, False)
    assert "Nothing beat plain llama.cpp" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("fault", "words_of_it"),
    [
        ("dies", "ended with status 1. Its log says: E llama_model_load: error loading model: unknown architecture"),
        ("dies-later", "ended with status 1. Its log says: CUDA error: out of memory"),
        ("hangs", "was not ready in"),
        ("hangs-later", "gave no answer in"),
        ("ignores", "drafted nothing. Its log says: E failed to initialize speculative decoding context"),
    ],
)
def test_a_candidate_that_fails_is_reported_with_its_line(fault, words_of_it, in_llama_cpp, engine, capsys):
    result = in_llama_cpp(f"--fault={fault}", minutes=0.2)
    (trial,) = (trial for trial in result["trials"] if trial["candidate"] == "small")
    assert words_of_it in trial["failure"] and trial["speedup"] is None and words_of_it in capsys.readouterr().err
    assert not result["drafts"] and not engine.survivors()


@pytest.mark.parametrize(("fault", "line"), [("dies", "unknown architecture"), ("hangs", "loading the model")])
def test_a_plain_server_that_fails_ends_the_command(fault, line, in_llama_cpp, engine, refusal, tmp_path):
    assert line in refusal(in_llama_cpp, f"--plain-fault={fault}", minutes=0.04)
    assert not engine.survivors() and not (tmp_path / "tune.json").exists()


@pytest.mark.parametrize("foreseen", [pytest.param(True, marks=pytest.mark.slow), False])
def test_servers_run_one_at_a_time_where_two_do_not_fit(foreseen, in_llama_cpp, engine, tmp_path, monkeypatch, capsys):
    if foreseen:  # the first takes most of a GPU
        free = iter([[100e9, 80e9], [99e9, 8e9]])
        monkeypatch.setattr(deployment, "spare_memory", lambda: next(free, [100e9, 80e9]))
    result = in_llama_cpp(f"--lock={tmp_path / 'lock'}", "--rate=0.9", "--draft-cost=0.02", minutes=0.25)
    starts = [False, True, False] if foreseen else [False, True, True, False]  # with the one that failed
    assert result["drafts"] and [bool(start["drafts"]) for start in engine.notes("words")[-len(starts) :]] == starts
    assert ("does not start beside" in capsys.readouterr().err) != foreseen


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_server_outlives_the_command(ending, words, engine):
    arguments = words("--plain-fault=hangs-later", engine="llama.cpp", candidates=None, minutes=10)
    with subprocess.Popen([sys.executable, "-m", "speculator", *arguments]) as process:
        while len(engine.notes("prompt")) < 2:
            assert process.poll() is None
            time.sleep(0.05)
        assert len(engine.survivors()) == 2
        process.send_signal(ending)
    assert not engine.survivors(wait=0 if ending == signal.SIGINT else 10)


def test_an_engine_that_ignores_the_request_to_stop_is_killed(engine):
    command = shlex.split(engine.command("--plain-fault=deaf", "--host=127.0.0.1"))
    program = f"import runpy, sys; s = runpy.run_path({supervisor.__file__!r})['supervise']; "
    program += "s.__globals__['GRACE_SECONDS'] = 0.2; s(sys.argv[1:])"
    with subprocess.Popen([sys.executable, "-c", program, *command], stdin=subprocess.PIPE) as process:
        while not engine.notes("worker"):
            assert process.poll() is None
            time.sleep(0.05)
        time.sleep(0.2)
    assert not engine.survivors()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"engine_command": "no-such-program --port 1"}, "'no-such-program', which is no program here"),
        ({"engine_command": "sh 'open"}, "Check its quotes"),
        ({"engine_command": "sh serve --speculative_config={}"}, "--speculative-config, which is for `tune` to choose"),
        ({"engine_command": "sh serve --api-key hush"}, "has --api-key, and the command is stored"),
        ({"engine_command": "HF_TOKEN=hush sh serve"}, "has HF_TOKEN"),
        ({"engine_command": "sh serve a", "served_model": "b"}, "names a model, and so does --served_model"),
        ({"engine": "llama.cpp", "served_model": "missing.gguf"}, "There is no file missing.gguf"),
        ({"engine": "sglang", "engine_command": None}, "sglang is not on PATH"),
        ({"engine": "transformers"}, "one of vllm, sglang, llama.cpp"),
        ({"model_path": None}, "--model_path or --speculator_path is needed"),
        ({"candidates": "/no/such/model"}, "/no/such/model"),
        ({"concurrency": 3}, "needs 12 different prompts, and there are 9"),
    ],
)
def test_bad_flags_are_refused_before_any_server_starts(given, message, tune, engine, refusal):
    said = refusal(tune, **given)
    assert message in said and "hush" not in said and not engine.notes("words")


def test_what_is_not_ours_is_left_alone(tune, refusal, tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "work/engine-0.log").write_text("mine")
    assert "--work_path" in refusal(tune)
    (tmp_path / "tune.json").write_text("{}")
    assert "not an earlier output" in refusal(tune, work_path=tmp_path / "other")
    assert (tmp_path / "work/engine-0.log").read_text() == "mine"


def test_too_little_time_is_not_taken_for_no_gain(in_llama_cpp, refusal):
    assert "too few for a trial" in refusal(in_llama_cpp, minutes=0.05, max_new_tokens=1024)


def test_a_real_llama_cpp_runs_every_trial_and_the_printed_command(in_llama_cpp, tmp_path):
    (tmp_path / "chat.jinja").write_text("{{ greeting }}{% for m in messages %}{{ m.content }}{% endfor %}")
    chat = {"chat_template": tmp_path / "chat.jinja", "chat_template_kwargs": '{"greeting": "Ahoy"}'}
    command = shlex.join([program(), "--threads", "1", "--ctx-size", "1024", "--device", "none"])
    result = in_llama_cpp(engine_command=command, minutes=0.4, **chat)
    drafted = [trial for trial in result["trials"] if trial["candidate"] == "small"]
    assert len(drafted) > 1 and drafted[0]["acceptance_length"] >= 1
    assert not [trial["failure"] for trial in result["trials"] if trial["failure"]]
    assert result["confirmation"]["baseline"]["tokens_per_second"] > 0
    words = result["command"]
    at = words.index("--model")
    with LlamaServer(*words[at + 1 :]) as server:
        assert server.rendered("Hi") == "AhoyHi"


@pytest.mark.parametrize(
    ("log", "line"),
    [
        (
            "WARNING Failed to import x: ImportError: no x\n(EngineCore pid=7) ERROR 1-1 [core.py:1] ValueError: No "
            "memory for the KV cache\nRuntimeError: Engine core initialization failed. See root cause above.\n",
            "ValueError: No memory for the KV cache",
        ),
        ("ValidationError: 1 validation error for X\n  Value error, vocab differs\n", "Value error, vocab differs"),
        (
            "0.1 W failed to mlock\n\x1b[31m0.2 E srv: failed to load draft model\x1b[0m\nbye",
            "0.2 E srv: failed to load draft model",
        ),
        ("one\ntwo\n\n", "two"),
    ],
)
def test_the_line_that_is_shown_is_the_cause(log, line, tmp_path):
    (tmp_path / "log").write_text(log)
    assert telling_line(tmp_path / "log") == line
