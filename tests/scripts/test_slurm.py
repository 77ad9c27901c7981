"""The sbatch scripts on a real Slurm, through a requeue. Run it under scripts/local_slurm.sh."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from runs import Workspace

pytestmark = pytest.mark.skipif("LOCAL_SLURM" not in os.environ, reason="run it under scripts/local_slurm.sh")
SCRIPTS = Path(__file__).parents[2] / "scripts"


def slurm(*command):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = {**os.environ, "PATH": path, "RANKS_PER_NODE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.run(command, env=environment, check=True, capture_output=True, text=True).stdout.strip()


def wait_until(job, condition):
    while not condition(shown := slurm("scontrol", "show", "job", job)):
        assert not any(f"JobState={state}" in shown for state in ("FAILED", "TIMEOUT", "COMPLETED")), shown
        time.sleep(0.2)


@pytest.mark.parametrize("script", ["one_node", "many_nodes"])
def test_a_job_checkpoints_before_its_time_limit_and_is_requeued(tmp_path, script):
    space, log, settings = Workspace(tmp_path), tmp_path / "job.log", tmp_path / "settings.yaml"
    settings.write_text("num_steps: 100000")
    # Stage 1 does not end, so the steps taken do not depend on how many are planned.
    common = {"stage2_start_step": 100000, "checkpoint_interval": 100000}
    flags = [f"--config={settings}", *space.flags("run", num_steps=None, **common)]
    here = ["--nodes=1", "--gres=none", f"--output={log}", "--parsable"]
    job = slurm("sbatch", *here, str(SCRIPTS / f"{script}.sbatch"), *flags)
    wait_until(job, lambda _: (tmp_path / "run" / "metrics.jsonl").exists())

    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=5")  # Slurm's next look finds under five minutes left
    wait_until(job, lambda shown: "Restarts=1" in shown and "JobState=PENDING" in shown)
    stopped = space.metrics("run", "step")[-1]
    assert space.checkpoints("run") == [f"step_{stopped}_ckp"], log.read_text()
    settings.write_text(f"num_steps: {stopped + 3}")
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    wait_until(job, lambda shown: "JobState=COMPLETED" in shown)

    assert f"Resuming from {tmp_path}/run/checkpoints/step_{stopped}_ckp" in log.read_text()
    space.train("unbroken", 2, num_steps=stopped + 3, **common)
    assert space.metrics("run") == space.metrics("unbroken")
    torch.testing.assert_close(space.weights("run"), space.weights("unbroken"), atol=0, rtol=0)
