"""The CPU's kernel: fused attention on tiles of the mask, whose results are merged by their log-sum-exp."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from tandem.batch.packing import Indices, Mask

MAX_MASKED = 128
"""Short sequences share a tile of up to this many tokens, since a call costs more than masking among so few."""
WINDOW_QUERIES = 256
"""A tile that a sliding window cuts through is divided into tiles of so many queries."""
HIDDEN = -1e30
"""The bias outside a window. It is finite, since a query may see nothing of a tile."""


@dataclass(frozen=True)
class _Tile:
    queries: slice
    keys: slice
    causal: bool = False
    """Whether a causal mask, aligned to the top left corner, applies."""
    bias: Tensor | None = None


class TiledKernel:
    def __init__(self, mask: Mask, scale: float, dtype: torch.dtype, window: int | None = None) -> None:
        self._tiles, self._scale = list(_tiles(mask, dtype)), scale
        if window:
            self._tiles = [part for tile in self._tiles for part in _within_window(tile, mask, window, dtype)]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Tensor:
        # Latent attention's values are narrower than its keys, and the fused kernel takes one size.
        size = max(key.shape[-1], value.shape[-1])
        wide = (pad(each, (0, gap)) if (gap := size - each.shape[-1]) else each for each in (query, key, value))
        output = _TiledAttention.apply(*(each.transpose(0, 1)[None] for each in wide), sinks, self._tiles, self._scale)
        return output.squeeze(0).transpose(0, 1)[..., : value.shape[-1]]


class _TiledAttention(torch.autograd.Function):
    """Tensors are [1, heads, tokens, head size]. With the merged output and logsumexp, the tiles' gradients add up."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, tiles: list[_Tile], scale: float
    ) -> Tensor:
        output = torch.zeros_like(query, dtype=torch.float32)
        lse = torch.full_like(output[..., 0], -torch.inf)
        if sinks is not None:  # A sink is like a first tile, whose output is 0.
            lse.copy_(sinks[:, None])
        for tile in tiles:
            inputs = query[:, :, tile.queries], key[:, :, tile.keys], value[:, :, tile.keys]
            part, part_lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                *inputs, is_causal=tile.causal, attn_mask=tile.bias, scale=scale
            )
            lse[:, :, tile.queries] = merged = torch.logaddexp(lse[:, :, tile.queries], part_lse)
            output[:, :, tile.queries].lerp_(part.float(), (part_lse - merged).exp_()[..., None])
        ctx.tiles, ctx.scale, output = tiles, scale, output.to(query.dtype)
        ctx.save_for_backward(query, key, value, output, lse, sinks)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, output, lse, sinks = ctx.saved_tensors
        totals = [torch.zeros_like(each, dtype=torch.float32) for each in inputs]
        for tile in ctx.tiles:
            spans = tile.queries, tile.keys, tile.keys
            parts = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                gradient[:, :, tile.queries],
                *(each[:, :, span] for each, span in zip(inputs, spans, strict=True)),
                *(each[:, :, tile.queries] for each in (output, lse)),
                dropout_p=0.0,
                is_causal=tile.causal,
                attn_mask=tile.bias,
                scale=ctx.scale,
            )
            for total, span, part in zip(totals, spans, parts, strict=True):
                total[:, :, span].add_(part)
        of_sinks = None
        if sinks is not None:
            of_sinks = -((sinks[:, None] - lse).exp() * (gradient * output).sum(-1)).sum(dim=(0, 2))
        return *(each.to(output.dtype) for each in totals), of_sinks, None, None


def _tiles(mask: Mask, dtype: torch.dtype) -> Iterator[_Tile]:
    """Covers the mask with tiles, so that each visible query-key pair is in exactly one."""
    for first, last in _runs(mask.ends):
        ends, offset = mask.ends[first:last], 0
        for piece in mask.queries:
            start, stop = max(first, piece.start), min(int(ends.max()), piece.stop)
            queries = slice(offset + start - piece.start, offset + stop - piece.start)
            offset += len(piece)
            if start >= stop:
                continue
            if ends.min() < ends.max():
                at = np.arange(start, stop)[:, None]
                bias = np.where((np.arange(first, last) <= at) & (at < ends), 0, -np.inf)
                yield _Tile(queries, slice(first, last), bias=torch.from_numpy(bias).to(dtype))
                continue
            if first < start:
                yield _Tile(queries, slice(first, min(start, last)))
            if start < last:
                yield _Tile(queries, slice(start, min(stop, last)), causal=True)


def _within_window(tile: _Tile, mask: Mask, window: int, dtype: torch.dtype) -> Iterator[_Tile]:
    """Covers the part of a tile that is within the window."""
    queries, keys = np.concatenate(mask.queries)[tile.queries], np.arange(tile.keys.start, tile.keys.stop)
    if mask.positions[queries].max() - mask.positions[keys].min() < window:
        yield tile
        return
    for first in range(0, len(queries), WINDOW_QUERIES):
        at = queries[first : first + WINDOW_QUERIES, None]
        visible = (keys <= at) & (at < mask.ends[keys]) & (mask.positions[at] - mask.positions[keys] < window)
        if len(seen := np.flatnonzero(visible.any(axis=0))):
            bias = torch.from_numpy(np.where(visible[:, seen[0] : seen[-1] + 1], 0, HIDDEN)).to(dtype)
            start = tile.queries.start + first
            yield _Tile(slice(start, start + len(at)), slice(keys[seen[0]], keys[seen[-1]] + 1), bias=bias)


def _runs(ends: Indices) -> Iterator[tuple[int, int]]:
    """Divides the keys into runs that have the same end, or that only a few queries see."""
    first = reach = 0
    for start, _ in pairwise([0, *(np.flatnonzero(np.diff(ends)) + 1).tolist(), len(ends)]):
        if start and max(reach, ends[start]) - first > MAX_MASKED:
            yield first, start
            first, reach = start, 0
        reach = max(reach, ends[start])
    yield first, len(ends)
