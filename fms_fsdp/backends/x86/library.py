"""Calling the C kernels, which installing builds where there is a compiler for x86-64."""

import ctypes
import functools
import logging
from array import array
from collections.abc import Callable
from contextvars import ContextVar
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor

log = logging.getLogger(__name__)
SOURCES = Path(__file__).parent
DTYPES = torch.float32, torch.bfloat16
Argument = Tensor | int  # a tensor stands for its address
# A recording listens here, since torch does not see these calls.
listener: ContextVar[Callable[..., None] | None] = ContextVar("listener", default=None)


def load_kernels(instructions: str) -> ctypes.CDLL | None:
    built = find_spec(f"fms_fsdp.backends.x86._{instructions.lower()}")
    if not (built and built.origin):
        return None
    content = Path(built.origin).read_bytes()
    if all(b"\0%b\0" % source.read_bytes() in content for source in SOURCES.glob("[a-z]*.[ch]")):
        return ctypes.CDLL(built.origin)
    log.warning("The CPU kernels were built from other source, so torch's slower ones are used. Run scripts/setup.sh.")
    return None


KERNELS = load_kernels(torch.backends.cpu.get_cpu_capability())


def lanes() -> int:
    """The float32 numbers in a vector."""
    assert KERNELS is not None
    return KERNELS.lanes()


@functools.cache
def constant(value: float) -> Tensor:
    return torch.tensor(value, dtype=torch.float32, device="cpu")


def call(kernel: str, *arguments: Argument) -> None:
    if listen := listener.get():
        listen(kernel, *arguments)
    run(kernel, array("q", _numbers(arguments)))


def run(kernel: str, numbers: "array[int]") -> None:
    assert KERNELS is not None
    getattr(KERNELS, kernel)(ctypes.c_void_p(numbers.buffer_info()[0]))
    if KERNELS.ran_out_of_memory():
        raise MemoryError("A CPU kernel can't allocate memory.")


def encoded(kernel: str, *arguments: Argument) -> list[int]:
    """A call, as the kernel `replay` reads it."""
    address = ctypes.cast(getattr(KERNELS, kernel), ctypes.c_void_p).value or 0
    return [address, len(arguments), *_numbers(arguments)]


def _numbers(arguments: tuple[Argument, ...]) -> list[int]:
    return [value if isinstance(value, int) else _address(value) for value in arguments]


def _address(tensor: Tensor) -> int:
    """C takes any two bytes for a bfloat16, and any address for the host's."""
    if not tensor.is_cpu or (tensor.dtype.is_floating_point and tensor.dtype not in DTYPES):
        raise ValueError(f"The CPU kernels cannot read {tensor.dtype} on {tensor.device}.")
    return tensor.data_ptr()
