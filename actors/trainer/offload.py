"""Frees GPU memory for a colocated server. Only the weights stay: in bfloat16, 2 of a parameter's 18 bytes."""

import torch
from megatron.core.distributed import DistributedDataParallel

from actors.trainer.adam import pinned_like
from actors.trainer.optimizer import Optimizer


class Offload:
    """While it sleeps, a trainer can still send its weights, compute log-probs and save."""

    def __init__(self, model: DistributedDataParallel, optimizer: Optimizer, device: torch.device) -> None:
        self._optimizer, self._device, self._on_gpu, self.asleep = optimizer, device, device.type == "cuda", False
        buffers = [each.grad_data.untyped_storage() for each in (*model.buffers, *model.expert_parallel_buffers)]
        self._gradients = [(storage, storage.nbytes()) for storage in buffers]
        self._host: list[torch.Tensor] = []

    def sleep(self) -> None:
        if self.asleep:
            return
        self.asleep, state = True, self._optimizer.state()
        self._host = self._host or pinned_like(state)
        for tensor, place in zip(state, self._host, strict=True):
            tensor.grad = None
            tensor.data = place.copy_(tensor.data, non_blocking=True)
        if self._on_gpu:
            torch.cuda.synchronize(self._device)
        for storage, _ in self._gradients:  # A step begins by zeroing them, so they are not kept.
            storage.resize_(0)
        if self._on_gpu:
            torch.cuda.empty_cache()

    def wake(self) -> None:
        if not self.asleep:
            return
        self.asleep = False
        for storage, size in self._gradients:
            storage.resize_(size)
        for tensor in self._optimizer.state():
            tensor.data = tensor.data.to(self._device, non_blocking=True, copy=True)
