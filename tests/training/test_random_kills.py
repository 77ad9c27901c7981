"""A tiny run that is killed at random moments, and resumed each time, ends as an unbroken one does."""

import random
import time

import forked
import pytest
import runs
import torch

from fms_fsdp.metrics import read_metrics

KILLS, RANKS = 30, 2
MOMENTS = "while starting", "while training", "while training", "while writing", "while writing"
# More than a run gains between two kills, so that it does not finish first.
STEPS_PER_KILL = 4


def wait_until(condition, ranks):
    while not condition() and all(rank.is_alive() for rank in ranks):
        time.sleep(0.002)


def kill_once(space, flags, size, moment, step_seconds):
    """Returns whether the kill left a checkpoint half written."""
    folder, log = space.folder / "killed", space.folder / "killed.log"
    before, started = len(read_metrics(folder / "metrics.jsonl")), time.time()

    def half_written():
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
        pytest.fail(f"The run ended before it was killed:\n{log.read_text()}")
    for rank in random.sample(ranks, size):
        rank.kill()
    forked.finish(ranks)
    return half_written()


@pytest.mark.slow
def test_kills_at_random_moments_change_no_bit(tmp_path):
    random.seed(0)
    steps, space = STEPS_PER_KILL * KILLS + 20, runs.Workspace(tmp_path)
    settings = {"num_steps": steps, "stage2_start_step": KILLS, "checkpoint_interval": 1}
    space.train("unbroken", RANKS, **settings)
    times = (space.metrics("unbroken", f"{part}_seconds") for part in ("base", "drafter", "checkpoint"))
    flags, step_seconds = space.flags("killed", **settings), sum(map(sum, times)) / steps
    half_written = [kill_once(space, flags, RANKS, random.choice(MOMENTS), step_seconds) for _ in range(KILLS)]
    space.train("killed", RANKS, **settings)
    torch.testing.assert_close(space.weights("killed"), space.weights("unbroken"), atol=0, rtol=0)
    assert space.metrics("killed") == space.metrics("unbroken") and any(half_written)
