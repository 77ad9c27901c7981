"""Hidden states that are stored for replay."""

import shutil
from types import SimpleNamespace

import pytest
import torch
from tiny import tiny_model

from fms_fsdp.data.index import answer_starts
from fms_fsdp.data.shards import Shard, read_shard
from speculator.commands import train as train_command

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
    monkeypatch.setattr(train_command, "open_base", lambda *_: pytest.fail("the model was loaded"))
    torch.testing.assert_close(train(halfway, **REPLAY)[0], finished[1], atol=0, rtol=0)
    assert len(train(tmp_path / "next", **REPLAY, data_path=halfway / "corpus")[1]) == 4


def test_replay_tokens_must_fit_in_trace_gb_and_on_the_disk(train, refusal, tmp_path, monkeypatch):
    (tmp_path / "data.txt").write_text("Some text to read. " * 50)
    run = {**REPLAY, "data_path": tmp_path / "data.txt", "corpus_tokens": None, "replay_tokens": 10**6}
    assert "take 0.064 GB, and --trace_gb allows 0.05" in refusal(train, tmp_path / "run", **run, trace_gb=0.05)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=6e7))
    assert "has 0.06 free" in refusal(train, tmp_path / "run", **run)
    assert not (tmp_path / "run/traces").exists()


def test_answers_are_greedy_at_a_temperature_of_zero(train, tiny_folder, tmp_path):
    train(tmp_path, **REPLAY, answer_temperature=0, base_dtype="fp32")
    model, documents = tiny_model(), list(read_shard(tmp_path / "corpus/shard_000000.arrow"))
    for document in documents:
        tokens, start = torch.tensor(document["tokens"]).long(), answer_starts(document)[-1]
        assert torch.equal(model(tokens[None]).logits[0, start - 1 : -1].argmax(-1), tokens[start:])
    assert documents
