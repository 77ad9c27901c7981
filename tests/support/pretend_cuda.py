"""A pretend CUDA device on a CPU build of torch. `install` changes the whole process, so use it through `on_gpu`.

Every tensor really lives on the CPU, so values, autograd, gloo and FSDP2 all work. Each storage is marked as the GPU's
or the host's, and Python sees `cuda:N` as the device of the former. A dispatch mode then refuses the mixtures that CUDA
refuses, and counts what would make the host wait for the device. A storage made inside C++ has no mark and fits either.

It cannot see NCCL, streams, pinned memory, memory use, the choice of kernels or CUDA's own autocast lists.
"""

import contextlib
import os
import sys
import threading
import time
from collections import Counter
from types import SimpleNamespace

import pretend_flash
import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

GPU, HOST = "gpu", "host"
CPU = torch.device("cpu")
MEMORY = 80 * 10**9
Unpatched = torch._C.TensorBase
real_device = Unpatched.device.__get__

waits = Counter()  # by the product's source line, and the cause
_thread = threading.local()
_settings = {"sync debug mode": "default"}

INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
COPYING = {"copy_", "_foreach_copy_"}
# The host needs the values of these, or the size of their result.
READING = {"_local_scalar_dense", "item", "is_nonzero", "equal", "nonzero", "nonzero_numpy", "masked_select"}
READING |= {"unique_consecutive", "_unique2", "bincount", "_linalg_check_errors"}
FACTORIES = "empty", "zeros", "ones", "full", "arange", "eye", "linspace", "empty_strided", "from_numpy"
FACTORIES += "rand", "randn", "randint", "randperm"


def cuda():
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))


def storage(tensor):
    tensor = getattr(tensor, "_local_tensor", tensor)  # of a DTensor
    tensor = getattr(tensor, "elem", tensor)  # of a collective's result
    plain = type(tensor) in (Tensor, torch.nn.Parameter) and real_device(tensor).type == "cpu"
    return Unpatched.untyped_storage(tensor) if plain and not Unpatched.is_mkldnn.__get__(tensor) else None


def place(tensor):
    return getattr(storage(tensor), "place", None)


def mark(tensor, where):
    if where and (stored := storage(tensor)) is not None:
        stored.place = where
    return tensor


def place_of_device(device):
    if device is None or isinstance(device, int):
        return None if device is None else GPU
    return {"cuda": GPU, "cpu": HOST}.get(torch.device(device).type, "other")


def source_line():
    """The product's innermost line on the stack."""
    frame = sys._getframe(1)
    while frame and not any(f"/{package}/" in frame.f_code.co_filename for package in ("fms_fsdp", "speculator")):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else "outside the product"


def wait(cause):
    if Graph.recording is not None or _settings["sync debug mode"] == "error":
        raise RuntimeError(f"called a synchronizing CUDA operation ({cause} at {source_line()})")
    waits[f"{source_line()} {cause}"] += 1


def refuse(what):
    raise RuntimeError(f"Expected all tensors to be on the same device (pretend CUDA): {what} at {source_line()}")


def is_host_array(value):
    """CUDA takes a host tensor of no dimensions as a number."""
    return isinstance(value, Tensor) and place(value) == HOST and value.dim() > 0


def check_indexing(name, target, indices, values=None, *_):
    if place(target) == HOST or is_host_array(values):
        refuse(name)
    for index in indices:
        if index is not None and (place(index) == HOST or index.dtype == torch.bool):
            wait("index")


