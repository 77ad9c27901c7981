"""Giving every rank the weights that the first one made."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fms_fsdp.mesh import World


def broadcast_weights(module: nn.Module, world: World, held: Sequence[Tensor] = ()) -> None:
    """The other ranks' `module` may be on the meta device. A weight that is one of the tensors which every rank has
    `held` already stays a view of it, and is not sent."""
    weights = module.state_dict()
    layout = {name: (_index(tensor, held), tensor.dtype) for name, tensor in weights.items()} if world.leader else {}
    for name, (index, dtype) in world.from_leader(layout).items():
        if index is not None:
            weights[name] = held[index].detach()
            continue
        blank = weights[name]
        weights[name] = (
            blank.contiguous() if world.leader else torch.empty(blank.shape, dtype=dtype, device=world.device)
        )
        dist.broadcast(weights[name], src=0)
    module.load_state_dict(weights, assign=True)


def _index(tensor: Tensor, held: Sequence[Tensor]) -> int | None:
    return next((index for index, other in enumerate(held) if tensor.is_set_to(other)), None)
