"""The GPU kernel for any micro-batch: FlexAttention, which reads keys in place and skips fully masked blocks."""

from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import pad

from actors.compute.device import Compute
from actors.compute.fusion import any_size, compiled
from tandem.batch.packing import Mask

BLOCK = 128
MULTIPLE = 2 * BLOCK
"""A rank's number of queries is padded to a multiple of this, since torch would recompile for a single block."""
MIN_HEAD_SIZE = 16


class FlexKernel:
    def __init__(self, mask: Mask, scale: float, compute: Compute) -> None:
        queries = np.concatenate(mask.queries)
        arrays = [queries, mask.ends, *_block_lists(queries, mask.ends)]
        self._mask = [any_size(compute.upload(each.astype(np.int32)), *range(each.ndim)) for each in arrays]
        self._scale = scale

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        inputs = (any_size(each, 0) for each in (query, key, value))
        return compiled(_attend)(*inputs, self._scale, *self._mask)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, scale: float, at: Tensor, ends: Tensor, *lists: Tensor
) -> Tensor:
    """Builds the BlockMask inside the compiled code, where its lengths are symbolic and cause no recompilation."""

    def sees(_batch: Tensor, _head: Tensor, row: Tensor, column: Tensor) -> Tensor:
        return (column <= at[row]) & (at[row] < ends[column])

    fields: list[Any] = [(query.shape[0], key.shape[0]), *(each[None, None] for each in lists), (BLOCK, BLOCK), sees]
    size = value.shape[-1]
    query, key, value = (_wide_enough(each).transpose(0, 1)[None] for each in (query, key, value))
    options: Any = {"IS_DIVISIBLE": True}  # It can't tell that from symbols, and would check every bound.
    output = flex_attention(
        query, key, value, block_mask=BlockMask(*fields), scale=scale, enable_gqa=True, kernel_options=options
    )
    return output.squeeze(0).transpose(0, 1)[..., :size]


def _wide_enough(heads: Tensor) -> Tensor:
    return heads if heads.shape[-1] >= MIN_HEAD_SIZE else pad(heads, (0, MIN_HEAD_SIZE - heads.shape[-1]))


def _block_lists(queries: np.ndarray, ends: np.ndarray) -> list[np.ndarray]:
    """Lists the key blocks that each query block sees partly and fully, and then the same for the transposed mask."""
    first, last = queries[::BLOCK, None], queries[BLOCK - 1 :: BLOCK, None]
    starts, ends = np.arange(0, len(ends), BLOCK), ends.reshape(-1, BLOCK)
    full = (starts + BLOCK - 1 <= first) & (last < ends.min(axis=1))
    partial = (starts <= last) & (first < ends.max(axis=1)) & ~full
    return [
        part
        for blocks in (partial, full, partial.T, full.T)
        for part in (blocks.sum(axis=1), np.ascontiguousarray(np.argsort(~blocks, axis=1, kind="stable")))
    ]
