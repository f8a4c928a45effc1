"""The GPU kernel for any micro-batch: FlexAttention, which reads keys in place and skips fully masked blocks."""

from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.nn.functional import pad

from actors.compute.device import Compute
from actors.compute.fusion import any_size, compiled
from tandem.batch.packing import Mask

BLOCK = 128
MULTIPLE = 2 * BLOCK
"""A rank's number of queries is padded to a multiple of this, since torch would recompile for a single block."""
MIN_HEAD_SIZE = 16


class FlexKernel:
    def __init__(self, mask: Mask, scale: float, compute: Compute, window: int | None = None) -> None:
        queries = np.concatenate(mask.queries)
        arrays = [queries, mask.ends, mask.positions, *_block_lists(queries, mask, window)]
        self._mask = [any_size(compute.upload(each.astype(np.int32)), *range(each.ndim)) for each in arrays]
        self._scale, self._window = scale, window

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Tensor:
        inputs = (any_size(each, 0) for each in (query, key, value))
        return compiled(_attend)(*inputs, sinks, self._scale, self._window, *self._mask)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, scale: float, window: int | None, *mask: Tensor
) -> Tensor:
    """Builds the BlockMask inside the compiled code, where its lengths are symbolic and cause no recompilation."""
    at, ends, positions, *lists = mask

    def sees(_batch: Tensor, _head: Tensor, row: Tensor, column: Tensor) -> Tensor:
        visible = (column <= at[row]) & (at[row] < ends[column])
        return visible & (positions[at[row]] - positions[column] < window) if window else visible

    fields: list[Any] = [(query.shape[0], key.shape[0]), *(each[None, None] for each in lists), (BLOCK, BLOCK), sees]
    size = value.shape[-1]
    query, key, value = (_wide_enough(each).transpose(0, 1)[None] for each in (query, key, value))
    options: Any = {"block_mask": BlockMask(*fields), "scale": scale, "enable_gqa": True}
    options["kernel_options"] = {"IS_DIVISIBLE": True}  # It can't tell that from symbols, and would check every bound.
    if sinks is None:
        output = flex_attention(query, key, value, **options)
    else:  # A sink takes its share of the softmax. Unlike `varlen_attn`'s, this log-sum-exp has a gradient.
        output, more = flex_attention(query, key, value, **options, return_aux=AuxRequest(lse=True))
        assert more.lse is not None
        output = (output * (more.lse - sinks[:, None]).sigmoid()[..., None]).to(value.dtype)
    return output.squeeze(0).transpose(0, 1)[..., :size]


def _wide_enough(heads: Tensor) -> Tensor:
    return heads if heads.shape[-1] >= MIN_HEAD_SIZE else pad(heads, (0, MIN_HEAD_SIZE - heads.shape[-1]))


def _block_lists(queries: np.ndarray, mask: Mask, window: int | None) -> list[np.ndarray]:
    """Lists the key blocks that each query block sees partly and fully, and then the same for the transposed mask."""
    first, last = queries[::BLOCK, None], queries[BLOCK - 1 :: BLOCK, None]
    starts, ends = np.arange(0, len(mask.ends), BLOCK), mask.ends.reshape(-1, BLOCK)
    full = (starts + BLOCK - 1 <= first) & (last < ends.min(axis=1))
    seen = (starts <= last) & (first < ends.max(axis=1))
    if window:
        rows, columns = mask.positions[queries].reshape(-1, BLOCK), mask.positions.reshape(-1, BLOCK)
        full &= rows.max(axis=1)[:, None] - columns.min(axis=1) < window
        seen &= rows.min(axis=1)[:, None] - columns.max(axis=1) < window
    partial = seen & ~full
    return [
        part
        for blocks in (partial, full, partial.T, full.T)
        for part in (blocks.sum(axis=1), np.ascontiguousarray(np.argsort(~blocks, axis=1, kind="stable")))
    ]
