"""Makes room for a colocated server. Only the weights stay on the GPU: in bfloat16, 2 of a parameter's 18 bytes."""

import torch
from megatron.core.distributed import DistributedDataParallel

from actors.trainer.optimizer import Optimizer


class Offload:
    """While it sleeps, a trainer can still send its weights, compute log-probs and save."""

    def __init__(self, model: DistributedDataParallel, optimizer: Optimizer, device: torch.device) -> None:
        self._optimizer, self._device, self.asleep = optimizer, device, False
        buffers = [each.grad_data.untyped_storage() for each in (*model.buffers, *model.expert_parallel_buffers)]
        self._gradients = [(storage, storage.nbytes()) for storage in buffers]

    def sleep(self) -> None:
        if self.asleep:
            return
        on_gpu, self.asleep = self._device.type == "cuda", True
        for tensor in self._optimizer.state():
            tensor.grad = None
            # A new buffer each time, since a checkpoint's writer may still be reading the last. torch reuses them.
            host = torch.empty_like(tensor, device="cpu", pin_memory=on_gpu, requires_grad=False)
            tensor.data = host.copy_(tensor.data, non_blocking=True)
        if on_gpu:
            torch.cuda.synchronize(self._device)
        for storage, _ in self._gradients:  # A step begins by zeroing them, so they are not kept.
            storage.resize_(0)
        if on_gpu:
            torch.cuda.empty_cache()

    def wake(self) -> None:
        if not self.asleep:
            return
        self.asleep = False
        for storage, size in self._gradients:
            storage.resize_(size)
        for tensor in self._optimizer.state():
            tensor.data = tensor.data.to(self._device, non_blocking=True)
