"""Moving weights between ranks: gathering, sharding and broadcasting them."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from fms_fsdp.mesh import World


def whole(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, DTensor):
        return tensor
    spread = any(size > 1 and not p.is_replicate() for size, p in zip(tensor.device_mesh.shape, tensor.placements))
    return tensor.full_tensor() if spread else tensor.to_local()  # a gather would copy even what is whole already


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def laid_like(like: Tensor, tensor: Tensor) -> Tensor:
    tensor = tensor.to(like.device, copy=True)
    if isinstance(like, DTensor):
        return distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None)
    return tensor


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
