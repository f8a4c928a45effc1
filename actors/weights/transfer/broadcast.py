"""The process group over which the trainer sends weights to the servers."""

import os
import threading
import time
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from actors.weights.transfer.protocol import JOIN_SECONDS

ERROR_HANDLING = "TORCH_NCCL_ASYNC_ERROR_HANDLING"


class BroadcastGroup:
    """A group that is separate from the process's default one. It uses the same store keys as SGLang's side."""

    def __init__(self, store: dist.Store, name: str, backend: str, rank: int, size: int, timeout: timedelta) -> None:
        on_gpu = backend == "nccl"
        self._device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
        for prefix in (name, f"{name}/", f"{self._device.type}/"):
            store = dist.PrefixStore(prefix, store)
        self._timeout = timeout
        self._under_way: Any = None
        self._connected = not on_gpu
        self._group: Any  # torch's stubs lack the back ends' collectives
        if on_gpu:
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = timeout
            # Read when the group is made. With torch's default, 3, a member's death would end this process too.
            before, os.environ[ERROR_HANDLING] = os.environ.get(ERROR_HANDLING, "3"), "2"
            self._group = dist.ProcessGroupNCCL(store, rank, size, options)
            os.environ[ERROR_HANDLING] = before
        else:
            self._group = dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=JOIN_SECONDS))

    def send(self, bucket: torch.Tensor) -> None:
        """Waits for the previous bucket, and starts sending this one without waiting for it."""
        self.flush()
        self._under_way = self._broadcast(bucket.to(self._device))

    def receive(self, num_bytes: int) -> torch.Tensor:
        bucket = torch.empty(num_bytes, dtype=torch.uint8, device=self._device)
        self._broadcast(bucket).wait()
        return bucket

    def flush(self) -> None:
        work, self._under_way = self._under_way, None
        if work is None:
            return
        deadline = time.monotonic() + self._timeout.total_seconds()
        # NCCL's wait only orders streams, so a dead member would block some later, unrelated kernel.
        while self._device.type == "cuda" and not work.is_completed():
            if time.monotonic() > deadline:
                raise RuntimeError(f"A server took no weights for {self._timeout.total_seconds():g} seconds.")
            time.sleep(0.001)
        work.wait()

    def close(self) -> None:
        """Leaves the group without waiting for the other members, since they may be dead."""
        self._under_way = None
        self._group.abort()
        del self._group  # Only this closes gloo's sockets, which releases the members that wait for us.

    def _broadcast(self, tensor: torch.Tensor) -> Any:
        options = dist.BroadcastOptions()
        options.rootRank, options.timeout = 0, self._timeout
        if self._connected:
            return self._group.broadcast([tensor], options)
        # NCCL connects within the first call, and would wait there for a dead member without any deadline.
        group, work = self._group, Future[Any]()

        def connect() -> None:
            try:
                torch.cuda.set_device(self._device)
                work.set_result(group.broadcast([tensor], options))
            except Exception as error:
                work.set_exception(error)

        threading.Thread(target=connect, daemon=True).start()
        try:
            started = work.result(self._timeout.total_seconds())
        except TimeoutError:
            raise RuntimeError(f"A member did not connect in {self._timeout.total_seconds():g} seconds.") from None
        self._connected = True
        return started
