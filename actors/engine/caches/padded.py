"""The KV cache on a CPU, and on a GPU in float32: every row is padded to the longest that any may become."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from actors.compute.device import Compute
from actors.engine.caches.interface import Extent, Forward, Store
from tandem.models.architecture import Architecture


class PaddedCache:
    def __init__(self, model: Architecture, compute: Compute, max_tokens: int) -> None:
        self._model, self._compute, self.max_tokens = model, compute, max_tokens
        self._cache = self._zeros(0, 0)

    def admits(self, extents: Sequence[Extent]) -> int:
        return self.max_tokens // max(each.max_length for each in extents)

    def reserve(self, extents: Sequence[Extent], num_running: int) -> bool:
        old, num_rows, length = self._cache, len(extents), max(each.max_length for each in extents)
        if num_rows > old.shape[2] or length > old.shape[4]:
            length = -(-length // 32) * 32
            rounded = 1 << (num_rows - 1).bit_length()  # Groups arrive one after another: don't copy for each.
            self._cache = self._zeros(max(num_rows, min(rounded, self.max_tokens // length)), length)
            kept = min(length, old.shape[4])
            self._cache[:, :, :num_running, :, :kept] = old[:, :, :num_running, :, :kept]
        return True

    def move(self, source: int, target: int, length: int) -> None:
        self._cache[:, :, target, :, :length] = self._cache[:, :, source, :, :length]

    def read(self, row: int, length: int) -> Tensor:
        return self._cache[:, :, row, :, :length].transpose(2, 3)

    def storing(self, rows: Sequence[slice], lengths: Sequence[int]) -> Store:
        def store(layer: int, *keys_and_values: Tensor) -> None:
            for cache, tokens in zip(self._cache[layer], keys_and_values, strict=True):
                for span, prompt in zip(rows, tokens.split(list(lengths)), strict=True):
                    cache[span, :, : len(prompt)] = prompt.transpose(0, 1)

        return store

    def decode(
        self, forward: Forward, tokens: Sequence[int], contexts: Sequence[int], positions: Sequence[int]
    ) -> tuple[Tensor, Tensor | slice]:
        """Rows with the same context are computed once, except for their attention."""
        num_rows, length, at = len(contexts), max(positions) + 1, self._tensor(positions)
        num_heads, capacity, size = self._cache.shape[3:]
        # Each of a row's key heads counts as a sequence, and the heads that share it as its queries.
        ends = at.repeat_interleave(num_heads)
        slots = torch.arange(len(ends), device=at.device) * capacity + ends
        masked = torch.arange(length, device=at.device) > ends[:, None, None]
        bias = self._cache.new_zeros(masked.shape).masked_fill_(masked, -torch.inf)
        to_rows: Tensor | slice = slice(None)
        from_rows = to_rows
        if len(tokens) < num_rows:
            to_rows, from_rows = self._tensor(contexts), self._tensor([contexts.index(n) for n in range(len(tokens))])

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            cache = self._cache[layer]
            cache.view(2, -1, size).index_copy_(1, slots, torch.stack([key[to_rows], value[to_rows]]).flatten(1, 2))
            keys, values = cache.flatten(1, 2)[:, : len(ends), :length]
            grouped = query[to_rows].reshape(len(ends), -1, size)
            if grouped.dtype == torch.float32:  # For so few queries, a CPU's fused kernel takes twice as long.
                output = torch.baddbmm(bias, grouped, keys.mT, alpha=scale).softmax(-1).bmm(values)
            else:
                output = scaled_dot_product_attention(grouped[None], keys[None], values[None], bias[None], scale=scale)
            return output.reshape(num_rows, -1, size)[from_rows]

        return forward(self._tensor(tokens), at[from_rows], attend), to_rows

    def release(self) -> None:
        self._cache = self._zeros(0, 0)

    def _zeros(self, num_rows: int, length: int) -> Tensor:
        """Allocates a cache. It is zeroed, since a NaN would spread even from a masked position."""
        model = self._model
        size = (model.num_layers, 2, num_rows, model.num_kv_heads, length, max(model.head_size, model.value_size))
        return torch.zeros(size, dtype=self._compute.dtype, device=self._compute.device)

    def _tensor(self, values: Sequence[int]) -> Tensor:
        return self._compute.upload(np.array(values))
