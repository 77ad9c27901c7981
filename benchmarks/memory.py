"""The pause for a checkpoint, and `plan`'s estimate of memory."""

import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.setting import Setting
from fms_fsdp.backends.timing import now
from fms_fsdp.checkpoint.keeper import Checkpoints
from fms_fsdp.mesh import World
from fms_fsdp.metrics import read_metrics
from fms_fsdp.options import parse
from speculator.commands.plan import estimate_for
from speculator.settings.commands import PlanConfig

REPEATS = 5
BRIEF_RUN = {
    "use_dummy_dataset": True,
    "num_steps": 3,
    "stage2_start_step": 2,
    "seq_length": 256,
    "stage2_batch_size": 8,
    "stage2_prompt_length": 16,
    "stage2_seq_length": 8,
    "checkpoint_interval": 1,
    "smoke_test": "none",
    "evaluate": False,
}


def checkpoint(setting: Setting, megabytes: int = 400) -> dict[str, Any]:
    """How long training waits, beside `torch.save` of the same state. The first pause also allocates the copy."""
    device = setting.device
    state = {str(number): torch.randn(2**20, device=device) for number in range(megabytes // 4)}
    pauses, saves = [], []
    with tempfile.TemporaryDirectory(dir=setting.folder) as folder:
        checkpoints = Checkpoints(Path(folder), "pause", 1, World(device))
        for step in range(1 + REPEATS):
            start = now(device)
            checkpoints.save(step, state, {}, lasting=True)
            pauses.append(now(device) - start)
            checkpoints.disk.wait()
            start = now(device)
            torch.save(state, Path(folder, "state.pt"))
            saves.append(now(device) - start)
    pause, save = median(pauses[1:]), median(saves[1:])
    return {"pause_seconds": pause, "time_ratio": pause / save, "first_time_ratio": pauses[0] / save}


def memory(setting: Setting) -> dict[str, Any]:
    """The peak of a brief run, in a process of its own."""
    with tempfile.TemporaryDirectory() as folder:
        flags = BRIEF_RUN | {"model_path": setting.model_path, "device": setting.device.type, "ckpt_save_path": folder}
        estimate = estimate_for(parse(PlanConfig, flags)).peak() / 1e9
        words = [f"--{name}={value}" for name, value in flags.items()]
        subprocess.run([sys.executable, "-m", "speculator", "train", *words], check=True)
        return {
            "estimated_gb": estimate,
            "measured_gb": read_metrics(Path(folder, "metrics.jsonl"))[-1]["peak_memory_gb"],
        }
