"""The pretend GPU's memory, for models too large to run.

Whatever touches a large tensor of the device runs on meta tensors, which gives the shapes of its results and costs no
arithmetic. The results are allocated and never written, so the system lends them no pages. Small tensors, among them
the indices that steer a run, are computed as usual. Kernels' own workspaces and fragmentation are not seen.
"""

import weakref

import pretend_cuda
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

LARGE = 2**14
_sizes, _results = {}, {}
_bytes = {"now": 0, "peak": 0}


def install():
    """After `pretend_cuda.install`."""
    mark, resize = pretend_cuda.mark, torch.UntypedStorage.resize_

    def marking(tensor, where):
        if where == pretend_cuda.GPU and (stored := pretend_cuda.storage(tensor)) is not None:
            if id(stored) not in _sizes:
                weakref.finalize(stored, _free, id(stored))
            _count(id(stored), stored.nbytes())
        return mark(tensor, where)

    def resizing(stored, size):  # which is how FSDP frees gathered weights
        if id(stored) in _sizes:
            _count(id(stored), size)
        return resize(stored, size)

    pretend_cuda.mark, pretend_cuda.compute, torch.UntypedStorage.resize_ = marking, _compute, resizing
    torch.cuda.max_memory_allocated = lambda *_: _bytes["peak"]
    torch.cuda.memory_allocated = torch.cuda.memory_reserved = lambda *_: _bytes["now"]
    torch.cuda.reset_peak_memory_stats = lambda *_: _bytes.update(peak=_bytes["now"])
    torch.cuda.mem_get_info = lambda *_: (pretend_cuda.MEMORY - _bytes["now"], pretend_cuda.MEMORY)


def _count(key, size):
    _bytes["now"] += size - _sizes.get(key, 0)
    _bytes["peak"], _sizes[key] = max(_bytes.values()), size


def _free(key):
    _bytes["now"] -= _sizes.pop(key)


def _is_large(value):
    return isinstance(value, Tensor) and value.is_floating_point() and value.numel() > LARGE


def _compute(function, args, kwargs, compute=pretend_cuda.compute):
    leaves, layout = tree_flatten((args, kwargs))
    tensors, name = [leaf for leaf in leaves if isinstance(leaf, Tensor)], function._schema.name
    makes_large = name in ("aten::zeros", "aten::new_zeros") and torch.Size(args[name != "aten::zeros"]).numel() > 2**22
    on_meta = kwargs.get("device") == torch.device("meta") or any(tensor.is_meta for tensor in tensors)
    if on_meta or not (makes_large or any(map(_is_large, tensors))) or torch.Tag.inplace_view in function.tags:
        return compute(function, args, kwargs)
    if function._schema.is_mutable and name.endswith("_"):
        return args[0] if function._schema.returns else None
    if function._schema.is_mutable and "out" in kwargs:
        return kwargs["out"] if function._schema.returns else None
    if name == "aten::is_set_to" or (function.is_view and name != "aten::to"):
        return function(*args, **kwargs)

    key = function, layout, *((x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else x for x in leaves)
    if key not in _results:
        metas = tree_map_only(Tensor, lambda x: _allocate(x, "meta"), (args, kwargs))
        metas = tree_map_only(torch.device, lambda _: torch.device("meta"), metas)
        result = function(*metas[0], **metas[1])
        given = {x.untyped_storage() for x in tree_leaves(metas) if isinstance(x, Tensor)}
        aliases = any(isinstance(x, Tensor) and x.untyped_storage() in given for x in tree_leaves(result))
        _results[key] = None if aliases else result
    if _results[key] is None:
        return function(*args, **kwargs)
    return tree_map_only(Tensor, lambda x: _allocate(x, "cpu"), _results[key])


def _allocate(like, device):
    tensor = torch.ops.aten.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)
    return tensor if device == "meta" or _is_large(tensor) else tensor.fill_(tensor.is_floating_point())
