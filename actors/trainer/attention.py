"""Attention over a pack's spans. Both kernels gather each span's keys, and are causal from the bottom right."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence

from actors.device import Compute
from actors.trainer.functions import Rotation
from actors.trainer.packing import Span

MAX_PADDED_QUERIES = 32

Kernel = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Query, key and value of shape [tokens, heads, head size] give an output of the query's shape."""


@dataclass
class PackParams(PackedSeqParams):
    """Carries a pack through Megatron's layers, whose own packing has no shared prompts."""

    kernel: Kernel | None = None
    angles: Tensor | None = None
    """Of RoPE, at each token's own position."""
    turns: tuple[Tensor, Tensor] | None = None
    """Their cosines and sines, if the rotation is left to us. Megatron's would compute them in every layer."""


class PackedAttention(torch.nn.Module):
    """Takes the place of Megatron's `core_attention`."""

    def __init__(self, **_: Any) -> None:
        super().__init__()
        self._context = parallel_state.get_context_parallel_group()

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any) -> Tensor:
        pack: PackParams = options["packed_seq_params"]
        assert pack.kernel
        if pack.turns:
            query, key = (Rotation.apply(each, *pack.turns) for each in (query, key))
        if self._context.size() > 1:  # Each rank's queries meet the keys of all.
            key, value = (
                gather_from_sequence_parallel_region(each.contiguous(), group=self._context) for each in (key, value)
            )
        value_size, size = value.shape[-1], max(value.shape[-1], key.shape[-1])
        # Latent attention's values are narrower than its keys, and a fused kernel takes one size.
        inputs = (
            each if each.shape[-1] == size else pad(each, (0, size - each.shape[-1])) for each in (query, key, value)
        )
        output = pack.kernel(*(each.squeeze(1) for each in inputs))
        return output[..., :value_size].flatten(1).unsqueeze(1)  # [tokens, 1, heads x value size]


def kernel_for(spans: list[Span], scale: float, compute: Compute) -> Kernel:
    kernel = FlashKernel if compute.flash_attention else BlockKernel
    return kernel(spans, scale, compute.device)


class FlashKernel:
    """One variable-length FlashAttention call for the whole pack."""

    def __init__(self, spans: list[Span], scale: float, device: torch.device) -> None:
        lengths = [span.length for span in spans], [len(span.keys) for span in spans]
        self._keys = torch.from_numpy(np.concatenate([span.keys for span in spans])).to(device)
        self._bounds = [torch.tensor([0, *accumulate(each)], dtype=torch.int32, device=device) for each in lengths]
        self._longest, self._scale = [max(each) for each in lengths], scale

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        (query_bounds, key_bounds), (longest_query, longest_key) = self._bounds, self._longest
        output = varlen_attn(
            query.contiguous(),
            key.index_select(0, self._keys),
            value.index_select(0, self._keys),
            query_bounds,
            key_bounds,
            longest_query,
            longest_key,
            scale=self._scale,
            window_size=(-1, 0),
            enable_gqa=True,
        )
        assert isinstance(output, Tensor)
        return output


class BlockKernel:
    """Plain torch: a call for each prompt, and one for all of its responses, which are padded only in here."""

    def __init__(self, spans: list[Span], scale: float, device: torch.device) -> None:
        queries, keys = [], []  # each [sequences, tokens]
        self._masks: list[Tensor | None] = []
        own = iter(torch.arange(sum(span.length for span in spans)).split([span.length for span in spans]))
        for num_earlier, block in _blocks(spans):
            # Padding comes last, so causality alone hides it from every real token. A response that shares its
            # beginning with another has padding for those queries too.
            rows = [pad(next(own), (len(span.keys) - span.length - num_earlier, 0), value=-1) for span in block]
            queries.append(pad_sequence(rows, batch_first=True, padding_value=-1))
            keys.append(pad_sequence([torch.from_numpy(span.keys) for span in block], batch_first=True))
            size = queries[-1].shape[1], keys[-1].shape[1]
            mask = torch.ones(size, dtype=torch.bool, device=device).tril(num_earlier) if num_earlier else None
            self._masks.append(mask)
        self._real = torch.cat([block.flatten() >= 0 for block in queries]).nonzero().flatten().to(device)
        self._queries, self._keys = _Blocks([block.clamp(min=0) for block in queries], device), _Blocks(keys, device)
        self._scale = scale

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        blocks = zip(self._queries.of(query), self._keys.of(key), self._keys.of(value), self._masks, strict=True)
        outputs = [
            scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=self._scale, enable_gqa=True)
            for q, k, v, mask in blocks
        ]
        return torch.cat([output.transpose(1, 2).flatten(0, 1) for output in outputs]).index_select(0, self._real)


def _blocks(spans: list[Span]) -> Iterator[tuple[int, list[Span]]]:
    """Neighbours with about as many keys before their queries, and the least such number. A prompt stays alone."""
    block: list[Span] = []
    earlier: list[int] = []
    for span in spans:
        own = len(span.keys) - span.length
        if block and not (own and earlier[0] and abs(own - earlier[0]) <= MAX_PADDED_QUERIES):
            yield min(earlier), block
            block, earlier = [], []
        block.append(span)
        earlier.append(own)
    yield min(earlier), block


class _Blocks:
    """Gathers many blocks in one call, so that the backward pass scatters once."""

    def __init__(self, indices: list[Tensor], device: torch.device) -> None:
        self._shapes = [block.shape for block in indices]
        self._indices = torch.cat([block.flatten() for block in indices]).to(device)

    def of(self, tokens: Tensor) -> list[Tensor]:
        """[tokens, heads, head size] gives, for each block, [sequences, heads, tokens, head size]."""
        parts = tokens.index_select(0, self._indices).split([shape.numel() for shape in self._shapes])
        return [part.unflatten(0, shape).transpose(1, 2) for part, shape in zip(parts, self._shapes, strict=True)]
