"""Frees GPU memory for a colocated server. Only the weights stay: in bfloat16, 2 of a parameter's 18 bytes."""

from collections.abc import Collection

import torch

from actors.trainer.optim.adam import pinned_like
from actors.trainer.roles import TrainedModel


class Offload:
    """While it sleeps, a trainer can still send its weights, compute log-probs and save."""

    def __init__(self, models: Collection[TrainedModel], device: torch.device) -> None:
        self._models, self._device, self._on_gpu, self.asleep = models, device, device.type == "cuda", False
        buffers = [each for model in models for each in (*model.ddp.buffers, *model.ddp.expert_parallel_buffers)]
        self._gradients = [(storage := each.grad_data.untyped_storage(), storage.nbytes()) for each in buffers]
        self._host: list[torch.Tensor] = []

    def sleep(self) -> None:
        if self.asleep:
            return
        self.asleep, state = True, self._state()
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
        for tensor in self._state():
            tensor.data = tensor.data.to(self._device, non_blocking=True, copy=True)

    def _state(self) -> list[torch.Tensor]:
        return [tensor for model in self._models for tensor in model.optimizer.state()]
