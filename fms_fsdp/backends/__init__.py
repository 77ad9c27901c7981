"""The one seam for hardware. Code outside this package asks a backend, and never which device it has."""

import torch

from fms_fsdp.backends.cuda import Cuda
from fms_fsdp.backends.plain import Plain
from fms_fsdp.backends.x86 import library
from fms_fsdp.backends.x86.backend import X86


def backend_of(device: torch.device) -> Plain:
    """Meta tensors, on which memory is estimated, have no values to read, like a GPU's."""
    if device.type != "cpu":
        return Cuda()
    return X86() if library.KERNELS else Plain()
