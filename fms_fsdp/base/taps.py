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
def tapping(
    taps: Mapping[Key, Tap], edit: Callable[[Key, Tensor], Tensor | None] | None = None
) -> Iterator[dict[Key, Tensor]]:
    """Collect each tap's tensor during the passes made inside the block. What `edit` returns replaces it."""
    seen: dict[Key, Tensor] = {}

    def observe(key: Key, _module: nn.Module, args: Any, output: Any = None) -> Any:
        passing = args if taps[key].input else output
        tensor = passing[0] if isinstance(passing, tuple) else passing
        edited = edit(key, tensor) if edit else None
        seen[key] = tensor if edited is None else edited
        if edited is None:
            return None
        return (edited, *passing[1:]) if isinstance(passing, tuple) else edited

    with ExitStack() as hooks:
        for key, tap in taps.items():
            register = tap.module.register_forward_pre_hook if tap.input else tap.module.register_forward_hook
            hooks.enter_context(register(partial(observe, key)))
        yield seen
