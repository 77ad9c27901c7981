"""torch's fused RMS norm for a model's own, which on a GPU is eight kernels, and twice in every block."""

import copy
from collections.abc import Callable
from functools import partial
from inspect import signature
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def fused_norms(model: nn.Module) -> dict[nn.Module, Callable[[Tensor], Tensor]]:
    return {module: partial(_fused, module, eps) for module in model.modules() if (eps := _plain_norms_eps(module))}


def _fused(module: Any, eps: float, states: Tensor) -> Tensor:
    if states.dtype != module.weight.dtype:  # models differ in which of the two the result has
        return type(module).forward(module, states)
    return F.rms_norm(states, module.weight.shape, module.weight, eps)


def _plain_norms_eps(module: Any) -> float | None:
    """None unless it computes the plain formula. Some norms add 1 to their weight, work in groups or take a gate."""
    eps = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
    if not (
        "RMSNorm" in type(module).__name__
        and isinstance(eps, float)
        and "forward" not in vars(module)
        and [name for name, _ in (*module.named_parameters(), *module.named_buffers())] == ["weight"]
        and module.weight.ndim == len(signature(module.forward).parameters) == 1
    ):
        return None
    # A twin with its own weights, since the real ones may be sharded. The states are so small that `eps` matters.
    weight, states = torch.randn(2, len(module.weight), generator=torch.Generator(), device="cpu")
    twin, states = copy.copy(module), states[None, None] * eps**0.5
    twin._parameters = {"weight": weight}
    return eps if torch.allclose(twin.forward(states), F.rms_norm(states, weight.shape, weight, eps), atol=1e-5) else None
