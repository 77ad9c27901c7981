"""Stand-ins that do the work of a model's layers in fewer kernels. On a GPU each costs microseconds, however small."""

import copy
from collections.abc import Callable
from functools import partial
from inspect import signature
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# transformers' names for linear layers that read the same input.
SIBLINGS = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")


def joined_layers(model: nn.Module) -> dict[nn.Module, Callable[[Tensor], Tensor]]:
    """One product for each group of siblings. Their weights become views of its own."""
    groups: list[Any] = [[getattr(x, name, None) for name in names] for x in model.modules() for names in SIBLINGS]
    products = [_Joined(layers) for layers in groups if _can_join(layers)]
    return {layer: partial(one.part, index) for one in products for index, layer in enumerate(one.layers)}


def _can_join(layers: list[Any]) -> bool:
    plain = all(type(x) is nn.Linear and type(x.weight) is nn.Parameter and "forward" not in vars(x) for x in layers)
    return plain and len({(x.in_features, x.weight.dtype, x.bias is None) for x in layers}) == 1


class _Joined:
    def __init__(self, layers: list[nn.Linear]) -> None:
        self.layers, self.sizes = layers, tuple(layer.out_features for layer in layers)
        self.weight = nn.Parameter(torch.cat([layer.weight for layer in layers]), requires_grad=False)
        self.bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
        for layer, weight in zip(layers, self.weight.data.split(self.sizes)):
            layer.weight.data = weight
        self.waiting: dict[int, tuple[Tensor, Tensor]] = {}  # the input and output of each layer still to be called

    def part(self, index: int, values: Tensor) -> Tensor:
        if index not in self.waiting or self.waiting[index][0] is not values:
            for number, output in enumerate(F.linear(values, self.weight, self.bias).split(self.sizes, dim=-1)):
                self.waiting[number] = values, output
        return self.waiting.pop(index)[1]


def fused_norms(model: nn.Module) -> dict[nn.Module, Callable[[Tensor], Tensor]]:
    """torch's own RMS norm is one kernel, where transformers' is eight."""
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
    return (
        eps if torch.allclose(twin.forward(states), F.rms_norm(states, weight.shape, weight, eps), atol=1e-5) else None
    )
