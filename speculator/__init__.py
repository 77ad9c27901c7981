"""Train a speculator for a causal language model, and decode with it. The names in `__all__` are the public ones."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from speculator.api import Decoder, Stopped, UserError, capture, custom_generate, load, train

__all__ = ["Decoder", "Stopped", "UserError", "capture", "custom_generate", "load", "train"]


def __getattr__(name: str) -> Any:
    """Imported on first use, so that the command line answers --help without waiting for torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("speculator.api"), name)
