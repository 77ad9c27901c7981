"""Reading, and optionally editing, what the modules of a model produce."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from torch import Tensor, nn

Key = TypeVar("Key")


@dataclass(frozen=True)
class Tap:
    module: nn.Module
    input: bool = False  # read the module's first argument instead of its output


@contextmanager
def tapping(taps: Mapping[Key, Tap], edit: Callable[[Key, Tensor], Tensor | None]) -> Iterator[None]:
    """`edit` sees each tap's tensor during the passes made inside the block. What it returns replaces that."""

    def observe(key: Key, _module: nn.Module, args: Any, output: Any = None) -> Any:
        passing = args if taps[key].input else output
        if not isinstance(passing, tuple):
            return edit(key, passing)
        edited = edit(key, passing[0])
        return None if edited is None else (edited, *passing[1:])

    with ExitStack() as hooks:
        for key, tap in taps.items():
            register = tap.module.register_forward_pre_hook if tap.input else tap.module.register_forward_hook
            hooks.enter_context(register(partial(observe, key)))
        yield
