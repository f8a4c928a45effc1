"""What we do around our dependencies, on any device. Each has a test that fails once it is no longer needed."""

import multiprocessing.dummy
import queue
from types import SimpleNamespace
from typing import Any

import torch
from megatron.core.dist_checkpointing.strategies import filesystem_async
from megatron.core.optimizer import clip_grads
from megatron.core.utils import local_multi_tensor_scale


class RMSNorm(torch.nn.RMSNorm):
    """megatron-core 0.16: without TransformerEngine, its norm ignores `params_dtype`."""

    def __init__(self, config: Any, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__(hidden_size, eps=eps, dtype=config.params_dtype)


def write_checkpoints_in_threads() -> None:
    """megatron-core 0.16: its writer forks, and spawns a process that imports `__main__` again.

    A fork of a Ray actor can inherit a held lock, and either kind of child outlives a rank that is killed.
    """
    filesystem_async._results_queue = queue.Queue()
    filesystem_async.mp = SimpleNamespace(get_context=lambda _: multiprocessing.dummy)


def clip_in_place() -> None:
    """megatron-core 0.16: without TransformerEngine or Apex, clipping makes a scaled copy of each gradient."""

    def scale(_chunk_size: int, _flag: Any, source_and_target: list[list[torch.Tensor]], factor: float) -> None:
        torch._foreach_mul_(source_and_target[1], factor)  # Clipping passes the gradients as both.

    if clip_grads.multi_tensor_scale_impl is local_multi_tensor_scale:
        clip_grads.multi_tensor_scale_impl = scale
