"""The ranks of a job: their device, their process group and the small collectives they agree by."""

import os
import re
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from fms_fsdp.backends import backend_of
from fms_fsdp.backends.devices import pick_device
from fms_fsdp.errors import UserError

T = TypeVar("T")
DTYPES = {"fp32": torch.float32, "tf32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# The ranks wait on the host for each other's downloads and evaluations, which can take any time. A rank that has died
# is noticed at once, by its closed connection. Collectives on the device keep torch's own limit.
HOST_TIMEOUT = timedelta(days=7)
# gloo raises a plain RuntimeError for this.
LOST_PEER = re.compile("Connection (closed|reset) by peer|Broken pipe")


@dataclass(frozen=True)
class World:
    """This process's place in the job. The default is one process on the CPU."""

    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    rank: int = 0
    size: int = 1
    ranks_per_node: int = 1
    node: str = field(default_factory=socket.gethostname)
    # Host-side agreement runs on gloo, so that it never waits on a GPU stream.
    control: dist.ProcessGroup | None = None

    @property
    def leader(self) -> bool:
        return self.rank == 0

    def mesh(self, **sizes: int) -> DeviceMesh:
        return init_device_mesh(self.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.control)
        return values

    def from_leader(self, value: T) -> T:
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, group=self.control, group_src=0)
        return values[0]

    def on_leader(self, action: Callable[[], T]) -> T:
        """The leader's result on every rank, or its refusal, so that no rank is left waiting."""
        result: Any = None
        try:
            result = action() if self.leader else None
        except UserError as error:
            result = error
        result = self.from_leader(result)
        if isinstance(result, UserError):
            raise result
        return result

    def barrier(self) -> None:
        if self.size > 1:
            dist.barrier(group=self.control)

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        """The sum over ranks, on the host."""
        total = values.detach().to("cpu", copy=True)
        if self.size > 1:
            dist.all_reduce(total, group=self.control)
        return total

    def any(self, flag: bool) -> bool:
        return bool(self.sum(torch.tensor(int(flag))))


def _choose_interface(store: dist.Store, rank: int, size: int) -> None:
    """Have gloo use the network interface on which the nodes reach the first one.

    By itself it binds to the hostname's address, which on many systems is a loopback one. For the same reason the
    first node must be told its own address by another.
    """
    if rank == size - 1:
        store.set("first node", str(socket.getaddrinfo(os.environ["MASTER_ADDR"], None)[0][4][0]))
    first = store.get("first node").decode()
    with socket.socket(socket.AF_INET6 if ":" in first else socket.AF_INET, socket.SOCK_DGRAM) as route:
        route.connect((first, 1))  # sends nothing
        own = route.getsockname()[0]
    for name, addresses in psutil.net_if_addrs().items():
        if own in {entry.address for entry in addresses}:
            os.environ["GLOO_SOCKET_IFNAME"] = name


def host_group() -> dist.ProcessGroup:
    """All ranks call this together."""
    return dist.new_group(backend="gloo", timeout=HOST_TIMEOUT)


def _fresh_keys(store: dist.Store, rank: int, size: int) -> dist.Store:
    """A part of the store that no earlier attempt has used.

    torchrun keeps its store through restarts, where a rank would find a dead peer's address and wait on it. Its count
    of restarts can differ between nodes, so the leader numbers the attempts, and opens one once every rank asks for it.
    """
    store = dist.PrefixStore(f"attempts on {size}", store)
    if rank == 0:
        attempt = store.add("latest", 1)
        store.wait([f"{attempt}/asked by {other}" for other in range(1, size)])
        store.set(f"{attempt}/open", "")
    else:
        attempt, deadline = 0, time.monotonic() + HOST_TIMEOUT.total_seconds()
        while not store.check([f"{attempt}/open"]):
            latest = store.add("latest", 0)
            if store.add(f"{latest}/asked by {rank}", 1) == 1:  # otherwise by a predecessor, or by us already
                attempt = latest
            if time.monotonic() > deadline:
                raise UserError("The first rank has not joined the job. Look for its error in the first node's log.")
            time.sleep(0.05)
    return dist.PrefixStore(str(attempt), store)


@contextmanager
def join_world(device_name: str = "auto") -> Iterator[World]:
    """Join the ranks that torchrun started, or stand alone."""
    device = pick_device(device_name)
    size = int(os.environ.get("WORLD_SIZE", 1))
    if size == 1:
        yield World(device)
        return
    owner, per_node = not dist.is_initialized(), int(os.environ.get("LOCAL_WORLD_SIZE", size))
    if owner:
        store, rank, _ = next(dist.rendezvous("env://", timeout=HOST_TIMEOUT))
        store = _fresh_keys(store, rank, size)
        if per_node < size and "GLOO_SOCKET_IFNAME" not in os.environ:
            _choose_interface(store, rank, size)
        dist.init_process_group(backend_of(device).collectives, store=store, rank=rank, world_size=size)
    world = World(device, dist.get_rank(), size, per_node, control=host_group())
    try:
        yield world
        world.barrier()
    except RuntimeError as error:
        if not isinstance(error, dist.DistNetworkError) and not LOST_PEER.search(str(error)):
            raise
        raise UserError("Another rank has ended or cannot be reached. Its own error gives the cause.") from None
    # Not in a `finally`: a failing rank must exit at once, and tearing down waits for the others.
    if owner:
        dist.destroy_process_group()
