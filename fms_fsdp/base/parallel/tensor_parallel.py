"""Splitting a frozen block's matrices over a group of ranks.

With no gradients to route, a rank's share is a plain tensor and the collectives are forward hooks.
"""

from fnmatch import fnmatch
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

# The name in transformers' plans for a norm that acts on each head by itself, and so stays whole.
HEAD_NORM = "replicated_with_grad_allreduce"
STYLES = {"colwise", "colwise_gather_output", "rowwise", "rowwise_split_input", HEAD_NORM, "mla_kv_a_proj"}


def block_plan(config: Any) -> dict[str, str]:
    """The style of each module of a block, from the model's own plan. Empty if there is none that we can follow.

    Routed experts are left out: they are split whatever the plan says.
    """
    whole = getattr(config, "base_model_tp_plan", None) or {}
    plan = {name.removeprefix("layers.*."): style for name, style in whole.items() if name.startswith("layers.*.")}
    plan = {name: style for name, style in plan.items() if "experts" not in name.split(".")}
    if any(getattr(config, "activation_sparsity_pattern", None) or ()):  # Gemma 3n ranks all its units together
        plan = {name: style for name, style in plan.items() if not name.startswith("mlp.")}
    # Cohere's optional norm has weights for each head, which its plan leaves whole.
    unplanned = config.model_type == "cohere" and config.use_qk_norm
    return plan if set(plan.values()) <= STYLES and not unplanned else {}


def split_block(block: nn.Module, group: dist.ProcessGroup, plan: dict[str, str]) -> None:
    for name, module in block.named_modules():
        style = next((style for pattern, style in plan.items() if fnmatch(name, pattern)), None)
        if style in ("colwise", "colwise_gather_output"):
            _keep_outputs(module, group, gathered=style != "colwise")
        elif style in ("rowwise", "rowwise_split_input"):
            _keep_inputs(module, group, given_whole=style != "rowwise")
        elif style == HEAD_NORM:
            mark_split(module, group)
        elif _is_experts(module):
            split_experts(module, group, "gate_up_proj" if hasattr(module, "gate_up_proj") else "up_proj", "down_proj")
        if style == "colwise":
            parent = block.get_submodule(name.rpartition(".")[0])
            for sibling, activation in parent.named_children():
                if "act" in sibling:
                    mark_split(activation, group)


def split_experts(experts: nn.Module, group: dist.ProcessGroup, up: str, down: str) -> None:
    """Keep a share of every expert's units. Unless transposed, the weights are [experts, outputs, inputs]."""
    ups, downs = getattr(experts, up), getattr(experts, down)
    # Llama 4's experts do not say how they are laid out.
    transposed = getattr(experts, "is_transposed", ups.shape[2] == 2 * downs.shape[1] and up == "gate_up_proj")
    outputs, inputs = (2, 1) if transposed else (1, 2)
    gated = ups.shape[outputs] == 2 * downs.shape[inputs]
    # Gates come before the other units, or else each beside its own.
    parts = 2 if gated and getattr(experts, "is_concatenated", True) else 1
    for name, dim in (up, outputs), (f"{up}_bias", 1):
        if (whole := getattr(experts, name, None)) is not None:
            _replace(experts, name, torch.cat([share(part, dim, group) for part in whole.chunk(parts, dim)], dim))
    _replace(experts, down, share(downs, inputs, group))
    if group.rank() and (bias := getattr(experts, f"{down}_bias", None)) is not None:
        bias.zero_()  # the sum over ranks must hold it once
    experts.register_forward_hook(lambda _module, _args, output: _summed(output, group))
    for inner in experts.children():
        mark_split(inner, None)


def mark_split(module: nn.Module, group: dist.ProcessGroup | None) -> None:
    """Note that a module outputs one share, of those that `group` holds side by side; None if they cannot be joined."""
    vars(module)["split_over"] = group


def share(whole: Tensor, dim: int, group: dist.ProcessGroup) -> Tensor:
    return whole.chunk(group.size(), dim)[group.rank()]


def joined(part: Tensor, dim: int, group: dist.ProcessGroup) -> Tensor:
    parts = [part.new_empty(part.shape) for _ in range(group.size())]
    dist.all_gather(parts, part.contiguous(), group=group)
    return torch.cat(parts, dim)


def _keep_outputs(linear: Any, group: dist.ProcessGroup, gathered: bool) -> None:
    for name, parameter in list(linear.named_parameters()):
        _replace(linear, name, share(parameter, 0, group))
    if gathered:
        linear.register_forward_hook(lambda _module, _args, output: joined(output, -1, group))
    else:
        mark_split(linear, group)


def _keep_inputs(linear: Any, group: dist.ProcessGroup, given_whole: bool) -> None:
    _replace(linear, "weight", share(linear.weight, 1, group))
    if group.rank():
        linear.bias = None  # the sum over ranks must hold it once
    if given_whole:
        linear.register_forward_pre_hook(lambda _module, args: share(args[0], -1, group))
    linear.register_forward_hook(lambda _module, _args, output: _summed(output, group))


def _is_experts(module: nn.Module) -> bool:
    """With their weights stacked, and nothing between an expert and the sum."""
    stacked = {name for name, weight in module.named_parameters(recurse=False) if weight.dim() == 3}
    plain = stacked in ({"gate_up_proj", "down_proj"}, {"up_proj", "down_proj"})
    return plain and not getattr(module, "has_post_expert_norm", False)


def _summed(part: Tensor, group: dist.ProcessGroup) -> Tensor:
    total = part.contiguous()
    dist.all_reduce(total, group=group)
    return total


def _replace(module: nn.Module, name: str, value: Tensor) -> None:
    # A copy, since a view would keep the whole matrix alive.
    setattr(module, name, nn.Parameter(value.clone(memory_format=torch.contiguous_format), requires_grad=False))
