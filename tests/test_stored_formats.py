"""What earlier releases stored still opens. Each folder in stored/ is a model and runs of it."""

import json
import shutil
from pathlib import Path

import pytest

import speculator
from fms_fsdp.data.stream import rows as stream
from speculator.cli import main


@pytest.fixture
def stored(tmp_path, monkeypatch):
    return lambda version: monkeypatch.chdir(
        shutil.copytree(Path(__file__).parent / "stored" / version, tmp_path / "a")
    )


@pytest.fixture
def v1(stored):
    stored("v1")


@pytest.fixture
def rows_as_they_were(monkeypatch):
    """Those losses were of chats cut like running text. On the same rows, all else must give the same again."""

    def pieces(self, dataset, start):
        spans = stream._overlaps(self._parts[dataset].ends, start, self._body)
        return (self._piece(dataset, *span) for span in spans)

    monkeypatch.setattr(stream.Stream, "_size", lambda self, part: part.tokens)
    monkeypatch.setattr(stream.Stream, "_pieces", pieces)


def losses(path):
    return [json.loads(line)["loss"] for line in Path(path).read_text().splitlines()]


def test_the_config_shards_and_checkpoint_resume_to_the_same_losses(v1, rows_as_they_were, capsys):
    expected = losses("run/metrics.jsonl")
    shutil.rmtree("run/speculator")
    main(["train", "--config=run/config.yaml", "--evaluate=false"])
    assert "Resuming from" in capsys.readouterr().err
    assert losses("run/metrics.jsonl") == pytest.approx(expected, abs=1e-3)


def test_a_run_that_was_stopped_by_a_signal_finishes_as_it_would_have(v1, rows_as_they_were):
    main(["train", "--config=stopped/config.yaml", "--num_steps=none", "--stage2_start_step=none"])
    assert losses("stopped/metrics.jsonl") == pytest.approx(losses("stopped_metrics_at_the_end.jsonl"), abs=1e-3)
    assert Path("stopped/speculator/model.safetensors").exists() and not list(Path("stopped").glob("*.kept"))


def test_a_finished_run_is_known_as_such_and_can_be_extended(v1, capsys):
    before, command = losses("run/metrics.jsonl"), ["train", "--config=run/config.yaml", "--evaluate=false"]
    shutil.rmtree("run/checkpoints")
    main(command)
    assert "This run is finished, at step 40" in capsys.readouterr().err
    main([*command, "--corpus_tokens=440"])
    after = losses("run/metrics.jsonl")
    assert after[:40] == before and len(after) == 44 and after[40] < before[0]


def test_the_speculator_drafts_as_it_did(v1):
    expected = json.loads(Path("run/evaluation.json").read_text())
    decoder = speculator.load("run/speculator", base_dtype="fp32", device="cpu")
    result = decoder.evaluate(
        [answer["prompt"] for answer in expected["answers"]], max_new_tokens=expected["max_new_tokens"]
    )
    assert result["chain_acceptance_length"] == pytest.approx(expected["chain_acceptance_length"])
    assert result["chain_acceptance_length"] > 1


@pytest.mark.parametrize("flags", [["--config=stopped/config.yaml"], ["--ckpt_save_path=stopped", "--evaluate=false"]])
def test_a_stopped_run_on_chats_computes_its_states_again_once_and_finishes(flags, stored, capsys):
    stored("v2")
    before, command = losses("stopped/metrics.jsonl"), ["train", *flags, "--device=cpu"]
    main(command)
    said = capsys.readouterr().err
    assert "Resuming from stopped/checkpoints/step_3_ckp" in said and said.count("computed again") == 1
    after = losses("stopped/metrics.jsonl")
    assert after[:3] == before and len(after) == 8 and Path("stopped/speculator/model.safetensors").exists()
    main([*command, "--num_steps=9"])
    assert "computed again" not in capsys.readouterr().err and len(losses("stopped/metrics.jsonl")) == 9
