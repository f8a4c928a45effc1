"""Hands a bucket to a server on the same device without a copy between the processes: CUDA IPC, or shared memory.

The form is SGLang's `flattened_bucket`: a base64 pickle of one flat tensor, by its handle, and of what lies where.
"""

import base64
import io
import math
import pickle
from collections.abc import Iterable, Iterator, Sequence
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing import reductions

from actors.weights.link import Bucket
from tandem.models.table import Shape, tensor_dtype

ALIGNMENT = 16
DEVICE_ARGUMENT = 6
"""Of torch's `rebuild_cuda_tensor`."""

REBUILDERS = ("rebuild_cuda_tensor", "rebuild_tensor", "rebuild_typed_storage", "rebuild_storage_filename")
ALLOWED = {
    *(("torch.multiprocessing.reductions", name) for name in REBUILDERS),
    *(("torch", name) for name in ("Tensor", "Size", "uint8", "float32", "bfloat16")),
    *(("torch.storage", name) for name in ("TypedStorage", "UntypedStorage")),
    ("types", "SimpleNamespace"),
}


class Stage:
    """One buffer that any of the buckets fits in."""

    def __init__(self, buckets: Sequence[Bucket], dtype: str) -> None:
        self._size = max(sum(_num_bytes(*each, dtype) for each in bucket.items()) for bucket in buckets)
        self._buffer: Tensor | None = None

    def fill(self, tensors: Iterable[tuple[str, Tensor]], devices: Sequence[int]) -> list[str]:
        """A handle may be opened once, so each taker gets its own."""
        entries, end = [], 0
        for name, tensor in tensors:
            if self._buffer is None:
                self._buffer = _shareable(self._size, tensor.device)
            start = end + -end % ALIGNMENT
            end = start + tensor.nbytes
            self._buffer[start:end].view(tensor.dtype).view(tensor.shape).copy_(tensor)
            where = {"start_idx": start, "end_idx": end, "numel": end - start}
            entries.append(SimpleNamespace(name=name, shape=tensor.shape, dtype=tensor.dtype, **where))
        assert self._buffer is not None
        if self._buffer.is_cuda:
            torch.cuda.synchronize(self._buffer.device)
        contents = ({"flattened_tensor": _Handle(self._buffer, device), "metadata": entries} for device in devices)
        return [base64.b64encode(ForkingPickler.dumps(content)).decode() for content in contents]


def open_handle(handle: str) -> Iterator[tuple[str, Tensor]]:
    content = _Unpickler(io.BytesIO(base64.b64decode(handle))).load()
    for entry in content["metadata"]:
        yield (
            entry.name,
            content["flattened_tensor"][entry.start_idx : entry.end_idx].view(entry.dtype).view(entry.shape),
        )


def collect() -> None:
    """Frees the buffers that every taker has let go of."""
    if torch.cuda.is_initialized():
        torch.cuda.ipc_collect()
        torch.cuda.empty_cache()


def _num_bytes(name: str, shape: Shape, dtype: str) -> int:
    return math.prod(shape) * getattr(torch, tensor_dtype(name, dtype)).itemsize + ALIGNMENT


def _shareable(size: int, device: torch.device) -> Tensor:
    if device.type == "cuda":
        return torch.empty(size, dtype=torch.uint8, device=device)
    torch.multiprocessing.set_sharing_strategy("file_system")  # A descriptor reaches only our own children.
    return torch.empty(0, dtype=torch.uint8).set_(torch.UntypedStorage._new_shared(size))


class _Handle:
    """Unpickles as the tensor, in a process that has another number for its GPU."""

    def __init__(self, tensor: Tensor, device: int) -> None:
        self._tensor, self._device = tensor, device

    def __reduce__(self) -> tuple[Any, ...]:
        rebuild, arguments = reductions.reduce_tensor(self._tensor)
        if self._tensor.is_cuda:
            arguments = (*arguments[:DEVICE_ARGUMENT], self._device, *arguments[DEVICE_ARGUMENT + 1 :])
        return rebuild, arguments


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in ALLOWED:
            raise pickle.UnpicklingError(f"{module}.{name} has no place in a handle")
        return super().find_class(module, name)
