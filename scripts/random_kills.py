"""Kill a tiny run at random moments, resuming each time, and compare its end with an unbroken run's.

python scripts/random_kills.py --kills 30 --ranks 2
"""

import argparse
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

TESTS = Path(__file__).resolve().parents[1] / "tests"
sys.path += [str(TESTS), str(TESTS / "support")]

import forked  # noqa: E402
import runs  # noqa: E402

from fms_fsdp.metrics import read_metrics  # noqa: E402

MOMENTS = "while starting", "while training", "while training", "while writing", "while writing"
# More than a run gains between two kills, so that it does not finish first.
STEPS_PER_KILL = 4


def wait_until(condition: Callable[[], bool], ranks: list[Any]) -> None:
    while not condition() and all(rank.is_alive() for rank in ranks):
        time.sleep(0.002)


def kill_once(space: runs.Workspace, flags: list[str], size: int, moment: str, step_seconds: float) -> bool:
    """Returns whether the kill left a checkpoint half written."""
    folder, log = space.folder / "killed", space.folder / "killed.log"
    before, started = len(read_metrics(folder / "metrics.jsonl")), time.time()

    def half_written() -> bool:
        try:
            return any(part.stat().st_mtime > started for part in folder.glob("checkpoints/.*.partial/*"))
        except FileNotFoundError:  # it was finished meanwhile
            return False

    ranks = forked.start(size, runs.work, flags, log=log)
    if moment == "while starting":
        time.sleep(random.uniform(0, 10 * step_seconds))
    else:
        wait_until(lambda: len(read_metrics(folder / "metrics.jsonl")) > before + 1, ranks)
        time.sleep(random.uniform(0, step_seconds))
    if moment == "while writing":
        wait_until(half_written, ranks)
    if not all(rank.is_alive() for rank in ranks):
        forked.finish(ranks, patience=0)
        sys.exit(f"The run ended before it was killed:\n{log.read_text()}")
    for rank in random.sample(ranks, size):
        rank.kill()
    forked.finish(ranks)
    return half_written()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--ranks", type=int, default=2, choices=(1, 2, 4))
    arguments = parser.parse_args()
    steps = STEPS_PER_KILL * arguments.kills + 20
    settings = {"num_steps": steps, "stage2_start_step": arguments.kills, "checkpoint_interval": 1}
    with tempfile.TemporaryDirectory() as folder:
        space = runs.Workspace(Path(folder))
        space.train("unbroken", arguments.ranks, **settings)
        times = (space.metrics("unbroken", f"{part}_seconds") for part in ("base", "drafter", "checkpoint"))
        step_seconds = sum(map(sum, times)) / steps
        counts: Counter[str] = Counter()
        for _ in range(arguments.kills):
            flags, moment = space.flags("killed", **settings), random.choice(MOMENTS)
            counts["left a checkpoint half written"] += kill_once(space, flags, arguments.ranks, moment, step_seconds)
            lines = read_metrics(space.folder / "killed" / "metrics.jsonl")
            counts["before training" if moment == "while starting" else f"in stage {lines[-1]['stage']}"] += 1
        space.train("killed", arguments.ranks, **settings)
        torch.testing.assert_close(space.weights("killed"), space.weights("unbroken"), atol=0, rtol=0)
        assert space.metrics("killed") == space.metrics("unbroken")
    print(f"{arguments.kills} kills: {', '.join(f'{count} {kind}' for kind, count in sorted(counts.items()))}.")
    print(f"After {steps} steps the weights and every loss equal the unbroken run's, bit for bit.")


if __name__ == "__main__":
    main()
