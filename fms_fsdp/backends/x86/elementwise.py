"""torch's small operations as calls of the kernels in elementwise.c."""

from typing import Any

import torch
from torch import Tensor

from fms_fsdp.backends.x86.library import DTYPES, Argument, constant

aten = torch.ops.aten
Call = tuple[str, *tuple[Argument, ...]]
DIMENSIONS = 4
COPIES = aten.clone.default, aten._to_copy.default
UNARY = {aten.rsqrt.default: "rsqrt", aten.silu.default: "silu", aten.gelu.default: "gelu"}
BINARY = {aten.add.Tensor: "add", aten.add_.Tensor: "add", aten.mul.Tensor: "mul", aten.div.Tensor: "divide"}
BINARY |= {aten.add.Scalar: "add", aten.add_.Scalar: "add"}


def calls_for(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> list[Call] | None:
    """Those that write the operation's `result`. None if it is not one of ours."""
    if not (isinstance(result, Tensor) and _suits(result)):
        return None
    if operation is aten.cat.default and all(map(_suits, args[0])):
        dim = args[1] if len(args) > 1 else 0
        places = result.split([part.shape[dim] for part in args[0]], dim)
        return [_elementwise("copy", place, part, part) for place, part in zip(places, args[0])]
    if not (args and isinstance(first := args[0], Tensor) and _suits(first)):
        return None
    if operation in COPIES or (operation in UNARY and not kwargs):
        return [_elementwise(UNARY.get(operation, "copy"), result, first, first)]
    if operation is aten.neg.default:
        return [_elementwise("mul", result, first, constant(-1))]
    if operation is aten.pow.Tensor_Scalar and args[1] == 2:
        return [_elementwise("mul", result, first, first)]
    if operation in BINARY and len(args) == 2 and not kwargs:
        second = args[1] if isinstance(args[1], Tensor) else constant(args[1])
        return [_elementwise(BINARY[operation], result, first, second)] if _suits(second) else None
    if operation is aten.mean.dim and args[1:] in (([-1], True), ([first.ndim - 1], True)) and first.stride(-1):
        return [_call("mean", [result.expand_as(first), first, first])]
    if operation is aten.index_copy_.default and _suits(args[3]):
        return _scatter(*args)
    return None


def _scatter(result: Tensor, dim: int, index: Tensor, source: Tensor) -> list[Call] | None:
    """The kernel takes a list of whole lines, along the dimension before the last."""
    if not (index.dtype == torch.long and index.ndim == 1 and index.is_contiguous() and 0 <= dim < result.ndim - 1):
        return None
    result, source = result.movedim(dim, -2), source.movedim(dim, -2)
    return [(*_call("scatter", [result, source, source]), index, result.shape[-2])]


def _suits(tensor: Tensor) -> bool:
    plain = tensor.dtype in DTYPES and tensor.layout == torch.strided
    return plain and tensor.ndim <= DIMENSIONS and tensor.numel() > 0


def _elementwise(kernel: str, result: Tensor, *operands: Tensor) -> Call:
    """Without dimensions of one, so that the last is long enough for vectors."""
    return _call(kernel, [tensor.expand_as(result).squeeze() for tensor in (result, *operands)])


def _call(kernel: str, tensors: list[Tensor]) -> Call:
    padding = DIMENSIONS - tensors[-1].ndim
    arguments: list[Argument] = [*[1] * padding, *tensors[-1].shape]
    for tensor in tensors:
        arguments += [tensor, tensor.element_size(), *[0] * padding, *tensor.stride()]
    return kernel, *arguments
