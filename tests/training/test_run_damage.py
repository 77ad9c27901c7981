"""Any file of a run folder, cut short, emptied or with a bit flipped, is recovered from or named. No weight changes."""

import errno
import json
import random
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from kills import kill_at, same
from safetensors.torch import load_file, save
from tiny import tiny_model, tiny_tokenizer

from fms_fsdp.errors import UserError
from fms_fsdp.mesh import World
from speculator.cli import main
from speculator.evaluation import charts, html_report
from speculator.storage.plan_file import read_plan
from speculator.storage.run_folder import RunFolder

FIRST = {"num_steps": 3, "stage2_start_step": 3, "corpus_tokens": 100, "checkpoint_interval": 2, "answer_length": 8}
LONGER = FIRST | {"num_steps": 5, "stage2_start_step": 5}


def flipped(content, seed):
    bit = random.Random(seed).randrange(8 * len(content))
    return content[: bit // 8] + bytes([content[bit // 8] ^ 1 << bit % 8]) + content[bit // 8 + 1 :]


DAMAGE = {
    "cut": lambda content, seed: content[: len(content) // 2],
    "emptied": lambda content, seed: b"",
    "flipped": flipped,
}


@pytest.fixture(scope="module")
def stopped(train, finished_run, tmp_path_factory):
    """A run that finished, was lengthened and was killed, so that it has every kind of file; and its final weights."""
    run, unbroken = (tmp_path_factory.mktemp("damage") / "run" for _ in range(2))
    train(run, **FIRST)
    for name in "evaluation.json", "report.html":
        shutil.copy(finished_run / name, run)
    kill_at(2, pytest.MonkeyPatch(), train, run, **LONGER)
    return run, train(shutil.copytree(run, unbroken), **LONGER)[0]


def damaged_copies(run, folder, kind):
    older = sorted(run.glob("checkpoints/*"))[:-1]  # which only damage to the newest brings into use
    for path in sorted(run.rglob("*")):
        if path.is_file() and path.stat().st_size and path.parent not in older:
            name, copy = path.relative_to(run), shutil.copytree(run, folder / "run")
            (copy / name).write_bytes(DAMAGE[kind](path.read_bytes(), name.suffix))
            yield copy, name
            shutil.rmtree(copy)


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_resume_recovers_from_damage_to_any_file(kind, stopped, train, tmp_path):
    run, weights = stopped
    tried = set()
    for copy, name in damaged_copies(run, tmp_path, kind):
        assert same(train(copy, **LONGER)[0], weights), name
        tried.add(name.parts[0])
    assert tried >= {"plan.json", "config.yaml", "metrics.jsonl", "corpus", "index", "checkpoints", "speculator"}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_report_or_an_export_is_right_or_names_the_damage(kind, finished_run, tmp_path, capsys, monkeypatch):
    for chart in "training_chart", "category_chart":
        monkeypatch.setattr(html_report, chart, lambda _: b"")

    def export(run):
        shutil.rmtree(tmp_path / "fms", ignore_errors=True)
        main(["export", f"--speculator_path={run}", "--format=fms", f"--output={tmp_path}/fms"])
        return save(load_file(tmp_path / "fms/model.safetensors"))  # without the metadata, whose order varies

    def report(run):
        main(["report", str(run), f"--output={tmp_path}/page.html"])
        return "</html>" in (tmp_path / "page.html").read_text()

    expected = {command: command(finished_run) for command in (export, report)}
    for copy, name in damaged_copies(finished_run, tmp_path, kind):
        for command, right in expected.items():
            try:
                assert command(copy) == right, name
            except SystemExit:
                assert str(copy / name.parts[0]) in capsys.readouterr().err.rpartition("Error:")[2], name


@pytest.mark.parametrize("name", ["metrics.jsonl", "evaluation.json", "config.yaml"])
def test_no_flipped_bit_in_a_file_without_a_checksum_breaks_the_report(name, finished_run, tmp_path, monkeypatch):
    run = shutil.copytree(finished_run, tmp_path / "run", ignore=shutil.ignore_patterns("speculator"))
    content = (run / name).read_bytes()
    monkeypatch.setattr(charts, "_svg", lambda figure: b"")
    monkeypatch.setattr(charts, "Figure", lambda **_: figure_that_draws_nothing())
    for seed in range(40):
        (run / name).write_bytes(flipped(content, seed))
        try:
            html_report.write_report([html_report.Run.read(run)], run / "report.html")
        except UserError as error:
            assert name in str(error)


def figure_that_draws_nothing():
    return Mock(axes=[], subplots=lambda rows, columns, **_: Mock(flat=[Mock()] * 4) if rows == 2 else [Mock()] * 2)


def test_no_flipped_bit_changes_the_plan(finished_run, tmp_path):
    folder = RunFolder(shutil.copytree(finished_run, tmp_path / "run"))
    content, plan = folder.plan.read_bytes(), read_plan(folder)
    for seed in range(50):
        folder.plan.write_bytes(flipped(content, seed))
        assert read_plan(folder) == plan


def test_a_run_resumes_with_a_blank_line_of_metrics_and_without_its_plan(stopped, train, tmp_path):
    run = shutil.copytree(stopped[0], tmp_path / "run", ignore=shutil.ignore_patterns("*plan.json"))
    (run / "metrics.jsonl").write_text("\n{]\n" + (run / "metrics.jsonl").read_text())
    weights, lines = train(run, **LONGER)
    assert same(weights, stopped[1]) and [line["step"] for line in lines] == [1, 2, 3, 4, 5]


def test_a_finished_run_with_no_whole_copy_of_its_weights_is_not_trained_over(finished_run, train, tmp_path, refusal):
    run = shutil.copytree(finished_run, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    weights = run / "speculator/model.safetensors"
    weights.write_bytes(damaged := weights.read_bytes()[:-1] + b"x")
    assert "no checkpoint holds its weights. Restore either" in refusal(train, run)
    assert weights.read_bytes() == damaged


def test_states_that_overflow_in_float16_are_not_stored(train, tmp_path, refusal):
    model, data = tiny_model(), tmp_path / "text.jsonl"
    rare = tiny_tokenizer().encode("z")[0]
    with torch.no_grad():
        model.get_input_embeddings().weight[rare] = 1e6
    model.save_pretrained(tmp_path / "model")
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    data.write_text(json.dumps({"text": "a lazy dog " * 9}) + "\n")
    flags = {"model_path": tmp_path / "model", "data_path": data, "base_dtype": "fp16", "speculator_tables": "random"}
    said = refusal(train, tmp_path / "run", replay_tokens=100, **flags)
    assert "--base_dtype" in said and "--learning_rate" not in said and not list(tmp_path.glob("run/traces/*.arrow"))


def test_a_file_system_without_locks_leaves_no_marker_to_block_the_next_job(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("fcntl.flock", Mock(side_effect=OSError(errno.ENOSYS, "Function not implemented")))
    with RunFolder(tmp_path / "run").claimed(World()):
        killed = Path(shutil.copytree(tmp_path / "run", tmp_path / "killed"))
    with RunFolder(killed).claimed(World()):
        assert "has no locks" in caplog.text
