"""Text that outgrows the buffer: making it and training on it take turns."""

import json
import shutil
import signal
from types import SimpleNamespace

import numpy as np
import pytest
from kills import kill_at, same
from runs import Workspace

from fms_fsdp.data.stream.shards import Shard, read_shard
from speculator.training.plan import room
from speculator.training.traces.runner import LocalRunner
from speculator.training.trainer import Trainer

# A token's final state takes 64 bytes.
HELD = 400
RUN = {"num_steps": 16, "stage2_start_step": 16, "corpus_tokens": 1500, "trace_gb": HELD * 64 / 1e9}
RUN |= {"validation_share": 0, "recipe": "tuned"}


def rounds(run):
    return json.loads((run / "plan.json").read_text())["rounds"]


def stored_states(folder):
    return sum(
        len(text["tokens"]) for path in folder.glob("*.arrow") if Shard(path).columns for text in read_shard(path)
    )


@pytest.fixture
def full_disk(monkeypatch):
    return lambda: monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))


@pytest.fixture(scope="module")
def unbroken(train, tmp_path_factory):
    run, held, step = tmp_path_factory.mktemp("rounds") / "run", [], Trainer.step
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LocalRunner, "read", lambda *_: pytest.fail("Text went through the model again."))
        patch.setattr(Trainer, "step", lambda *given: held.append(stored_states(run / "corpus")) or step(*given))
        return run, *train(run, **RUN), held


def test_each_token_passes_through_the_model_once_and_the_buffer_keeps_its_size(unbroken):
    run, _, lines, held = unbroken
    texts = [text["tokens"].tobytes() for path in run.glob("corpus/*.arrow") for text in read_shard(path)]
    assert len(set(texts)) == len(texts) and 1500 <= sum(map(len, texts)) / 8 < 1600
    assert len(rounds(run)) >= 4 and len(lines) == 16 and 0.5 * HELD < min(held) <= max(held) <= HELD


@pytest.mark.parametrize("place", ["disk", "memory"])
def test_a_killed_run_ends_with_the_same_weights_wherever_its_states_are(
    place, unbroken, train, tmp_path, monkeypatch, full_disk
):
    if place == "memory":
        full_disk()
    kill_at(6, monkeypatch, train, tmp_path, **RUN)  # whose checkpoint is of the round before
    kill_at(8, monkeypatch, train, tmp_path, **RUN)
    assert same(train(tmp_path, **RUN)[0], unbroken[1])
    assert bool(stored_states(tmp_path / "corpus")) == (place == "disk")


def test_a_signal_ends_the_making_of_text_with_a_checkpoint(unbroken, train, tmp_path, monkeypatch):
    generate = LocalRunner.generate_each

    def interrupted(*given, **named):
        if (tmp_path / "metrics.jsonl").exists():
            signal.raise_signal(signal.SIGUSR1)
        generate(*given, **named)

    with monkeypatch.context() as patch, pytest.raises(SystemExit) as stop:
        patch.setattr(LocalRunner, "generate_each", interrupted)
        train(tmp_path, **RUN)
    assert stop.value.code == 75 and (tmp_path / f"checkpoints/step_{rounds(unbroken[0])[1]['step']}_ckp").exists()
    assert same(train(tmp_path, **RUN)[0], unbroken[1])


def test_chats_with_a_shared_prompt_train_alike_from_disk_and_from_memory(train, tmp_path, full_disk):
    random, system = np.random.default_rng(0), {"role": "system", "content": "Be brief and kind. " * 6}
    words = ("".join(random.choice(list("abcdef "), 40)) for _ in range(160))
    chats = [[system, {"role": "user", "content": x}, {"role": "assistant", "content": next(words)}] for x in words]
    (tmp_path / "chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    flags = RUN | {"data_path": tmp_path / "chats.jsonl", "corpus_tokens": None, "replay_tokens": 10**6}
    flags |= {"trace_gb": 2500 * 64 / 1e9}
    from_disk, _ = train(tmp_path / "disk", **flags)
    assert len(rounds(tmp_path / "disk")) > 2 and list(tmp_path.glob("disk/traces/prefix_*"))
    stored = {text["tokens"].tobytes() for path in tmp_path.glob("disk/traces/shard_*") for text in read_shard(path)}
    assert len(stored) == len(chats)
    full_disk()
    assert same(train(tmp_path / "memory", **flags)[0], from_disk)


def test_memory_is_taken_only_where_it_holds_more_than_the_disk():
    space = room.Room(disk=20e9, device=30e9, host=60e9, ranks=8, limit=float("inf"))
    assert space.choose(1e5, 32768) == (True, 20e9 / 32768)
    assert space.choose(1e9, 32768) == (False, 8 * room.ENOUGH_TOKENS)
    assert space.choose(1e9, 8192) == (False, 8 * 30e9 / 8192)  # for which no step waits on the host


@pytest.mark.parametrize("layout", [{}, {"sharding_strategy": "tp", "tp_size": 2}], ids=str)
def test_ranks_divide_each_round_and_resume_on_fewer(layout, tmp_path, monkeypatch):
    space, flags = Workspace(tmp_path), {"data_path": None, "corpus_tokens": 900, "answer_length": 12}
    flags |= {"trace_gb": RUN["trace_gb"], "stage2_start_step": 6, "validation_share": 0}
    space.train("run", 2, ("no disk, then SIGUSR1", 4, 0), expect=75, **flags, **layout)
    first = rounds(tmp_path / "run")[0]
    assert len(first["shards"]) >= 2 and first["tokens"] <= HELD + 2 and not stored_states(tmp_path / "run/corpus")
    space.train("run", 1, **flags)
    assert len(space.metrics("run")) == 6 and 900 <= sum(each["tokens"] for each in rounds(tmp_path / "run")) < 1100
