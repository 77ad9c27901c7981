"""Laying a frozen model over the ranks, a block at a time, so that no device ever holds all of it.

Only the blocks are divided. The embedding and the head stay whole, because every rank's learner reads them.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

from fms_fsdp.backends import backend_of
from fms_fsdp.base.loading.options import BaseOptions
from fms_fsdp.base.models.interface import Layout
from fms_fsdp.base.parallel.layout import mesh_shape
from fms_fsdp.mesh import World


def distribute(
    model: nn.Module,
    decoder: nn.Module,
    blocks: Sequence[Any],
    split: Callable[[nn.Module, dist.ProcessGroup], None],
    options: BaseOptions,
    world: World,
) -> Layout:
    """Put `model` on the devices. `decoder` is the part that passes call, and `split` is its tensor parallelism.

    With `low_cpu_fsdp` only the leader's model holds weights; the others are on the meta device.
    """
    model.eval().requires_grad_(False)
    copies, sharing = mesh_shape(options, world.size, world.ranks_per_node)
    tensor_parallel = sharing > 1 and options.sharding_strategy == "tp"
    fully_sharded = sharing > 1 and not tensor_parallel
    if tensor_parallel:
        group = world.mesh(dp=copies, tp=sharing).get_group("tp")
    if fully_sharded:
        pinned = backend_of(world.device).has_own_memory
        settings: dict[str, Any] = {
            "mesh": world.mesh(replicate=copies, shard=sharing),
            "offload_policy": CPUOffloadPolicy(pin_memory=pinned) if options.cpu_offload else OffloadPolicy(),
            "reshard_after_forward": True,
        }

    in_blocks = {tensor for block in blocks for tensor in _tensors(block)}
    _place([tensor for tensor in _tensors(model) if tensor not in in_blocks], options, world)
    for block in blocks:
        _place(_tensors(block), options, world)
        if tensor_parallel:
            split(block, group)
        if fully_sharded:
            fully_shard(block, **settings)
        elif options.cpu_offload:
            _offload(block, world.device)
    if fully_sharded:
        # A root with no weights of its own, through which the blocks share their streams.
        whole = set(decoder.parameters()) - {parameter for block in blocks for parameter in block.parameters()}
        fully_shard(decoder, ignored_params=whole, **settings)
        for block, following in pairwise(blocks if options.forward_prefetch else ()):
            block.set_modules_to_forward_prefetch([following])
    return Layout(world, sharing > 1, tp_size=sharing if tensor_parallel else 1, offloaded=options.cpu_offload)


def _tensors(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


def _place(tensors: list[Tensor], options: BaseOptions, world: World) -> None:
    """Bring tensors to the device as the same objects, which keeps tied weights tied."""
    if not options.low_cpu_fsdp or world.size == 1:
        for tensor in tensors:
            tensor.data = tensor.data.to(world.device)
        return
    # Loading keeps some modules in float32, which a model on the meta device does not show.
    for tensor, dtype in zip(tensors, world.from_leader([tensor.dtype for tensor in tensors]), strict=True):
        value = torch.empty(tensor.shape, dtype=dtype, device=world.device)
        if world.leader:
            value.copy_(tensor)
        dist.broadcast(value, src=0)
        value = value.detach()  # the finished broadcast may still refer to it, which would forbid the swap
        torch.utils.swap_tensors(tensor, nn.Parameter(value, False) if isinstance(tensor, nn.Parameter) else value)


def _offload(block: nn.Module, device: torch.device) -> None:
    """Keep a block's weights on the host, but for the time that it runs."""
    on_host = {parameter: parameter.data.cpu() for parameter in block.parameters()}

    def move(to: torch.device | str) -> None:
        for parameter, weight in on_host.items():
            parameter.data = weight.to(to)

    move("cpu")
    block.register_forward_pre_hook(lambda *_: move(device))
    block.register_forward_hook(lambda *_: move("cpu"))
