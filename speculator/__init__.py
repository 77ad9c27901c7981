"""Train a speculator for a causal language model, and decode with it. The names in `__all__` are the public ones."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fms_fsdp.errors import UserError

if TYPE_CHECKING:
    from fms_fsdp.signals import Stopped
    from speculator.api import Decoder, capture, custom_generate, load, train

__all__ = ["Decoder", "Stopped", "UserError", "capture", "custom_generate", "load", "train"]


def __getattr__(name: str) -> Any:
    """Imported on first use, so that the command line answers --help without waiting for torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("fms_fsdp.signals" if name == "Stopped" else "speculator.api"), name)