def compute(function, args, kwargs):
    name = function._schema.name.partition("::")[2]
    if name == "histc":  # only CUDA's takes integers
        return function(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
    if function is torch.ops.aten.bmm.dtype:  # and only CUDA's sums into a wider type
        return args[0].to(args[2]) @ args[1].to(args[2])
    return pretend_flash.KERNELS.get(name, function)(*args, **kwargs)


class Graph:
    """As on CUDA, a replay runs the device's operations on the very tensors of the capture, and no Python."""

    recording = None

    def capture_begin(self, *args, **kwargs):
        Graph.recording = self.operations = []

    def capture_end(self):
        Graph.recording = None

    @staticmethod
    def call(function, args, kwargs):
        result = compute(function, args, kwargs)
        if Graph.recording is not None:
            Graph.recording.append((function, args, kwargs, tree_leaves(result)))
        return result

    def replay(self):
        with _disable_current_modes():
            for function, args, kwargs, results in self.operations:
                if all(isinstance(old, Tensor) and place(old) != HOST for old in results):
                    for old, new in zip(results, tree_leaves(compute(function, args, kwargs))):
                        if old.data_ptr() != new.data_ptr():
                            old.copy_(new)


class CudaRules(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if any(kind.__name__ in ("DTensor", "AsyncCollectiveTensor") for kind in types):
            return NotImplemented  # they come back here as plain tensors
        if place_of_device(kwargs.get("device")) == GPU:
            return mark(self.__torch_dispatch__(function, types, args, kwargs | {"device": CPU}), GPU)
        if getattr(_thread, "unchecked", False) or function.namespace not in ("aten", "torch_attn", "_c10d_functional"):
            return Graph.call(function, args, kwargs)

        name = function._schema.name.partition("::")[2]
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        places = set(map(place, tensors))
        on_gpu, host_arrays = GPU in places, any(map(is_host_array, tensors))
        result_place = GPU if on_gpu else HOST if host_arrays or places == {HOST} else None
        if name in COPYING:
            result_place = None
            if on_gpu and host_arrays and not (len(args) > 2 and args[2]):
                wait("copy")
        elif name in ("set_", "_has_compatible_shallow_copy_type"):
            result_place = None
        elif on_gpu and name in INDEXING:
            check_indexing(name, *args)
        elif on_gpu and (host_arrays or (function._schema.is_mutable and place(tensors[0]) == HOST)):
            refuse(name)
        if on_gpu and name in READING:
            wait(name)

        result = Graph.call(function, args, kwargs)
        for leaf in tree_leaves(result):
            if isinstance(leaf, Tensor) and place(leaf) is None:
                mark(leaf, result_place)
        return result


@contextlib.contextmanager
def unchecked():
    before, _thread.unchecked = getattr(_thread, "unchecked", False), True
    try:
        yield
    finally:
        _thread.unchecked = before


class Transfer(torch.autograd.Function):
    """A copy between the host and the device, whose gradient goes back the other way."""

    @staticmethod
    def forward(context, tensor, dtype, target, layout):
        context.back = tensor.dtype, HOST if target == GPU else GPU, {}
        return transfer(tensor, dtype, target, layout)

    @staticmethod
    def backward(context, gradient):
        return transfer(gradient, *context.back), None, None, None


def transfer(tensor, dtype, target, layout):
    with unchecked():
        return mark(Unpatched.to(tensor, CPU, dtype or tensor.dtype, copy=True, **layout), target)


def to(tensor, *args, copy=False, **kwargs):
    if args and isinstance(args[0], Tensor):
        args = args[0].device, args[0].dtype, *args[1:]
    if args and isinstance(args[0], int):
        args = cuda(), *args[1:]
    device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    target, layout = place_of_device(device), {"memory_format": memory_format} if memory_format else {}
    if target not in (GPU, HOST):
        return Unpatched.to(tensor, *args, copy=copy, **kwargs)
    if (place(tensor) == GPU) == (target == GPU) or storage(tensor) is None:
        return mark(Unpatched.to(tensor, CPU, dtype or tensor.dtype, copy=copy, **layout), target)
    if not non_blocking:
        wait(f"to {target}")
    differentiable = tensor.requires_grad and torch.is_grad_enabled()
    return (Transfer.apply if differentiable else transfer)(tensor, dtype, target, layout)


def default_device():
    """That of the innermost `with torch.device(...)`."""
    modes = torch.overrides._get_current_function_mode_stack()
    return next((mode.device for mode in reversed(modes) if isinstance(mode, torch.utils._device.DeviceContext)), None)


def factory(original, follows_input=False, uploads=False):
    """A function that makes tensors, taught to make them on the pretend device."""

    def make(*args, pin_memory=False, **kwargs):
        default = None if follows_input else default_device()
        target = place_of_device(kwargs.get("device") or default)
        if target == GPU:
            kwargs["device"] = CPU
            if kwargs.get("generator") is not None:
                refuse("a CPU generator")
        if uploads and args and isinstance(args[0], Tensor):
            return to(original(*args, **kwargs), cuda()) if target == GPU else original(*args, **kwargs)
        if uploads and target == GPU:
            wait("upload")
        if (follows_input or "out" in kwargs) and target is None:
            return original(*args, **kwargs)
        with unchecked():
            return mark(original(*args, **kwargs), target or HOST)

    return make


def numpy(tensor, **kwargs):
    if place(tensor) == GPU:
        refuse("numpy()")
    return Unpatched.numpy(tensor, **kwargs)


def tolist(tensor):
    if place(tensor) == GPU:
        wait("tolist")
    return Unpatched.tolist(tensor)


def deepcopy(tensor, memo, original=Tensor.__deepcopy__):
    where = place(tensor)
    try:
        return mark(original(mark(tensor, HOST), memo), where or HOST)
    finally:
        mark(tensor, where)


class StreamOrEvent:
    """Work is done as soon as it is asked for, so these have nothing to order."""

    def __init__(self, *args, **kwargs):
        self.record()

    def record(self, *args):
        self.time = time.perf_counter()

    def record_event(self, *args):
        return StreamOrEvent()

    def elapsed_time(self, end):
        return 1000 * (end.time - self.time)

    def query(self):
        return True

    wait_stream = wait_event = wait = synchronize = lambda *args, **kwargs: None


def install():
    # These look for CUDA as they are imported.
    import torch._dynamo
    import torch.distributed.fsdp
    import torch.distributed.tensor
    import torch.utils._device
    from transformers import AutoModelForCausalLM, GenerationMixin, LlamaForCausalLM  # noqa: F401

    torch.utils._device._device_constructors()  # cached, so that `with torch.device(...)` knows the originals
    _patch_tensors()
    _patch_cuda()
    # CUDA's autocast is played by the CPU's, and NCCL by gloo.
    autocast, start_group = torch.autocast.__init__, dist.init_process_group
    torch.autocast.__init__ = lambda self, device_type, *args, **kwargs: autocast(self, "cpu", *args, **kwargs)
    for name in "is_autocast_enabled", "get_autocast_dtype":
        setattr(torch, name, lambda device="cpu", original=getattr(torch, name): original("cpu"))  # noqa: B008
    dist.init_process_group = lambda backend, **kwargs: start_group("gloo", **kwargs)
    CudaRules().__enter__()


def _patch_tensors():
    for name in FACTORIES:
        setattr(torch, name, factory(getattr(torch, name)))
    for name in "tensor", "as_tensor":
        setattr(torch, name, factory(getattr(torch, name), uploads=True))
    for name in "empty", "zeros", "ones", "full":
        setattr(torch, f"{name}_like", factory(getattr(torch, f"{name}_like"), follows_input=True))
        setattr(Tensor, f"new_{name}", factory(getattr(Unpatched, f"new_{name}"), follows_input=True))
    Tensor.device = property(lambda tensor: cuda() if place(tensor) == GPU else real_device(tensor))
    Tensor.is_cuda = property(lambda tensor: place(tensor) == GPU)
    Tensor.is_cpu = property(lambda tensor: tensor.device.type == "cpu")
    Tensor.to, Tensor.numpy, Tensor.tolist, Tensor.__deepcopy__ = to, numpy, tolist, deepcopy
    Tensor.cpu = lambda tensor: to(tensor, CPU)
    Tensor.cuda = lambda tensor, *args: to(tensor, cuda())
    Tensor.pin_memory = lambda tensor, *args, **kwargs: tensor
    Tensor.is_pinned = lambda tensor: False


def _patch_cuda():
    answers = {
        "is_available": True,
        "is_initialized": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": 8,
        "current_device": cuda().index,
        "get_device_name": "Pretend H100",
        "get_device_capability": (9, 0),
        "get_device_properties": SimpleNamespace(major=9, minor=0, memory_clock_rate=2619000, memory_bus_width=5120),
        "mem_get_info": (MEMORY, MEMORY),
        "current_stream": StreamOrEvent(),
        "stream": contextlib.nullcontext(),
        **dict.fromkeys(["max_memory_allocated", "memory_allocated", "memory_reserved"], 0),
        **dict.fromkeys(["set_device", "manual_seed_all", "empty_cache", "graph_pool_handle"]),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *args, answer=answer, **kwargs: answer)
    torch.cuda.synchronize = lambda *args: wait("synchronize")
    torch.cuda.get_sync_debug_mode = lambda: _settings["sync debug mode"]
    torch.cuda.set_sync_debug_mode = lambda mode: _settings.update({"sync debug mode": mode})
    torch.cuda.CUDAGraph = Graph
    torch.cuda.Stream = torch.cuda.Event = torch.Event = StreamOrEvent
