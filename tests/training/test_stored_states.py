"""Hidden states that are stored for replay."""

import json
import shutil
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from tiny import save_tiny, tiny_model

from fms_fsdp.data.stream.index import answer_starts
from fms_fsdp.data.stream.shards import Shard, read_shard, write_shard
from speculator.commands import job
from speculator.training.plan.drafter_flags import every_family_layers

REPLAY = {
    "num_steps": 4,
    "stage2_start_step": 4,
    "checkpoint_interval": 2,
    "corpus_tokens": 300,
    "generation_batch_size": 2,
}


@pytest.fixture(scope="module")
def finished(train, tmp_path_factory):
    folder = tmp_path_factory.mktemp("replay") / "run"
    return folder, train(folder, **REPLAY)[0]


@pytest.fixture
def halfway(finished, tmp_path):
    folder = shutil.copytree(finished[0], tmp_path / "run")
    shutil.rmtree(folder / "checkpoints/step_4_ckp")
    shutil.rmtree(folder / "speculator")
    return folder


def flipped(data):
    middle = len(data) // 3
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


@pytest.mark.parametrize("damage", [flipped, lambda data: data[: len(data) // 2], lambda data: b""])
def test_a_damaged_shard_of_the_runs_own_is_written_again(damage, finished, halfway, train, capsys):
    shard = halfway / "corpus/shard_000001.arrow"
    shard.write_bytes(damage(shard.read_bytes()))
    torch.testing.assert_close(train(halfway, **REPLAY)[0], finished[1], atol=0, rtol=0)
    assert f"{shard} is damaged" in capsys.readouterr().err


def test_a_damaged_shard_of_another_runs_is_named(halfway, train, refusal, tmp_path):
    shard = halfway / "corpus/shard_000001.arrow"
    data, stored = bytearray(shard.read_bytes()), Shard(shard)
    (column,) = (name for name in stored.columns if name.startswith("state_final"))  # which is all that an MLP reads
    for number in range(len(stored)):
        data[data.rindex(stored.read(number, [column])[column].tobytes())] ^= 1
    shard.write_bytes(data)
    message = refusal(train, tmp_path / "next", **{**REPLAY, "num_steps": 12, "data_path": shard.parent})
    assert str(shard) in message and "Restore it" in message


def test_a_replay_loads_no_block(finished, halfway, train, tmp_path, monkeypatch):
    monkeypatch.setattr(job, "open_base", lambda *_: pytest.fail("the model was loaded"))
    torch.testing.assert_close(train(halfway, **REPLAY)[0], finished[1], atol=0, rtol=0)
    assert len(train(tmp_path / "next", **REPLAY, data_path=halfway / "corpus")[1]) == 4


def test_the_corpus_keeps_only_the_layers_that_the_disk_has_room_for(train, finished, tmp_path, monkeypatch, capsys):
    def columns(run):
        return len(Shard(run / "corpus/shard_000000.arrow").columns)

    for name, free in ("less", 5e4), ("none", 1e4):
        monkeypatch.setattr(shutil, "disk_usage", lambda _, free=free: SimpleNamespace(free=free))
        train(tmp_path / name, **REPLAY)
    assert [columns(run) for run in (finished[0], tmp_path / "less", tmp_path / "none")] == [3, 1, 0]
    assert "runs again in every step" not in capsys.readouterr().err  # the last has them in memory
    train(tmp_path / "no room", **REPLAY, trace_gb=0)
    assert "runs again in every step" in capsys.readouterr().err
    assert len(every_family_layers(tiny_model(num_hidden_layers=30).config)) == 4


def test_the_mlp_trains_on_a_model_that_suits_no_other_family(train, tmp_path):
    model = save_tiny(tmp_path / "model", "gpt_bigcode", n_embd=33, n_head=3)
    assert len(train(tmp_path / "run", **REPLAY, model_path=model)[1]) == 4


@pytest.mark.parametrize(
    ("precision", "flags", "rope", "objection"),
    [
        ("fp32 int8", {"base_dtype": "fp32"}, 10000.0, None),
        ("fp32 int8", {"corpus_int8": False}, 10000.0, "exact, as --corpus_int8=false asks"),
        ("fp32 exact", {"corpus_int8": False, "base_dtype": "fp32"}, 10000.0, None),
        ("bf16 exact", {"base_dtype": "fp32"}, 10000.0, "computed in --base_dtype=fp32"),
        ("fp32 exact", {}, 50.0, "under another config.json"),
    ],
)
def test_states_are_replayed_only_if_they_were_computed_as_asked(
    precision, flags, rope, objection, finished, train, tiny_folder, tmp_path, capsys
):
    for path in (finished[0] / "corpus").iterdir():
        identity, columns = Shard(path).identity, sorted(Shard(path).columns)
        identity["states"] = f"{identity['states'].split()[0]} {precision}"
        write_shard(tmp_path / "corpus" / path.name, read_shard(path, columns), identity)
    model = shutil.copytree(tiny_folder, tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    config["rope_parameters"]["rope_theta"] = rope
    (model / "config.json").write_text(json.dumps(config))
    with patch.object(job, "open_base", side_effect=job.open_base) as loading:
        train(tmp_path / "run", **REPLAY, **flags, model_path=model, data_path=tmp_path / "corpus")
    said = capsys.readouterr().err
    assert loading.called == bool(objection)
    assert said.count(f"{objection}, so they are computed again") == bool(objection)


def test_answers_are_greedy_at_a_temperature_of_zero(train, tiny_folder, tmp_path):
    train(tmp_path, **REPLAY, answer_temperature=0, base_dtype="fp32")
    model, documents = tiny_model(), list(read_shard(tmp_path / "corpus/shard_000000.arrow"))
    for document in documents:
        tokens, start = torch.tensor(document["tokens"]).long(), answer_starts(document)[-1]
        assert torch.equal(model(tokens[None]).logits[0, start - 1 : -1].argmax(-1), tokens[start:])
    assert documents


def test_a_resume_in_another_precision_computes_its_states_again(halfway, train, capsys):
    assert len(train(halfway, **REPLAY, base_dtype="fp16")[1]) == 4
    assert "computed in --base_dtype=fp16, so they are computed again" in capsys.readouterr().err
