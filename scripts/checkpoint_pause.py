"""How long training waits for a checkpoint, beside torch.save of the same state.

OMP_NUM_THREADS=1 python scripts/checkpoint_pause.py [--folder WHERE_TO_WRITE]
"""

import argparse
import tempfile
from pathlib import Path
from statistics import median

import torch
from torch import nn

from fms_fsdp.backends.devices import pick_device
from fms_fsdp.backends.timing import now
from fms_fsdp.checkpoint.keeper import Checkpoints
from fms_fsdp.mesh import World
from fms_fsdp.optim.replica import Replica, ReplicaOptions

REPEATS = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default=".")
    parser.add_argument("--layers", type=int, default=8, help="each has 4.2 million parameters")
    arguments = parser.parse_args()
    world = World(pick_device())
    model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(arguments.layers)))
    replica = Replica(model, ReplicaOptions(), world)
    replica.backward(replica(torch.randn(2, 2048, device=world.device)).sum())
    replica.step(1e-3)

    pauses, saves = [], []
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        checkpoints = Checkpoints(Path(folder), "pause", 1, world)
        for step in range(1 + REPEATS):
            start = now(world.device)
            checkpoints.save(step, replica.state(), {}, lasting=True)
            pauses.append(now(world.device) - start)
            checkpoints.disk.wait()
            path, start = Path(folder) / "state.pt", now(world.device)
            torch.save(replica.state(), path)
            saves.append(now(world.device) - start)
            path.unlink()
    size, pause, save = sum(tensor.nbytes for tensor in replica.state().values()), median(pauses[1:]), median(saves[1:])
    print(f"State of {size / 1e6:.0f} MB. torch.save, with no fsync: {save * 1e3:.0f} ms.")
    print(f"Pause: {pause * 1e3:.0f} ms, {pause / save:.2f} of that (median of {REPEATS}).")
    print(f"First pause, which allocates the copy: {pauses[0] * 1e3:.0f} ms, {pauses[0] / save:.2f} of that.")


if __name__ == "__main__":
    main()
