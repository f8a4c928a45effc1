"""Where each tensor would be, what may be done with it there, and what that costs."""

import sys
import threading
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import wraps

import torch
import torch._dynamo  # It lists torch's functions as it is imported, and must list the real ones.
import torch.utils._device
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

CUDA, Base = torch.device("cuda", 0), torch._C.TensorBase
GPU, HOST, OPEN = "GPU", "host", "open"
"""The last is for what torch makes for itself, "on the same device" as some tensor. Its first use decides."""

FACTORIES = ["arange", "as_tensor", "eye", "linspace", "rand", "randint", "randn", "randperm", "tensor"]
FACTORIES += [kind + like for kind in ("empty", "full", "ones", "zeros") for like in ("", "_like")]
WAITING = {"_local_scalar_dense", "_unique2", "bincount", "equal", "masked_select", "nonzero", "unique_dim"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
NO_KERNEL = {"_unsafe_view", "empty", "empty_like", "empty_strided", "lift_fresh", "new_empty", "resize_", "set_"}


@dataclass
class Counts:
    kernels: Counter = field(default_factory=Counter)
    waits: Counter = field(default_factory=Counter)
    """By the line of code that waited."""
    collectives: Counter = field(default_factory=Counter)


class State:
    counts = Counts()
    allocated = peak = compilations = 0
    forbids_waits = False
    recording = None
    """The launches of a graph that is being captured."""


_thread = threading.local()


@contextmanager
def counting():
    State.counts = Counts()
    try:
        yield State.counts
    finally:
        State.counts = Counts()


class Allocation:
    def __init__(self, size):
        self.size = 0
        self.resize(size)

    def resize(self, size, state=State):
        state.allocated, self.size = state.allocated + size - self.size, size
        state.peak = max(state.peak, state.allocated)

    def __del__(self):
        self.resize(0)


def place(tensor):
    return vars(tensor.untyped_storage()).get("place", HOST)


def put(tensor, where):
    storage = tensor.untyped_storage()
    if not tensor.is_meta and vars(storage).get("place") != where:
        storage.place, storage.allocation = where, Allocation(storage.nbytes()) if where == GPU else None
    return tensor


def tensors_in(*values):
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


def from_torch(depth=2):
    """torch's own Python goes on seeing the CPU that it computes on."""
    module = sys._getframe(depth).f_globals.get("__name__", "")
    return getattr(_thread, "inside", False) or module.partition(".")[0] == "torch"


@contextmanager
def inside_kernel():
    """Nothing in here is checked or counted."""
    before, _thread.inside = getattr(_thread, "inside", False), True
    try:
        with _disable_current_modes():
            yield
    finally:
        _thread.inside = before


def on_gpu(tensor):
    return not getattr(_thread, "inside", False) and place(tensor) == GPU


def wait(why):
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("torch", __package__)):
        frame = frame.f_back
    where = f"{why} in {frame.f_globals.get('__name__')}:{frame.f_lineno}"
    if State.forbids_waits or State.recording is not None:
        raise RuntimeError(f"The host waits for the GPU, by {where}")
    State.counts.waits[where] += 1


def launch(name, function, *arguments, **options):
    """Runs a function as one kernel on the GPU."""
    inputs = tensors_in(arguments, options)
    if name not in INDEXING | {"copy_"} and any(place(each) == HOST and each.dim() for each in inputs):
        raise RuntimeError(f"{name} got two devices: {[(place(each), tuple(each.shape)) for each in inputs]}")
    with inside_kernel():
        result = function(*arguments, **options)
        if State.recording is not None:
            State.recording(function, arguments, options, result)
    State.counts.kernels[name] += 1
    _settle(result, inputs, GPU)
    return result


def _settle(result, inputs, where):
    known = {each.untyped_storage()._cdata for each in inputs}
    for each in tensors_in(result):
        if each.untyped_storage()._cdata not in known or place(each) == OPEN:
            put(each, where)


STAND_INS = {}
"""Functions in the place of operators that a CPU lacks, or computes otherwise."""


class Watch(TorchDispatchMode):
    def __torch_dispatch__(self, operator, _types, arguments=(), options=None):
        name, options = operator.overloadpacket.__name__, options or {}
        inputs = tensors_in(arguments, options)
        places = {place(each) for each in inputs}
        if operator.namespace == "c10d":
            if HOST in places:
                raise RuntimeError(f"NCCL got a host tensor in {name}")
            State.counts.collectives[name] += 1
            return operator(*arguments, **options)
        if GPU in places and _waits(name, arguments, options):
            wait(name)
        if GPU in places and not operator.is_view and name not in NO_KERNEL | {"_local_scalar_dense"}:
            return launch(name, STAND_INS.get(operator, operator), *arguments, **options)
        result = operator(*arguments, **options)
        decided = any(place(each) == HOST and each.dim() for each in inputs) or places == {HOST}
        _settle(result, inputs, GPU if GPU in places else HOST if decided else OPEN)
        return result


