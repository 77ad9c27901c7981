"""What a CUDA graph is to a GPU: a pass is recorded once, on fixed memory, and replayed with no Python in between.

Any model's own code can be recorded. The operations that we have kernels for become one list of calls in C, and the
others are replayed through torch.
"""

import weakref
from array import array
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fms_fsdp.backends.x86 import library
from fms_fsdp.backends.x86.elementwise import calls_for
from fms_fsdp.isolation import Uncopyable

T = TypeVar("T")
aten = torch.ops.aten
ALLOCATIONS = aten.new_empty, aten.empty, aten.empty_like


class Unrecordable(RuntimeError):
    """What the pass does next depends on a tensor's values."""


class Recording(TorchDispatchMode, Uncopyable):
    def __init__(self) -> None:
        super().__init__()
        self._steps: list[Callable[[], Any]] = []
        self._calls: list[int] = []  # of kernels, since the last step
        self._held: list[Tensor] = []  # whose addresses are among the calls
        self._buffers: dict[int, Tensor] = {}  # by address
        self._free: dict[int, list[Tensor]] = defaultdict(list)  # by size

    def record(self, work: Callable[[], T]) -> T:
        """A replay reads the same input tensors, and writes to the same results."""
        earlier = library.listener.set(self._add_call)
        try:
            with self:
                return work()
        finally:
            library.listener.reset(earlier)
            self._end_calls()

    def replay(self) -> None:
        for step in self._steps:
            step()

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operation._can_decompose():
            with self:
                return operation.decompose(*args, **kwargs)
        if operation.is_view or operation is aten._unsafe_view.default:
            return operation(*args, **kwargs)
        if _reads_values(operation, args):
            raise Unrecordable(f"{operation} reads a tensor's values")
        result, in_place = operation(*args, **kwargs), operation._schema.is_mutable
        if not in_place:
            result = self._pooled(result) if type(result) is Tensor else tree_map_only(Tensor, self._pooled, result)
        if operation.overloadpacket in ALLOCATIONS:
            return result
        if calls := calls_for(operation, args, kwargs, result):
            for call in calls:
                self._add_call(*call)
        else:
            self._end_calls()
            args, kwargs, places = tree_map_only(Tensor, self._lasting, (args, kwargs, () if in_place else result))
            self._steps.append(partial(_through_torch, operation, args, kwargs, tree_leaves(places)))
        return result

    def _add_call(self, kernel: str, *arguments: library.Argument) -> None:
        self._held += [x for x in arguments if isinstance(x, Tensor) and _address(x) not in self._buffers]
        self._calls += library.encoded(kernel, *arguments)

    def _end_calls(self) -> None:
        if self._calls:
            self._steps.append(partial(library.run, "replay", array("q", [*self._calls, 0])))
            self._calls = []

    def _pooled(self, tensor: Tensor) -> Tensor:
        """A copy, in a buffer that is used again once the copy and its views are gone. So a pass stays in the cache."""
        if not (size := tensor.untyped_storage().nbytes()):
            return tensor
        free = self._free[size]
        buffer = free.pop() if free else torch.empty(size, dtype=torch.uint8, device="cpu")
        self._buffers[buffer.data_ptr()] = buffer
        lease = buffer.numpy()
        weakref.finalize(lease, free.append, buffer)
        return _laid_like(torch.from_numpy(lease), tensor).copy_(tensor)

    def _lasting(self, tensor: Tensor) -> Tensor:
        """The same memory, without holding on to its lease."""
        buffer = None if tensor.is_mkldnn else self._buffers.get(_address(tensor))
        return tensor if buffer is None else _laid_like(buffer, tensor)


def _reads_values(operation: Any, args: Any) -> bool:
    if operation is aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(operation.tags)


def _through_torch(operation: Any, args: Any, kwargs: Any, places: list[Any]) -> None:
    result = operation(*args, **kwargs)
    for place, values in zip(places, result if isinstance(result, tuple | list) else [result]):
        if isinstance(place, Tensor):
            place.copy_(values)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _laid_like(buffer: Tensor, tensor: Tensor) -> Tensor:
    return buffer.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
