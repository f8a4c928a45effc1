"""The KV cache on a GPU: rows lie end to end, each with its tokens and a little space to grow.

FlashAttention takes a start and a length for each row, so it needs no page table, which torch 2.11 lacks. When a row
is full, all rows are laid out again. That moves as much as two or three decode steps read, once in `GROWTH` steps.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from actors.compute.device import Compute
from actors.engine.caches.interface import Extent, Forward, Store
from tandem.models.architecture import Architecture

GROWTH = 256
SPARE = 1
"""The first slot takes the keys of the rows that pad a graph's batch."""


class Graphs:
    """CUDA graphs. A decode step has hundreds of short kernels, which take longer to launch one by one than to run."""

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


class PackedCache:
    def __init__(self, model: Architecture, compute: Compute, max_tokens: int) -> None:
        self._compute, self.max_tokens, self._size = compute, max_tokens, 0
        self._shape = model.num_kv_heads, max(model.head_size, model.value_size)
        self._num_tensors = 2 * model.num_layers
        self._graphs, self._replays = Graphs(), not model.experts or compute.grouped_kernel
        self.release()

    def admits(self, extents: Sequence[Extent]) -> int:
        """Asks for twice the space to grow, so that a sequence doesn't join only to be preempted."""
        return int(_capacities(extents, 2 * GROWTH).cumsum().searchsorted(self.max_tokens, side="right"))

    def reserve(self, extents: Sequence[Extent], num_running: int) -> bool:
        del self._rows[num_running:]
        end = max((row.stop for row in self._rows), default=SPARE)
        sizes = _capacities(extents, GROWTH)
        outgrown = any(each.length > len(row) for each, row in zip(extents, self._rows, strict=False))
        if self._tensors and not outgrown and end + sizes[num_running:].sum() <= self._size:
            self._rows += _laid_out(sizes[num_running:], end)
            return True
        if (need := int(sizes.sum())) > self.max_tokens and len(extents) > 1:
            return False
        if SPARE + need > self._size:
            self._size = SPARE + max(need, min(2 * need, self.max_tokens))
        self._lay_out(_laid_out(sizes, SPARE), [each.length - 1 for each in extents[:num_running]])
        return True

    def move(self, source: int, target: int, length: int) -> None:
        self._rows[target] = self._rows[source]

    def read(self, row: int, length: int) -> Tensor:
        start = self._rows[row].start
        return torch.stack([each[start : start + length] for each in self._tensors]).unflatten(0, (-1, 2))

    def storing(self, rows: Sequence[slice], lengths: Sequence[int]) -> Store:
        starts = (self._compute.upload(np.array([row.start for row in self._rows[span]])) for span in rows)
        device = self._compute.device
        slots = [each[:, None] + torch.arange(size, device=device) for each, size in zip(starts, lengths, strict=True)]

        def store(layer: int, *keys_and_values: Tensor) -> None:
            for cache, tokens in zip(self._tensors[2 * layer :], keys_and_values, strict=False):
                for targets, prompt in zip(slots, tokens.split(list(lengths)), strict=True):
                    cache[targets] = prompt

        return store

    def decode(
        self, forward: Forward, tokens: Sequence[int], contexts: Sequence[int], positions: Sequence[int]
    ) -> tuple[Tensor, Tensor | slice]:
        """Rounds the batch size and the longest row up to powers of two, so that few CUDA graphs serve all batches."""
        num_rows, longest = len(contexts), max(4 * GROWTH, 1 << max(positions).bit_length())
        inputs = np.zeros((3, 1 << (num_rows - 1).bit_length()), np.int64)
        inputs[:, :num_rows] = np.take(tokens, contexts), positions, [row.start for row in self._rows[:num_rows]]
        step, on_gpu = partial(self._step, forward, longest), self._compute.upload(inputs)
        hidden = self._graphs.run((inputs.shape, longest), step, on_gpu) if self._replays else step(on_gpu)
        return hidden[:num_rows], slice(None)

    def release(self) -> None:
        """Frees the tensors, but remembers their size for the next allocation."""
        self._rows: list[range] = []
        self._tensors: list[Tensor] = []  # A layer's keys and then its values, each [slots, heads, head size].
        self._graphs.forget()

    def _step(self, forward: Forward, longest: int, inputs: Tensor) -> Tensor:
        tokens, positions, starts = inputs
        slots, lengths, key_starts = starts + positions, positions.int() + 1, pad(starts.int(), (0, 1))
        query_starts = torch.arange(len(tokens) + 1, dtype=torch.int32, device=tokens.device)
        plain = {"dropout_p": 0.0, "is_causal": False, "return_debug_mask": False}
        kernel = partial(torch.ops.aten._flash_attention_forward, max_q=1, max_k=longest, **plain)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            keys, values = self._tensors[2 * layer : 2 * layer + 2]
            both = keys.index_copy_(0, slots, key), values.index_copy_(0, slots, value)
            return kernel(query.contiguous(), *both, query_starts, key_starts, scale=scale, seqused_k=lengths)[0]

        return forward(tokens, positions, attend)

    def _lay_out(self, rows: list[range], lengths: list[int]) -> None:
        """Moves the rows to new slots one tensor at a time, so that it needs little memory beyond the cache."""
        source, target = (self._compute.upload(_slots(each, lengths)) for each in (self._rows, rows))
        self._rows = rows
        self._tensors = self._tensors or [self._empty() for _ in range(self._num_tensors)]
        if grows := len(self._tensors[0]) < self._size:
            self._graphs.forget()
        for number in range(self._num_tensors):
            kept = self._tensors[number].index_select(0, source)
            if grows:
                self._tensors[number] = self._empty()
            self._tensors[number].index_copy_(0, target, kept)

    def _empty(self) -> Tensor:
        return torch.empty(self._size, *self._shape, dtype=self._compute.dtype, device=self._compute.device)


def _capacities(extents: Sequence[Extent], growth: int) -> np.ndarray:
    return np.array([min(each.length + growth, each.max_length) for each in extents])


def _laid_out(sizes: np.ndarray, start: int) -> list[range]:
    return [range(end - size, end) for size, end in zip(sizes.tolist(), (start + sizes.cumsum()).tolist(), strict=True)]


def _slots(rows: Sequence[range], lengths: Sequence[int]) -> np.ndarray:
    used = (np.arange(row.start, row.start + length) for row, length in zip(rows, lengths, strict=False))
    return np.concatenate([np.zeros(0, np.int64), *used])
