"""What clusters do to jobs loses nothing."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from datetime import timedelta

import forked
import psutil
import pytest
import runs
import torch
from torch.distributed import distributed_c10d

from fms_fsdp.checkpoint.format import read_checkpoint
from fms_fsdp.checkpoint.keeper import SHARED_MEMORY
from fms_fsdp.folders import read_json
from fms_fsdp.mesh import World, join_world
from speculator.commands.launch import LAUNCHER
from speculator.evaluation import measure as evaluation
from speculator.storage.run_folder import RunFolder

LOOPBACK = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


@pytest.fixture(scope="module")
def space(tmp_path_factory):
    space = runs.Workspace(tmp_path_factory.mktemp("faults"))
    space.train("unbroken", 2)
    return space


def assert_unbroken(space, name):
    assert space.metrics(name) == space.metrics("unbroken")
    torch.testing.assert_close(space.weights(name), space.weights("unbroken"), atol=0, rtol=0)


def test_a_signal_to_any_rank_stops_all_at_one_checkpoint(space):
    for mishap in ("SIGTERM", 1, 1), ("SIGUSR1", 3, 0), ("SIGINT", 5, 1):
        said = space.train("signalled", 2, mishap, expect=75)
        assert said.count(f"Stopped with a checkpoint at step {mishap[1]}") == 1 and "Traceback" not in said
    space.train("signalled", 2)
    assert_unbroken(space, "signalled")


def test_do_ckpt_checkpoints_once_and_training_goes_on(space):
    space.train("asked", 2, ("do_ckpt", 3, 1), checkpoint_interval=100)
    assert len(space.checkpoints("asked")) == 2 and not (space.folder / "asked" / "do_ckpt").exists()
    assert_unbroken(space, "asked")


def test_a_full_disk_is_explained_and_harms_no_checkpoint(space):
    said = space.train("full", 2, ("full disk", 3, 1), expect=2, keep_checkpoints=1)
    assert "Cannot write a checkpoint" in said and "Traceback" not in said
    assert space.checkpoints("full") == ["step_2_ckp"]
    space.train("full", 2, keep_checkpoints=1)
    assert space.checkpoints("full") == ["step_6_ckp"]
    assert_unbroken(space, "full")


def test_one_ranks_failure_ends_the_job_with_its_error(space):
    said = space.train("failed", 2, ("a fault in rank 1", 3, 1), expect=[2, 1])
    assert said.count("Traceback") == 1 and "ZeroDivisionError: a fault in rank 1" in said


def test_a_second_job_on_a_run_folder_is_refused(space):
    with RunFolder(space.folder / "taken").claimed(World()):
        assert "Another job is running" in space.train("taken", 2, expect=2)


@pytest.mark.skipif(not SHARED_MEMORY.is_dir(), reason="needs /dev/shm")
def test_a_restart_prefers_the_checkpoint_in_memory(space):
    settings = {"checkpoint_memory_interval": 1, "checkpoint_interval": 3}
    space.train("memory", 2, ("SIGKILL", 6, 1), expect=[2, -signal.SIGKILL], **settings)
    assert space.checkpoints("memory") == ["step_3_ckp"]
    (kept,) = SHARED_MEMORY.glob(f"*{read_json(space.folder / 'memory' / 'plan.json')['run_id']}*")
    shutil.copytree(space.folder / "memory", space.folder / "elsewhere")
    assert "elsewhere/checkpoints/step_3_ckp" in space.train("elsewhere", 2, **settings)
    assert f"{kept}/step_5_ckp" in space.train("memory", 2, **settings)
    assert not kept.exists()
    assert_unbroken(space, "memory")
    assert_unbroken(space, "elsewhere")


def test_damaged_and_unfinished_checkpoints_hide_no_good_one(space):
    folder = shutil.copytree(space.folder / "unbroken", space.folder / "damaged") / "checkpoints"
    shutil.rmtree(folder.with_name("speculator"))
    part = folder / "step_6_ckp" / "part_00001.safetensors"
    part.write_bytes(part.read_bytes()[:-4] + b"\1\2\3\4")
    (folder / "step_4_ckp" / "manifest.json").unlink()
    (folder / ".step_8_ckp.partial").mkdir()
    assert "Resuming from " + str(folder / "step_2_ckp") in space.train("damaged", 2, keep_checkpoints=2)
    assert [read_checkpoint(path).state["position"]["step"] for path in sorted(folder.iterdir())] == [4, 6]
    assert_unbroken(space, "damaged")


@pytest.mark.slow
def test_two_torchrun_agents_finish_after_a_worker_is_killed(space):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=2", "--rdzv-backend=c10d"]
    torchrun += [f"--rdzv-endpoint=127.0.0.1:{forked.free_port()}", "--local-addr=127.0.0.1", runs.__file__]
    environment = {**LOOPBACK, "PYTHONPATH": os.pathsep.join(sys.path)}
    with open(space.folder / "agents.log", "w") as log:
        settings = {"cwd": space.folder, "env": environment, "stdout": log, "stderr": log}
        agents = [subprocess.Popen([*torchrun, *space.flags("agents")], **settings) for _ in range(2)]
    try:
        codes = [agent.wait(timeout=400) for agent in agents]
    finally:
        for agent in agents:
            agent.terminate()
    said = (space.folder / "agents.log").read_text()
    assert codes == [0, 0] and "exitcode: -9" in said and "Resuming from" in said, said
    assert_unbroken(space, "agents")


def join_on_the_agents_store(port, late):
    os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", MASTER_PORT=str(port))
    if os.environ["RANK"] == late:
        time.sleep(1)
    with join_world("cpu") as world:
        assert world.gather(world.rank) == [0, 1]


def test_restarted_ranks_are_not_misled_by_the_addresses_of_their_predecessors():
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True)  # torchrun keeps one through all restarts
    for late in None, "0", "1":
        assert forked.finish(forked.start(2, join_on_the_agents_store, store.port, late), patience=120) == [0, 0]


def test_nproc_starts_the_ranks_and_passes_on_ctrl_c(space):
    command = [sys.executable, "-m", "speculator", "train", "--nproc=2", *space.flags("nproc", num_steps=10**6)]
    with subprocess.Popen(command, env=LOOPBACK, stderr=subprocess.PIPE, text=True) as job:
        while job.poll() is None and not list(space.folder.glob("nproc/checkpoints/step_*")):
            time.sleep(0.1)
        job.send_signal(signal.SIGINT)
        said = job.communicate()[1]
    assert job.returncode == 75 and "Traceback" not in said, said
    step = space.metrics("nproc", "step")[-1]
    assert f"checkpoint at step {step}." in said
    assert len(list(space.folder.glob(f"nproc/checkpoints/step_{step}_ckp/part_*"))) == 2


def launch_one_rank(flags):
    """Does for one rank what --nproc does through torchrun, which would import everything anew."""
    os.environ[LAUNCHER] = str(os.getpid())
    if not os.fork():
        runs.work(flags)
    signal.pause()


def test_ranks_stop_when_their_launcher_is_killed(space):
    log, folder = space.folder / "orphan.log", space.folder / "orphan"
    (launcher,) = forked.start(1, launch_one_rank, space.flags("orphan", num_steps=10**6), log=log)
    while not list(folder.glob("checkpoints/step_*")):
        assert not log.exists() or "Error" not in log.read_text()
        time.sleep(0.1)
    (rank,) = psutil.Process(launcher.pid).children()
    launcher.kill()
    deadline = time.monotonic() + 120
    while "Stopped with a checkpoint" not in log.read_text() and time.monotonic() < deadline:
        time.sleep(0.1)
    with contextlib.suppress(psutil.NoSuchProcess):
        rank.kill()
    assert "Stopped with a checkpoint" in log.read_text()


def evaluate_slowly(flags):
    """torch's limit on a wait becomes two seconds as soon as the ranks have met, and the evaluation takes longer."""
    meet, measure = torch.distributed.init_process_group, evaluation.evaluate

    def meet_impatiently(*arguments, **named):
        meet(*arguments, **named)
        torch.distributed.barrier()
        distributed_c10d.default_pg_timeout = limit = timedelta(seconds=2)
        distributed_c10d._set_pg_timeout(limit)

    torch.distributed.init_process_group = meet_impatiently
    evaluation.evaluate = lambda *arguments, **named: time.sleep(3) or measure(*arguments, **named)
    runs.work(flags)


