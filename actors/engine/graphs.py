"""CUDA graphs. A decode step has hundreds of short kernels, which take longer to launch one by one than to run."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor


class Graphs:
    def __init__(self) -> None:
        self._captured: dict[Hashable, tuple[torch.cuda.CUDAGraph, Tensor, Tensor]] = {}

    def run(self, key: Hashable, function: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        """Under one key, the function must launch the same kernels, and running it twice must do no harm.

        The result holds until the next call.
        """
        if key not in self._captured:
            function(inputs)  # Libraries set themselves up in a first call, which a capture forbids.
            pool = next((graph.pool() for graph, _, _ in self._captured.values()), None)
            graph, fixed = torch.cuda.CUDAGraph(), inputs.clone()
            # NCCL's watchdog asks about its events meanwhile, which by default would spoil the capture.
            with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
                self._captured[key] = graph, fixed, function(fixed)
        graph, fixed, result = self._captured[key]
        fixed.copy_(inputs)
        graph.replay()
        return result

    def forget(self) -> None:
        """A graph holds addresses, so call this when a tensor that it uses moves."""
        self._captured = {}
