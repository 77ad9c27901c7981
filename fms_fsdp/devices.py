"""Moving tensors without waiting for the device, and how much memory there is to move them to."""

import os
import re
from pathlib import Path

import psutil
import torch
from torch import Tensor

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor` on the device. From pinned memory the copy joins the device's queue, and the host goes on."""
    # torch's compiler cannot trace the pinning.
    if tensor.is_cpu and device.type == "cuda" and not (torch.compiler.is_compiling() or tensor.is_pinned()):
        tensor = tensor.contiguous().pin_memory()
    return tensor.to(device, non_blocking=device.type == "cuda")


def is_out_of_memory(error: BaseException) -> bool:
    """On a CPU torch raises a plain RuntimeError."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)


def usable_memory(device: torch.device, ranks_per_node: int = 1) -> float:
    """The bytes that this rank holds or could still take."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    return min(psutil.virtual_memory().total, *_job_limits()) / ranks_per_node


def free_memory(device: torch.device, ranks_per_node: int = 1) -> float:
    if device.type == "cuda":
        return usable_memory(device) - torch.cuda.memory_allocated(device)
    own = psutil.Process().memory_info()
    held = own.rss - getattr(own, "shared", 0)  # mapped files give way
    return min(usable_memory(device, ranks_per_node) - held, psutil.virtual_memory().available / ranks_per_node)


def _job_limits() -> list[float]:
    """Those of Slurm, and of the control groups around this process, which is how a container is limited."""
    limits = [int(os.environ.get("SLURM_MEM_PER_NODE") or 0) * 2**20 or float("inf")]
    groups = OWN_CGROUPS.read_text() if OWN_CGROUPS.exists() else ""
    for controller, group in re.findall(r"^\d+:(memory|):/(.*)$", groups, re.MULTILINE):
        name = "memory.limit_in_bytes" if controller else "memory.max"
        files = (CGROUPS / controller / folder / name for folder in (Path(group), *Path(group).parents))
        limits += [int(text) for file in files if file.exists() and (text := file.read_text().strip()).isdecimal()]
    return limits
