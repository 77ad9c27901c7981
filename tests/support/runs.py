"""A tiny run of both stages, and mishaps to strike it at a chosen step. As a script, it is a worker for torchrun."""

import json
import os
import resource
import shutil
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import forked
import numpy as np
import pyarrow as pa
from safetensors.torch import load_file
from tiny import VOCAB_SIZE, save_tiny

from speculator.cli import main
from speculator.commands import job
from speculator.commands import train as train_command
from speculator.training.loop import Loop

STEPS = 6
SETTINGS = {
    "num_steps": STEPS,
    "stage2_start_step": 4,
    "seq_length": 16,
    "batch_size": 1,
    "global_batch_size": 4,
    "stage2_batch_size": 2,
    "stage2_prompt_length": 4,
    "stage2_seq_length": 6,
    "speculator_width": 32,
    "learning_rate": 0.003,
    "report_interval": 1,
    "checkpoint_interval": 2,
    "sharding_strategy": "ddp",
    "device": "cpu",
    "base_dtype": "fp32",
    "mixed_precision": False,
    "smoke_test": "none",
    "evaluate": False,
}


class Workspace:
    """A model and its data, and the runs made from them."""

    def __init__(self, folder):
        self.folder = folder
        save_tiny(folder / "model", num_hidden_layers=2)
        shard = folder / "data" / "dataset=commoncrawl" / "part.arrow"
        shard.parent.mkdir(parents=True)
        random, schema = np.random.default_rng(0), pa.schema([("tokens", pa.uint32())])
        with pa.ipc.new_file(shard, schema) as writer:
            for length in random.integers(5, 40, 200):
                writer.write(pa.record_batch([random.integers(2, VOCAB_SIZE, length, np.uint32)], schema))

    def flags(self, name, **changes):
        paths = {"model_path": "model", "data_path": "data", "ckpt_save_path": name}
        settings = {**{flag: self.folder / path for flag, path in paths.items()}, **SETTINGS, **changes}
        return [f"--{flag}={value}" for flag, value in settings.items() if value is not None]

    def train(self, name, ranks=1, mishap=None, expect=0, **changes):
        """Returns what the ranks printed. `mishap` is its kind, the step that it precedes and the rank that it hits."""
        log = self.folder / f"{name}.log"
        log.write_text("")
        started = forked.start(ranks, work, self.flags(name, **changes), mishap, per_node=min(ranks, 2), log=log)
        assert forked.finish(started) == (expect if isinstance(expect, list) else [expect] * ranks), log.read_text()
        return log.read_text()

    def metrics(self, name, key="loss"):
        return [json.loads(line)[key] for line in (self.folder / name / "metrics.jsonl").read_text().splitlines()]

    def weights(self, name):
        return load_file(self.folder / name / "speculator" / "model.safetensors")

    def checkpoints(self, name):
        return sorted(path.name for path in (self.folder / name / "checkpoints").iterdir())


def strike(kind, loop):
    if "SIG" in kind:
        signal.raise_signal(signal.Signals[kind.split()[-1]])
    elif kind == "do_ckpt":
        loop.folder.checkpoint_request.write_text("1\n")
    elif kind == "full disk":  # as near as one gets without mounting a file system: writes fail halfway
        resource.setrlimit(resource.RLIMIT_FSIZE, (8192, 8192))
    else:
        raise ZeroDivisionError(kind)


def skip_slow_extras():
    """The smoke test and the report would take longer than the training."""
    job.SMOKE_TOKENS, train_command.write_report = 4, lambda *_: None


def work(flags, mishap=None):
    step = Loop._step

    def eventful(loop, position, *arguments):
        if mishap and position.step + 1 == mishap[1]:
            loop.checkpoints.disk.wait()  # so that it is certain which checkpoints there are
            loop.checkpoints.memory.wait()
            if int(os.environ["RANK"]) == mishap[2]:
                strike(mishap[0], loop)
        return step(loop, position, *arguments)

    Loop._step = eventful
    if mishap and mishap[0].startswith("no disk"):
        shutil.disk_usage = lambda _: SimpleNamespace(free=0)
    skip_slow_extras()
    main(["train", *flags])


if __name__ == "__main__":
    attempt = Path(f"attempted_{os.environ['RANK']}")
    first = not attempt.exists()
    attempt.touch()
    work(sys.argv[1:], ("SIGKILL", 4, 1) if first else None)
