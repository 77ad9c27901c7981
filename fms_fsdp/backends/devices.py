"""Choosing a device, moving tensors to it with no host sync, and how much memory it has."""

import gc
import os
import re
import shutil
import subprocess
import warnings
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from torch import Tensor

from fms_fsdp.errors import UserError

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
DEVICE_FILES = Path("/dev")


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
    return host_memory(ranks_per_node)


def host_memory(ranks_per_node: int = 1) -> float:
    return min(psutil.virtual_memory().total, *_job_limits()) / ranks_per_node


def free_memory(device: torch.device, ranks_per_node: int = 1) -> float:
    if device.type == "cuda":
        return usable_memory(device) - torch.cuda.memory_allocated(device)
    held = _held(psutil.Process())
    return min(usable_memory(device, ranks_per_node) - held, psutil.virtual_memory().available / ranks_per_node)


def gpus_in_sight() -> list[tuple[str, float]]:
    """Each one's name and free bytes, from the driver's own program: torch would take memory from them to tell."""
    query = ["nvidia-smi", "--query-gpu=name,memory.free", "--format=csv,noheader,nounits"]
    lines = subprocess.run(query, capture_output=True, text=True, check=False).stdout if shutil.which(query[0]) else ""
    return [(name, int(free) * 2**20) for name, free in re.findall(r"^(.+), (\d+)$", lines, re.MULTILINE)]


def spare_memory() -> list[float]:
    """What another program that we start could take: of the host's memory, and of each GPU's."""
    held = 0
    for process in psutil.Process(), *psutil.Process().children(recursive=True):
        with suppress(psutil.Error):  # it has ended
            held += _held(process)
    host = min(usable_memory(torch.device("cpu")) - held, psutil.virtual_memory().available)
    return [host, *(free for _, free in gpus_in_sight())]


def release_memory() -> None:
    """Of the tensors that are no longer used, for another program."""
    gc.collect()
    torch.cuda.empty_cache()


def _held(process: psutil.Process) -> int:
    own = process.memory_info()
    return own.rss - getattr(own, "shared", 0)  # mapped files give way


def _job_limits() -> list[float]:
    """Those of Slurm, and of the control groups around this process, which is how a container is limited."""
    limits = [int(os.environ.get("SLURM_MEM_PER_NODE") or 0) * 2**20 or float("inf")]
    groups = OWN_CGROUPS.read_text() if OWN_CGROUPS.exists() else ""
    for controller, group in re.findall(r"^\d+:(memory|):/(.*)$", groups, re.MULTILINE):
        name = "memory.limit_in_bytes" if controller else "memory.max"
        files = (CGROUPS / controller / folder / name for folder in (Path(group), *Path(group).parents))
        limits += [int(text) for file in files if file.exists() and (text := file.read_text().strip()).isdecimal()]
    return limits


def pick_device(name: str = "auto") -> torch.device:
    if name == "cpu":
        return torch.device("cpu")
    if reason := _why_no_cuda():
        if name == "auto" and not _has_gpu():
            return torch.device("cpu")
        raise UserError(f"torch cannot use a GPU here: {reason} Or give --device=cpu, which is far slower.")
    index = int(os.environ.get("LOCAL_RANK", 0))
    if index >= torch.cuda.device_count():
        raise UserError(
            f"GPU {index} is needed, but torch sees {torch.cuda.device_count()}. Use fewer ranks, or --device=cpu."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _has_gpu() -> bool:
    """Whether this process was given one, whatever torch makes of it."""
    return any(DEVICE_FILES.glob("nvidia[0-9]*")) and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")


def _why_no_cuda() -> str:
    with warnings.catch_warnings(record=True) as caught:  # a driver that is too old is only a warning
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return ""
    if not torch.version.cuda:
        return f"{torch.__version__} is a CPU build. Run `TORCH_BUILD=cuda scripts/setup.sh`, or install a CUDA build."
    said = f" ({str(caught[0].message).partition('. ')[0]})" if caught else ""
    return (
        f"its CUDA {torch.version.cuda} finds none{said}. If `nvidia-smi` shows an older CUDA version, update the "
        "driver or install the torch that is built for that version."
    )


def fast_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware multiplies it natively; emulated, it is a hundred times slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32
