"""What we do around our dependencies, on any device. Each has a test that fails once it is no longer needed."""

import multiprocessing.dummy
import queue
from types import SimpleNamespace
from typing import Any

import torch
from megatron.core.dist_checkpointing.strategies import filesystem_async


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