def _waits(name, arguments, options):
    if name == "copy_":
        return (
            HOST in map(place, arguments[:2])
            and arguments[1].dim() + (place(arguments[0]) == HOST)
            and not any(arguments[2:])
        )
    if name in INDEXING:
        if place(arguments[0]) == HOST or any(place(each) == HOST and each.dim() for each in tensors_in(arguments[2:])):
            raise RuntimeError(f"{name} got two devices")
        indices = tensors_in(arguments[1])
        fills = name != "index" and arguments[2].numel() == 1 and len(indices) == 1  # torch makes it a masked_fill.
        return any(place(each) == HOST or (each.dtype == torch.bool and not fills) for each in indices)
    if name == "_grouped_mm":
        return arguments[0].dtype != torch.bfloat16
    return name in WAITING or (name == "repeat_interleave" and options.get("output_size") is None)


def _is_cuda(device):
    return isinstance(device, int) or (device is not None and torch.device(device).type == "cuda")


def _factory(real, *, follows_first=False):
    @wraps(real)
    def make(*arguments, device=None, pin_memory=False, **options):
        to_gpu = _is_cuda(device) or (follows_first and device is None and on_gpu(arguments[0]))
        given = {} if device is None else {"device": "cpu" if to_gpu else device}
        result = real(*arguments, **options, **given)
        if real.__name__ == "as_tensor" and isinstance(arguments[0], torch.Tensor):
            return result if device is None or from_torch() else _moved(result, GPU if to_gpu else HOST)
        if to_gpu and real.__name__.endswith("tensor"):
            wait("a copy from the host")
        if follows_first and device is None and not to_gpu:
            return result
        return put(result, GPU if to_gpu else OPEN if given and from_torch() else HOST)

    return make


def _moved(tensor, where, non_blocking=False):
    if place(tensor) in (where, OPEN):
        return put(tensor, where)
    if not non_blocking or State.recording is not None:
        wait(f"a copy to the {where}")
    with inside_kernel():
        return put(tensor.clone(), where)


def _to(tensor, *arguments, copy=False, **options):
    arguments = [CUDA if type(each) is int else each for each in arguments]
    options = {name: CUDA if type(each) is int else each for name, each in options.items()}
    device, dtype, non_blocking, layout = torch._C._nn._parse_to(*arguments, **options)
    if tensor.is_meta or (device is not None and device.type == "meta"):
        return Base.to(tensor, *arguments, copy=copy, **options)
    if arguments and isinstance(arguments[0], torch.Tensor):
        where = place(arguments[0])
    else:
        where = GPU if _is_cuda(device) else OPEN if device is None or from_torch() else HOST
    moves = where not in (OPEN, place(tensor))
    form = {"memory_format": layout} if layout else {}
    result = Base.to(tensor, dtype or tensor.dtype, copy=copy and (not moves or place(tensor) == OPEN), **form)
    return _moved(result, where, non_blocking) if moves else result


def _numpy(tensor, **options):
    if on_gpu(tensor):
        raise TypeError("can't convert cuda:0 device type tensor to numpy")
    return Base.numpy(tensor, **options)


def _tolist(tensor):
    if on_gpu(tensor):
        wait("tolist")
    with inside_kernel():
        return Base.tolist(tensor)


def _pinned(tensor):
    if on_gpu(tensor):
        raise RuntimeError("only dense CPU tensors can be pinned")
    return tensor.clone()


def _type(tensor, *arguments, **options):
    result = Base.type(tensor, *arguments, **options)
    return result.replace("torch.", "torch.cuda.") if isinstance(result, str) and _shown(tensor) else result


def _shown(tensor):
    return not from_torch(3) and place(tensor) == GPU


def _resize(storage, size):
    if allocation := vars(storage).get("allocation"):
        allocation.resize(size)
    return torch._C.StorageBase.resize_(storage, size)


def install():
    torch.utils._device._device_constructors()  # The same goes for `with torch.device(...)`.
    for name in FACTORIES:
        setattr(torch, name, _factory(getattr(torch, name), follows_first=name.endswith("_like")))
    tensor = torch.Tensor
    for name in ("new_empty", "new_full", "new_ones", "new_tensor", "new_zeros"):
        setattr(tensor, name, _factory(getattr(Base, name), follows_first=True))
    tensor.device = property(lambda self: CUDA if _shown(self) else Base.device.__get__(self))
    tensor.is_cuda = property(lambda self: _shown(self))
    tensor.is_cpu = property(lambda self: not _shown(self) and Base.is_cpu.__get__(self))
    tensor.to, tensor.numpy, tensor.tolist, tensor.type, tensor.pin_memory = _to, _numpy, _tolist, _type, _pinned
    tensor.cuda, tensor.cpu = lambda self, *_, **__: _moved(self, GPU), lambda self: _moved(self, HOST)
    torch.UntypedStorage.resize_ = _resize

    start = threading.Thread._bootstrap_inner  # A dispatch mode holds for one thread.

    def start_watched(thread):
        with Watch():
            start(thread)

    threading.Thread._bootstrap_inner = start_watched
    Watch().__enter__()
