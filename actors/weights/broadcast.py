"""The group over which the trainer sends weights to the servers."""

import os
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from actors.weights.link import JOIN_SECONDS

ERROR_HANDLING = "TORCH_NCCL_ASYNC_ERROR_HANDLING"


class BroadcastGroup:
    """Stands apart from the process's default group, under the store keys that SGLang uses for its side."""

    def __init__(self, store: dist.Store, name: str, backend: str, rank: int, size: int, timeout: timedelta) -> None:
        on_gpu = backend == "nccl"
        self._device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
        for prefix in (name, f"{name}/", f"{self._device.type}/"):
            store = dist.PrefixStore(prefix, store)
        self._timeout = timeout
        self._under_way: list[Any] = []
        self._group: Any  # torch's stubs lack the back ends' collectives
        if on_gpu:
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = timeout
            # Read as the group is made. With torch's default, 3, a member's death would end this process too.
            before, os.environ[ERROR_HANDLING] = os.environ.get(ERROR_HANDLING, "3"), "2"
            self._group = dist.ProcessGroupNCCL(store, rank, size, options)
            os.environ[ERROR_HANDLING] = before
        else:
            self._group = dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=JOIN_SECONDS))

    def send(self, tensor: torch.Tensor) -> None:
        """Returns at once, and `flush` waits."""
        self._under_way.append(self._broadcast(tensor.to(self._device).contiguous()))

    def receive(self, into: torch.Tensor, dtype: torch.dtype) -> None:
        """Straight into `into` where device and dtype allow."""
        direct = into.device == self._device and into.dtype == dtype and into.is_contiguous()
        buffer = into if direct else torch.empty(into.shape, dtype=dtype, device=self._device)
        self._broadcast(buffer).wait()
        if not direct:
            into.copy_(buffer)

    def flush(self) -> None:
        under_way, self._under_way = self._under_way, []
        deadline = time.monotonic() + self._timeout.total_seconds()
        for work in under_way:
            # NCCL's wait only orders streams, so a dead member would block some later, unrelated kernel.
            while self._device.type == "cuda" and not work.is_completed():
                if time.monotonic() > deadline:
                    raise RuntimeError(f"A server took no weights for {self._timeout.total_seconds():g} seconds.")
                time.sleep(0.001)
            work.wait()

    def close(self) -> None:
        """Doesn't wait for the other members, since the trainer may be dead."""
        self._under_way = []
        self._group.abort()
        del self._group  # Only this closes gloo's sockets, which lets go of members that wait for us.

    def _broadcast(self, tensor: torch.Tensor) -> Any:
        options = dist.BroadcastOptions()
        options.rootRank, options.timeout = 0, self._timeout
        return self._group.broadcast([tensor], options)
