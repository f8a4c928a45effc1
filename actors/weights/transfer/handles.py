"""Passes a bucket to a server on the same device without copying it: by CUDA IPC, or by shared memory on a CPU.

The format is SGLang's `flattened_bucket`: a base64 pickle of a flat tensor's handle, and of each tensor's offsets.
"""

import base64
import io
import pickle
from collections.abc import Iterator, Sequence
from itertools import accumulate
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing import reductions

from actors.weights.transfer.flat import FlatTensor

DEVICE_ARGUMENT = 6
"""The position of the device among the arguments of torch's `rebuild_cuda_tensor`."""

REBUILDERS = ("rebuild_cuda_tensor", "rebuild_tensor", "rebuild_typed_storage", "rebuild_storage_filename")
ALLOWED = {
    *(("torch.multiprocessing.reductions", name) for name in REBUILDERS),
    *(("torch", name) for name in ("Tensor", "Size", "uint8", "float32", "bfloat16")),
    *(("torch.storage", name) for name in ("TypedStorage", "UntypedStorage")),
    ("types", "SimpleNamespace"),
}


def shareable(size: int, device: torch.device) -> Tensor:
    """Allocates a buffer of `size` bytes that `make_handles` can share."""
    if device.type == "cuda":
        return torch.empty(size, dtype=torch.uint8, device=device)
    torch.multiprocessing.set_sharing_strategy("file_system")  # A descriptor reaches only our own children.
    return torch.empty(0, dtype=torch.uint8).set_(torch.UntypedStorage._new_shared(size))


def make_handles(buffer: Tensor, entries: Sequence[FlatTensor], devices: Sequence[int]) -> list[str]:
    """Makes handles on a buffer that begins with these tensors: one for each receiver, since a handle opens once."""
    metadata = [
        SimpleNamespace(name=each.name, shape=torch.Size(each.shape), dtype=each.dtype, numel=each.num_bytes)
        for each in entries
    ]
    for each, end in zip(metadata, accumulate(each.numel for each in metadata), strict=True):
        each.start_idx, each.end_idx = end - each.numel, end
    if buffer.is_cuda:
        torch.cuda.synchronize(buffer.device)
    contents = ({"flattened_tensor": _Handle(buffer, device), "metadata": metadata} for device in devices)
    return [base64.b64encode(ForkingPickler.dumps(content)).decode() for content in contents]


def open_handle(handle: str) -> Iterator[tuple[str, Tensor]]:
    content = _Unpickler(io.BytesIO(base64.b64decode(handle))).load()
    for entry in content["metadata"]:
        data = content["flattened_tensor"][entry.start_idx : entry.end_idx]
        yield entry.name, data.view(entry.dtype).view(entry.shape)


def collect() -> None:
    """Frees the buffers that every receiver has released."""
    if torch.cuda.is_initialized():
        torch.cuda.ipc_collect()
        torch.cuda.empty_cache()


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
            raise pickle.UnpicklingError(f"{module}.{name} is not allowed in a weight handle")
        return super().find_class(module, name)
