"""scripts/with_server.sbatch, run by bash as Slurm would run it."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import stand_in
from serving import BRIEF, flags
from tiny import SMALL_RUN

SCRIPT = Path(__file__).parents[2] / "scripts/with_server.sbatch"


def is_free(port):
    with socket.socket() as listener:
        try:
            listener.bind(("127.0.0.1", port))
        except OSError:
            return False
    return True


def submit(folder, *arguments, **variables):
    number = next(number for number in range(10000) if is_free(20000 + number))
    path = os.pathsep.join([str(folder), str(Path(sys.executable).parent), os.environ["PATH"]])
    variables |= {"PATH": path, "SLURM_JOB_ID": str(number), "RANKS_PER_NODE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    command = ["bash", SCRIPT, *arguments]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=900)


@pytest.mark.slow
def test_it_starts_vllm_trains_through_it_and_ends_it(tiny_folder, tmp_path):
    record = f'echo $$ "$CUDA_VISIBLE_DEVICES" "$@" > {tmp_path}/started'
    (tmp_path / "vllm").write_text(f'#!/bin/sh\n{record}\nexec python {stand_in.__file__} "$@"\n')
    (tmp_path / "vllm").chmod(0o755)
    run = flags(**SMALL_RUN | BRIEF, model_path=tiny_folder, ckpt_save_path=tmp_path / "run")
    done = submit(tmp_path, *run, CUDA_VISIBLE_DEVICES="4,5,6,7")
    assert done.returncode == 0 and (tmp_path / "run/speculator/model.safetensors").exists(), done.stderr
    process, gpus, command = (tmp_path / "started").read_text().split(maxsplit=2)
    assert gpus == "4,5" and "extract_hidden_states" in command and "--tensor-parallel-size 2" in command
    assert not psutil.pid_exists(int(process)) or psutil.Process(int(process)).status() == psutil.STATUS_ZOMBIE


def test_the_server_gets_the_gpus_that_the_heads_divide_by_and_its_own_allocator(tiny_folder, tmp_path):
    (tmp_path / "vllm").write_text(
        f'#!/bin/sh\necho "$CUDA_VISIBLE_DEVICES [$PYTORCH_CUDA_ALLOC_CONF] $*" > {tmp_path}/started'
    )
    (tmp_path / "vllm").chmod(0o755)
    allocator = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    submit(tmp_path, *flags(model_path=tiny_folder), CUDA_VISIBLE_DEVICES="0,1,2,3,4,5", **allocator)
    started = (tmp_path / "started").read_text()
    assert started.startswith("0,1 [] ") and "--tensor-parallel-size 2 " in started


def test_a_server_that_cannot_start_ends_the_job(tmp_path):
    done = submit(tmp_path, SERVE="false")
    assert done.returncode == 1 and "The server did not start" in done.stderr
