"""Each build of the C kernels that this processor can run."""

import platform
import shutil

import pytest
import torch

from fms_fsdp.backends.x86 import library

INSTRUCTIONS = {"AVX512": ["AVX2", "AVX512"], "AVX2": ["AVX2"]}.get(torch.backends.cpu.get_cpu_capability(), [])


@pytest.fixture(params=INSTRUCTIONS)
def kernel(request, monkeypatch):
    if platform.system() != "Linux" or not shutil.which("gcc"):
        pytest.skip("the kernel is built only where there is a compiler")
    monkeypatch.setattr(library, "KERNELS", library.load_kernels(request.param))
    assert library.KERNELS, "Install the project again, to build the kernel."
