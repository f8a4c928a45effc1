"""The one place that turns "cpu" or "cuda" into a device, a dtype, a collective back end and kernels."""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor

from actors.compute import cpu_matmul
from tandem.models.flops import PEAKS
from tandem.system.errors import InputError


@dataclass(frozen=True)
class Compute:
    device: torch.device
    dtype: torch.dtype
    transformer_engine: bool = False
    """Whether TransformerEngine's norms and linear layers replace plain torch's."""

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def backend(self) -> str:
        return "nccl" if self.on_gpu else "gloo"

    @property
    def flash_attention(self) -> bool:
        """Whether torch's variable-length FlashAttention can run. It needs half precision, and Ampere or newer."""
        return self.on_gpu and self.dtype != torch.float32 and torch.cuda.get_device_capability(self.device)[0] >= 8

    @property
    def grouped_kernel(self) -> bool:
        """Whether `grouped_mm` has a kernel here. Without one, it syncs with the GPU and loops over the experts."""
        return self.flash_attention and torch.cuda.get_device_capability(self.device)[0] in (9, 10)

    def upload(self, array: np.ndarray) -> Tensor:
        """Copies an array to the device without blocking. A plain copy would wait for all queued GPU work."""
        tensor = torch.from_numpy(array)
        return tensor.pin_memory().to(self.device, non_blocking=True) if self.on_gpu else tensor

    def download(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Starts a copy to the host. The returned function waits for that copy, and not for work queued after it."""
        if not self.on_gpu:
            return lambda: tensor
        copy, arrived = tensor.to("cpu", non_blocking=True), torch.cuda.Event()
        arrived.record()

        def wait() -> Tensor:
            arrived.synchronize()
            return copy

        return wait

    @cached_property
    def peak_flops(self) -> float:
        """The device's peak FLOPs a second: NVIDIA's figure, or else the best of a few large products."""
        name = torch.cuda.get_device_name(self.device) if self.on_gpu and self.dtype == torch.bfloat16 else ""
        if rated := [PEAKS[word] for word in re.split(r"[\s-]+", name) if word in PEAKS]:
            return rated[0]
        size = 4096 if self.on_gpu else 1024 if self.dtype == torch.float32 else 256
        square, seconds = torch.ones(size, size, dtype=self.dtype, device=self.device), []
        for _ in range(6):
            started = time.perf_counter()
            (square @ square)[0, 0].item()
            seconds.append(time.perf_counter() - started)
        return 2 * size**3 / min(seconds)

    @property
    def layers(self) -> str:
        return "TransformerEngine" if self.transformer_engine else "torch, compiled" if self.on_gpu else "torch"

    def __str__(self) -> str:
        where = torch.cuda.get_device_name(self.device) if self.on_gpu else f"{torch.get_num_threads()} CPU threads"
        return f"{self.dtype} on {where}"


def choose(kind: str, dtype: str, index: int = 0, *, transformer_engine: bool = True) -> Compute:
    """`kind` is cpu, cuda or auto. Ray shows an actor only its own GPU, which is therefore number 0."""
    if kind == "cpu" or (kind == "auto" and not torch.cuda.is_available()):
        cpu_matmul.install()
        return Compute(torch.device("cpu"), getattr(torch, dtype))
    if not torch.cuda.is_available():
        raise InputError(
            f"The run was given a GPU, but torch {torch.__version__} finds none. Install a CUDA build of torch that "
            "suits the driver, or run on the CPU with --cluster.gpus_per_node 0."
        )
    torch.cuda.set_device(index)
    torch.backends.cuda.enable_cudnn_sdp(False)  # It builds a plan for each shape, so only the trainer selects it.
    # In float32, TransformerEngine would round products to TF32.
    fused = transformer_engine and dtype == "bfloat16" and find_spec("transformer_engine") is not None
    return Compute(torch.device("cuda", index), getattr(torch, dtype), fused)
