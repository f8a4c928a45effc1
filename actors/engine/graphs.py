"""CUDA graphs. A decode step has hundreds of short kernels, which take longer to launch one by one than to run."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor


class Graphs:
    def __init__(self) -> None:
        self._captured: dict[Hashable, tuple[torch.cuda.CUDAGraph, Tensor, Tensor]] = {}

    def run(self, key: Hashable, function: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        """Replays the graph for `key`, capturing it on first use. The result is valid until the next call.

        For one key, the function must always launch the same kernels, and running it twice must do no harm.
        """
        if key not in self._captured:
            function(inputs)  # Libraries set themselves up in a first call, which a capture forbids.
            pool = next((graph.pool() for graph, _, _ in self._captured.values()), None)
            graph, static = torch.cuda.CUDAGraph(), inputs.clone()
            # NCCL's watchdog thread polls its events meanwhile, which by default would break the capture.
            with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
                self._captured[key] = graph, static, function(static)
        graph, static, result = self._captured[key]
        static.copy_(inputs)
        graph.replay()
        return result

    def forget(self) -> None:
        """Drops all graphs. They hold addresses, so call this when a tensor that they use moves."""
        self._captured = {}
