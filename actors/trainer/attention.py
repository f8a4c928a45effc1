"""Attention over a pack: a prompt attends to itself, and each response to its prompt and to itself.

Both kernels gather the prompt's keys in front of each response's own, and are causal from the bottom right.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

from actors.device import Compute

Kernel = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Query, key and value of shape [tokens, heads, head size] give an output of the query's shape."""


@dataclass
class PackParams(PackedSeqParams):
    """Carries a pack's kernel through Megatron's layers, whose own packing has no shared prompts."""

    kernel: Kernel | None = None


class PackedAttention(torch.nn.Module):
    """Takes the place of Megatron's `core_attention`."""

    def __init__(self, **_: Any) -> None:
        super().__init__()

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any) -> Tensor:
        output = options["packed_seq_params"].kernel(query.squeeze(1), key.squeeze(1), value.squeeze(1))
        return output.flatten(1).unsqueeze(1)  # [tokens, 1, hidden]


def pack_params(lengths: list[list[int]], compute: Compute) -> PackParams:
    kernel = FlashKernel if compute.flash_attention else BlockKernel
    return PackParams(qkv_format="sbhd", kernel=kernel(lengths, compute.device))


def _spans(lengths: list[list[int]]) -> Iterator[tuple[Tensor, list[Tensor]]]:
    """For each family, the indices of its prompt and of its responses that have any token to feed."""
    flat = [length for family in lengths for length in family]
    spans = iter(torch.arange(sum(flat)).split(flat))
    for family in lengths:
        prompt, *responses = (next(spans) for _ in family)
        yield prompt, [response for response in responses if len(response)]


class FlashKernel:
    """One variable-length FlashAttention call for the whole pack."""

    def __init__(self, lengths: list[list[int]], device: torch.device) -> None:
        queries, keys = [], []
        for prompt, responses in _spans(lengths):
            queries += [prompt, *responses]
            keys += [prompt, *(torch.cat([prompt, response]) for response in responses)]
        self._keys = torch.cat(keys).to(device)
        self._bounds = [
            torch.tensor([0, *accumulate(map(len, spans))], dtype=torch.int32, device=device)
            for spans in (queries, keys)
        ]
        self._longest = [max(map(len, spans)) for spans in (queries, keys)]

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
            window_size=(-1, 0),
            enable_gqa=True,
        )
        assert isinstance(output, Tensor)
        return output


class BlockKernel:
    """Plain torch: a call for each prompt, and one for all of its responses, which are padded only in here."""

    def __init__(self, lengths: list[list[int]], device: torch.device) -> None:
        queries, keys, real = [], [], []  # each [sequences, tokens]
        self._masks: list[Tensor | None] = []
        for prompt, responses in _spans(lengths):
            queries.append(prompt[None])
            keys.append(prompt[None])
            real.append(torch.ones(1, len(prompt), dtype=torch.bool))
            self._masks.append(None)
            if responses:
                # Padding comes last, so causality alone hides it from every real token.
                padded = torch.nn.utils.rnn.pad_sequence(responses, batch_first=True, padding_value=-1)
                queries.append(padded.clamp(min=0))
                keys.append(torch.cat([prompt.expand(len(responses), -1), queries[-1]], dim=1))
                real.append(padded >= 0)
                visible = torch.ones(padded.shape[1], keys[-1].shape[1], dtype=torch.bool, device=device)
                self._masks.append(visible.tril(diagonal=len(prompt)))
        self._queries, self._keys = _Blocks(queries, device), _Blocks(keys, device)
        self._real = torch.cat([block.flatten() for block in real]).nonzero().flatten().to(device)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        blocks = zip(self._queries.of(query), self._keys.of(key), self._keys.of(value), self._masks, strict=True)
        outputs = [
            scaled_dot_product_attention(q, k, v, attn_mask=mask, is_causal=mask is None, enable_gqa=True)
            for q, k, v, mask in blocks
        ]
        return torch.cat([output.transpose(1, 2).flatten(0, 1) for output in outputs]).index_select(0, self._real)


class _Blocks:
    """Gathers many blocks in one call, so that the backward pass scatters once."""

    def __init__(self, indices: list[Tensor], device: torch.device) -> None:
        self._shapes = [block.shape for block in indices]
        self._indices = torch.cat([block.flatten() for block in indices]).to(device)

    def of(self, tokens: Tensor) -> list[Tensor]:
        """[tokens, heads, head size] gives, for each block, [sequences, heads, tokens, head size]."""
        parts = tokens.index_select(0, self._indices).split([shape.numel() for shape in self._shapes])
        return [part.unflatten(0, shape).transpose(1, 2) for part, shape in zip(parts, self._shapes, strict=True)]
