"""`torch.cuda`, graphs, NCCL and handles between processes."""

import os
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from functools import wraps
from pathlib import Path
from types import SimpleNamespace

import psutil
import torch
import torch.distributed as dist
from torch.multiprocessing import reductions
from torch.utils._pytree import tree_map_only

from tests.pretend_gpu import FOLDER
from tests.pretend_gpu.placement import GPU, State, from_torch, inside_kernel, on_gpu, put, tensors_in, wait

NAME, TOTAL_BYTES = "NVIDIA H100 (pretend)", 81559 << 20


class Stream:
    """Or an event. All work is done when its call returns."""

    def __init__(self, *_, **__):
        pass

    record = wait = wait_event = wait_stream = __init__

    def synchronize(self):
        wait("synchronize")


class Graph:
    """A replay runs the recorded kernels on the recorded memory, and no Python between them."""

    def __init__(self):
        self._launches = []

    def record(self, function, *values):
        self._launches.append((function, *tree_map_only(torch.Tensor, torch.Tensor.detach, values)))

    def replay(self):
        State.counts.kernels["graph"] += 1
        with inside_kernel():
            for function, arguments, options, result in self._launches:
                for old, new in zip(tensors_in(result), tensors_in(function(*arguments, **options)), strict=True):
                    old.copy_(new)

    def pool(self):
        return 0, 1


@contextmanager
def _capturing(graph, **_):
    wait("a capture")
    State.recording = graph.record
    try:
        yield
    finally:
        State.recording = None


class Nccl:
    """It connects within its first collective."""

    Options = SimpleNamespace

    def __init__(self, store, rank, size, _options):
        self._members, self._group = (store, rank, size, timedelta(minutes=30)), None

    def broadcast(self, tensors, options):
        if not all(map(on_gpu, tensors)):
            raise RuntimeError("NCCL got a host tensor in broadcast")
        State.counts.collectives["broadcast"] += 1
        with inside_kernel():
            self._group = self._group or dist.ProcessGroupGloo(*self._members)
            return self._group.broadcast(tensors, options)

    def abort(self):
        self._group = None


def _unwatched(function):
    @wraps(function)
    def call(*arguments, **options):
        with inside_kernel():
            return function(*arguments, **options)

    return call


def _reduce_tensor(tensor, real=reductions.reduce_tensor):
    """The arguments are in the order of torch's, up to the device."""
    if not on_gpu(tensor):
        return real(tensor)
    torch.multiprocessing.set_sharing_strategy("file_system")
    with inside_kernel():
        handle = reductions.reduce_storage(tensor.untyped_storage())[1]
    form = tensor.size(), tensor.stride(), tensor.storage_offset(), torch.UntypedStorage, tensor.dtype
    return reductions.rebuild_cuda_tensor, (torch.Tensor, *form, "the sender's device", handle)


@wraps(reductions.rebuild_cuda_tensor)
def _rebuild_tensor(_class, size, stride, offset, _storage_class, dtype, device, handle):
    assert device == 0
    with inside_kernel():
        return put(
            torch.empty(0, dtype=dtype).set_(reductions.rebuild_storage_filename(*handle), offset, size, stride), GPU
        )


def _tell_others():
    Path(os.environ[FOLDER], f"{os.getpid()}.bytes").write_text(str(State.allocated))


def _memory(*_):
    _tell_others()
    files = (each for each in Path(os.environ[FOLDER]).glob("*.bytes") if psutil.pid_exists(int(each.stem)))
    return TOTAL_BYTES - sum(int(each.read_text() or 0) for each in files), TOTAL_BYTES


def _synchronize(*_):
    wait("synchronize")
    _tell_others()


def _nothing(*_, **__):
    pass


def install():
    no_state = lambda *_, **__: torch.empty(0, dtype=torch.uint8)  # noqa: E731
    properties = SimpleNamespace(name=NAME, major=9, minor=0, total_memory=TOTAL_BYTES, multi_processor_count=132)
    properties.memory_clock_rate, properties.memory_bus_width = 2619000, 5120
    vars(torch.cuda).update(
        dict.fromkeys(("check_error", "ipc_collect", "manual_seed", "set_device", "set_rng_state"), _nothing),
        is_available=lambda: not from_torch(),
        is_initialized=lambda: not from_torch(),
        is_current_stream_capturing=lambda: State.recording is not None,
        device_count=lambda: int(not from_torch()),
        current_device=lambda: 0,
        get_device_name=lambda *_: NAME,
        get_device_capability=lambda *_: (9, 0),
        get_device_properties=lambda *_: properties,
        get_rng_state=no_state,
        cudart=lambda: SimpleNamespace(cudaHostRegister=_nothing, cudaHostUnregister=_nothing),
        synchronize=_synchronize,
        set_sync_debug_mode=lambda mode: setattr(State, "forbids_waits", mode == "error"),
        empty_cache=_tell_others,
        mem_get_info=_memory,
        memory_allocated=lambda *_: State.allocated,
        max_memory_allocated=lambda *_: State.peak,
        reset_peak_memory_stats=lambda *_: setattr(State, "peak", State.allocated),
        Stream=Stream,
        Event=Stream,
        current_stream=Stream,
        stream=nullcontext,
        CUDAGraph=Graph,
        graph=_capturing,
    )
    torch.cuda.random.get_rng_state, torch.Event = no_state, Stream
    reductions.reduce_tensor, reductions.rebuild_cuda_tensor = _reduce_tensor, _rebuild_tensor

    start = dist.init_process_group
    dist.init_process_group = lambda _backend=None, **options: start("gloo", **options)
    dist.ProcessGroupNCCL = Nccl
    for name in ("all_gather_object", "barrier", "broadcast_object_list", "gather_object"):  # torch moves these itself.
        setattr(dist, name, _unwatched(getattr(dist, name)))
