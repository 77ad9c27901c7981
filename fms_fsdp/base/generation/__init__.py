"""Batched sampling from the frozen model, keeping the hidden states that it makes on the way."""

from fms_fsdp.base.generation.batch import Enough, Finished, generate, generate_each
from fms_fsdp.base.generation.requests import Request, Turn

__all__ = ["Enough", "Finished", "Request", "Turn", "generate", "generate_each"]