def test_a_slow_evaluation_on_one_rank_does_not_time_the_others_out(space):
    folder, log = shutil.copytree(space.folder / "unbroken", space.folder / "slow"), space.folder / "slow.log"
    flags = space.flags("slow", evaluate=True, eval_prompts=1, eval_tokens=2)
    assert forked.finish(forked.start(2, evaluate_slowly, flags, log=log)) == [0, 0], log.read_text()
    assert (folder / "evaluation.json").exists()


def test_an_extension_on_other_ranks_gives_the_same_losses(space):
    own_corpus = {"data_path": None, "answer_length": 12, "num_steps": 2, "stage2_start_step": 2}
    for name, ranks in ("grown_alone", 1), ("grown_together", 2):
        space.train(name, 1, corpus_tokens=100, **own_corpus)
        space.train(name, ranks, corpus_tokens=300, **own_corpus)
    assert space.metrics("grown_together") == pytest.approx(space.metrics("grown_alone"), abs=1e-3)
    assert space.metrics("grown_together", "step") == [1, 2, 3, 4, 5, 6]


def test_nproc_refuses_an_impossible_layout_before_it_starts_ranks(space, capsys):
    with pytest.raises(SystemExit):
        runs.main(["train", "--nproc=4", *space.flags("refused", sharding_strategy="tp", tp_size=4)])
    assert "On 4, use 1 or 2" in capsys.readouterr().err and not (space.folder / "refused").exists()
