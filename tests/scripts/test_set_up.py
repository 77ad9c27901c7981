"""The right build of torch is installed, and a machine that cannot be used says why."""

import os
import re
import shutil
import subprocess
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from fms_fsdp import mesh
from fms_fsdp.backends import devices
from fms_fsdp.errors import UserError

SCRIPTS = Path(__file__).parents[2] / "scripts"
# It answers as a torch of the build in $PRESENT would, and notes what pip is asked for.
PYTHON = '#!/bin/sh\nif [ "$1" = -c ]; then [ -n "$PRESENT" ] && echo "$PRESENT"; else echo "$6" >> installed; fi\n'


def lay_out(tmp_path, program):
    files = {".venv/bin/python": PYTHON, ".venv/bin/pip": "", "pyproject.toml": "", f"bin/{program}": "#!/bin/sh\n"}
    files |= {"bin/uname": "#!/bin/sh\necho Linux\n", "scripts/setup.sh": (SCRIPTS / "setup.sh").read_text()}
    files |= {"fms_fsdp/backends/x86/kernel.c": ""}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    for tool in "bash", "dirname", "cksum", "cut", "touch", "find":
        (tmp_path / "bin" / tool).symlink_to(shutil.which(tool))


@pytest.mark.parametrize(
    ("program", "present", "asked", "installed"),
    [
        ("ls", "", "", ["torch==2.13.0+cpu"]),
        ("ls", "cpu", "", []),
        ("sbatch", "", "", ["torch===2.13.0"]),
        ("sbatch", "cpu", "", ["torch===2.13.0"]),
        ("nvidia-smi", "cpu", "", ["torch===2.13.0"]),
        ("nvidia-smi", "cuda", "", []),
        ("sbatch", "cpu", "cpu", []),
        ("ls", "cpu", "cuda", ["torch===2.13.0"]),
    ],
)
def test_a_login_node_or_a_gpu_gets_the_cuda_build(tmp_path, program, present, asked, installed):
    lay_out(tmp_path, program)
    environment = {"PATH": str(tmp_path / "bin"), "PRESENT": present, "TORCH_BUILD": asked}
    subprocess.run([tmp_path / "scripts/setup.sh"], env=environment, check=True)
    assert (tmp_path / "installed").read_text().split() == [*installed, "--editable"]


def test_each_change_of_the_c_builds_it_again(tmp_path):
    lay_out(tmp_path, "ls")
    for source, installs in ("a", 1), ("a", 1), ("b", 2), ("a", 3):
        (tmp_path / "fms_fsdp/backends/x86/kernel.c").write_text(source)
        subprocess.run(
            [tmp_path / "scripts/setup.sh"], env={"PATH": str(tmp_path / "bin"), "PRESENT": "cpu"}, check=True
        )
        assert (tmp_path / "installed").read_text().split() == ["--editable"] * installs


@pytest.mark.parametrize(("build", "cause"), [(None, "is a CPU build"), ("13.0", "driver on your system is too old")])
def test_a_gpu_that_torch_cannot_use_is_not_passed_over(monkeypatch, tmp_path, build, cause):
    def unavailable():
        warnings.warn("The NVIDIA driver on your system is too old (found version 12020). Update it.", stacklevel=1)
        return False

    monkeypatch.setattr(torch.cuda, "is_available", unavailable)
    monkeypatch.setattr(torch.version, "cuda", build)
    monkeypatch.setattr(devices, "DEVICE_FILES", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert devices.pick_device().type == "cpu"
    (tmp_path / "nvidia0").touch()
    with pytest.raises(UserError, match=cause):
        devices.pick_device()
    assert devices.pick_device("cpu").type == "cpu"


def test_gloo_gets_the_interface_that_reaches_the_first_node(monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "unset")
    mesh._choose_interface(dist.HashStore(), 1, 2)
    assert os.environ["GLOO_SOCKET_IFNAME"] in ("lo", "lo0")


def test_the_slurm_scripts_pass_no_flag_that_torchrun_2_11_lacks():
    scripts = [path.read_text() for path in SCRIPTS.glob("*.sbatch")]
    assert scripts and not [text for text in scripts if re.search("--shutdown.timeout", text)]
    assert all("TORCH_ELASTIC_SHUTDOWN_TIMEOUT" in text for text in scripts)
