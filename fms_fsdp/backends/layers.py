"""Running a model's layers on other kernels than their own."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from fms_fsdp.backends.plain import Linear


def linear_layers(module: nn.Module, linear: Callable[..., Linear]) -> dict[nn.Module, Linear]:
    """What a backend's `linear` or `rounded_linear` makes of each linear layer, for `set_forwards`."""
    every: Iterator[Any] = module.modules()
    return {
        layer: linear(layer.weight.T if type(layer) is Conv1D else layer.weight, layer.bias)
        for layer in every
        if type(layer) in (nn.Linear, Conv1D)
    }


def set_forwards(forwards: Mapping[nn.Module, Callable[..., Any] | None]) -> None:
    """These modules run these functions from now on, or their own for None."""
    for module, forward in forwards.items():
        vars(module).pop("forward", None)
        if forward:
            vars(module)["forward"] = forward


@contextmanager
def with_forwards(forwards: Mapping[nn.Module, Callable[..., Any] | None]) -> Iterator[None]:
    """The same, until the block ends."""
    before = {module: vars(module).get("forward") for module in forwards}
    set_forwards(forwards)
    try:
        yield
    finally:
        set_forwards(before)
