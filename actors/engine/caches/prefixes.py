"""Keeps the keys and values of recent sequences in host memory, for later ones that begin alike."""

import bisect
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from tandem.sample import num_shared

MIN_TOKENS = 8
"""A shorter prefix is computed again, since copying it saves nothing."""


class PrefixCache:
    """Tensors are [layers, 2, tokens, heads, size]. The least recently used sequence is dropped first."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self.clear()

    def clear(self) -> None:
        self._entries, self._num_bytes = OrderedDict[bytes, Tensor](), 0
        self._sorted: list[bytes] = []  # A sequence shares most with one of its two neighbours in this order.

    def longest(self, tokens: Sequence[int]) -> Tensor | None:
        """Returns the keys and values of as many of the first tokens as it has."""
        at = bisect.bisect(self._sorted, (own := np.array(tokens, np.int32)).tobytes())
        near = self._sorted[max(0, at - 1) : at + 1]
        size, key = max(((num_shared(own, np.frombuffer(each, np.int32)), each) for each in near), default=(0, b""))
        if size < MIN_TOKENS:
            return None
        self._entries.move_to_end(key)
        return self._entries[key][:, :, :size]

    def add(self, tokens: Sequence[int], keys_and_values: Tensor) -> None:
        """It copies the tensor. An entry that the new one begins with is dropped."""
        at = bisect.bisect(self._sorted, key := np.array(tokens, np.int32).tobytes())
        if len(tokens) < MIN_TOKENS or (at < len(self._sorted) and self._sorted[at].startswith(key)):
            return
        if at and key.startswith(self._sorted[at - 1]):
            self._drop(self._sorted[at - 1])
        bisect.insort(self._sorted, key)
        self._entries[key] = keys_and_values.to("cpu", copy=True)
        self._num_bytes += keys_and_values.nbytes
        while self._num_bytes > self._max_bytes:
            self._drop(next(iter(self._entries)))

    def _drop(self, key: bytes) -> None:
        self._num_bytes -= self._entries.pop(key).nbytes
        del self._sorted[bisect.bisect_left(self._sorted, key)]
