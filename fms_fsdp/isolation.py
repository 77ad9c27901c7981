"""Keeping our numbers apart from what the rest of a program does to torch, and to our objects."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NoReturn

import torch

from fms_fsdp.errors import UserError

_lock = threading.Lock()
_found_dtypes: list[torch.dtype] = []  # one for each block under way, in any thread; the first is the program's


@contextmanager
def torch_defaults() -> Iterator[None]:
    """torch as a new process has it. Every public function runs in this, so nothing below need ask."""
    with ExitStack() as stack:
        for context in _float32(), torch.inference_mode(False), torch.enable_grad():
            stack.enter_context(context)
        for device in filter(torch.is_autocast_enabled, ["cpu", "cuda"]):
            stack.enter_context(torch.autocast(device, enabled=False))
        if torch.get_default_device().type != "cpu":  # only then, since it slows every operation
            stack.enter_context(torch.device("cpu"))
        yield


@contextmanager
def _float32() -> Iterator[None]:
    """All threads share the default dtype, so the last one out puts it back."""
    with _lock:
        _found_dtypes.append(torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        with _lock:
            found = _found_dtypes.pop()
            if not _found_dtypes and found != torch.float32:
                torch.set_default_dtype(found)


class Uncopyable:
    def __reduce__(self) -> NoReturn:
        raise UserError(
            "A decoder cannot be copied or pickled, since its captured passes hold addresses in memory. Share it among "
            "threads, or call `speculator.load` again."
        )


class Turns(Uncopyable):
    """For an object that decodes. Its caches and captured passes serve one caller at a time."""

    def __init__(self) -> None:
        self._lock = threading.RLock()

    @contextmanager
    def take(self) -> Iterator[None]:
        with self._lock, torch_defaults():
            yield
