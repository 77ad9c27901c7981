"""Between a tensor that may be spread over ranks and the whole of it."""

from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor


def whole(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, DTensor):
        return tensor
    spread = any(size > 1 and not p.is_replicate() for size, p in zip(tensor.device_mesh.shape, tensor.placements))
    return tensor.full_tensor() if spread else tensor.to_local()  # a gather would copy even what is whole already


def laid_like(like: Tensor, tensor: Tensor) -> Tensor:
    tensor = tensor.to(like.device, copy=True)
    if isinstance(like, DTensor):
        return distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None)
    return tensor
