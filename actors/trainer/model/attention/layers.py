"""The modules that take the place of Megatron's attention."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import (
    ColumnParallelLinear,
    copy_to_tensor_model_parallel_region,
    gather_from_sequence_parallel_region,
    reduce_from_tensor_model_parallel_region,
)
from megatron.core.tensor_parallel.mappings import all_gather_last_dim_from_tensor_parallel_region
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.multi_latent_attention import MLASelfAttention
from torch import Tensor

from actors.compute.functions import Rotation
from actors.trainer.model.attention.kernels import Kernel
from actors.trainer.model.attention.recurrence import Recurrence
from actors.trainer.model.router import Balance
from tandem.models.layers.attention import Attention, GroupedQueryAttention

LATENT_NORM_EPSILON = 1e-6
"""The epsilon of the norms on the latents. DeepSeek's code and transformers use it whatever the config says."""


@dataclass(kw_only=True)
class PackParams(PackedSeqParams):
    """Takes our kernels and positions through Megatron's layers, whose packing has no shared prefixes or positions."""

    kernels: Mapping[Attention, Kernel]
    cos_sin: Mapping[Attention, tuple[Tensor, Tensor]]
    """RoPE's cosines and sines, at each token's own position."""
    recurrence: Recurrence | None = None
    routes: Tensor | None = None
    """The experts to replay, [tokens, layers, experts a token]."""
    balance: Balance | None = None


class PackedAttention(SelfAttention):
    """Megatron's modules for grouped-query attention, with our forward pass. Heads are [tokens, 1, heads, size]."""

    def __init__(self, config: Any, *arguments: Any, kind: GroupedQueryAttention, **options: Any) -> None:
        super().__init__(config, *arguments, **options)
        self._kind, self._group = kind, parallel_state.get_tensor_model_parallel_group()
        self._sharing = max(1, self._group.size() // config.num_query_groups)
        """How many ranks use each key-value head."""
        self._num_heads = config.num_attention_heads // self._group.size()
        self._num_kv_heads = max(1, config.num_query_groups // self._group.size())
        new = self.linear_proj.weight.new_empty
        self.sinks = torch.nn.Parameter(new(self._num_heads)) if kind.sinks else None
        if kind.output_bias:
            self.linear_proj.bias = torch.nn.Parameter(new(config.hidden_size))
        if kind.norm_spans_heads:
            self.q_layernorm = _NormOverHeads(config, config.num_attention_heads, self._num_heads)
            self.k_layernorm = _NormOverHeads(config, config.num_query_groups, self._num_kv_heads)

    def forward(self, hidden: Tensor, *, packed_seq_params: PackParams, **_: Any) -> tuple[Tensor, Tensor | None]:
        query, key, value = self._project(hidden)
        query, gate = query.chunk(2, dim=-1) if self._kind.gated else (query, None)
        if self._kind.qk_norm:
            query, key = self.q_layernorm(query), self.k_layernorm(key)
        query, key = (self._rotate(each, *packed_seq_params.cos_sin[self._kind]) for each in (query, key))
        output = _attend(packed_seq_params.kernels[self._kind], query, key, value, self.sinks)
        return self.linear_proj(output if gate is None else output * gate.sigmoid().flatten(2))

    def _project(self, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        size, mixed, sharing = self.config.kv_channels, self.linear_qkv(hidden)[0], self._sharing
        if sharing > 1:  # This rank has only some rows of its key-value head's block.
            blocks = all_gather_last_dim_from_tensor_parallel_region(mixed).chunk(self.config.num_query_groups, dim=-1)
            mixed = blocks[self._group.rank() // sharing]
        mixed = mixed.unflatten(-1, (self._num_kv_heads, -1))
        query, key, value = mixed.split([mixed.shape[-1] - 2 * size, size, size], dim=-1)
        if sharing > 1:
            query = query.chunk(sharing, dim=-1)[self._group.rank() % sharing]
        return query.reshape(len(query), 1, self._num_heads, -1), key, value

    def _rotate(self, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if (size := cos.shape[-1]) == heads.shape[-1]:
            return _rotated(heads, cos, sin, self._kind.interleaved)
        rotary, plain = heads.split([size, heads.shape[-1] - size], dim=-1)
        return torch.cat([_rotated(rotary, cos, sin, self._kind.interleaved), plain], dim=-1)


class _NormOverHeads(torch.nn.Module):
    """An RMS norm over the heads of all tensor-parallel ranks. Each rank has the whole weight."""

    def __init__(self, config: Any, num_heads: int, num_own: int) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.empty(num_heads * config.kv_channels, dtype=config.params_dtype))
        self._epsilon, self._size = config.layernorm_epsilon, config.tensor_model_parallel_size
        first = parallel_state.get_tensor_model_parallel_rank() * num_heads // self._size
        self._own = slice(first, first + num_own)

    def forward(self, heads: Tensor) -> Tensor:
        norm = torch.linalg.vector_norm(heads, dim=(-2, -1), keepdim=True, dtype=torch.float32)
        total = copy_to_tensor_model_parallel_region(reduce_from_tensor_model_parallel_region(norm.square()))
        scale = (total / (self._size * heads[0].numel()) + self._epsilon).rsqrt()
        return (heads * scale).to(heads.dtype) * self.weight.view(-1, heads.shape[-1])[self._own]


class PackedLatentAttention(MLASelfAttention):
    """Megatron's MLA modules with our forward pass, since Megatron's computes RoPE's angles without our positions.

    Without TransformerEngine, Megatron also splits the down projections among tensor-parallel ranks, and then drops
    what the other ranks' heads add to the gradient of the rotated key. Here each rank has them whole.
    """

    def __init__(self, *arguments: Any, kind: Attention, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._kind = kind
        for name in ("linear_q_down_proj", "linear_kv_down_proj"):
            if isinstance(divided := getattr(self, name, None), ColumnParallelLinear):
                setattr(self, name, _WholeLinear(divided.weight.new_empty(divided.output_size, divided.input_size)))
        for name in ("q_layernorm", "kv_layernorm", "linear_q_up_proj", "linear_kv_up_proj"):
            if hasattr(module := getattr(self, name, None), "eps"):
                module.eps = LATENT_NORM_EPSILON  # type: ignore[union-attr]

    def _resolve_qk_norm_config(self, submodules: Any) -> dict[str, Any]:
        """Leaves the spec unchanged. megatron-core 0.21 would put a norm before queries that are not compressed."""
        return vars(submodules)

    def forward(self, hidden: Tensor, *, packed_seq_params: PackParams, **_: Any) -> tuple[Tensor, None]:
        config, heads = self.config, (self.num_attention_heads_per_partition, -1)
        plain_size, rope_size = config.qk_head_dim, config.qk_pos_emb_head_dim

        def rotate(pairs: Tensor) -> Tensor:
            return _rotated(pairs, *packed_seq_params.cos_sin[self._kind], interleaved=True)

        if config.q_lora_rank:
            query = self.linear_q_up_proj(self.q_layernorm(self.linear_q_down_proj(hidden)[0]))[0]
        else:
            query = self.linear_q_proj(hidden)[0]
        plain, rotary = query.unflatten(-1, heads).split([plain_size, rope_size], dim=-1)
        query = torch.cat([plain, rotate(rotary)], dim=-1)

        latent, rotary = self.linear_kv_down_proj(hidden)[0].split([config.kv_lora_rank, rope_size], dim=-1)
        if config.sequence_parallel:
            rotary = gather_from_sequence_parallel_region(rotary.contiguous())
        both = self.linear_kv_up_proj(self.kv_layernorm(latent.contiguous()))[0].unflatten(-1, heads)
        plain, value = both.split([plain_size, config.v_head_dim], dim=-1)
        key = torch.cat([plain, rotate(rotary[:, :, None]).expand(-1, -1, heads[0], -1)], dim=-1)
        return self.linear_proj(_attend(packed_seq_params.kernels[self._kind], query, key, value))


class _WholeLinear(torch.nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(weight)

    def forward(self, hidden: Tensor) -> tuple[Tensor, None]:
        return torch.nn.functional.linear(hidden, self.weight), None


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Interleaved pairs are sorted into two halves, and stay so, since queries and keys are sorted alike."""
    return Rotation.apply(heads.unflatten(-1, (-1, 2)).mT.flatten(-2) if interleaved else heads, cos, sin)


def _attend(kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None) -> Tensor:
    """Runs the micro-batch's kernel, and returns [tokens, 1, heads x value size]."""
    # As a view, the value would keep the whole projection alive until the backward pass.
    query, key, value = (each.squeeze(1).contiguous() for each in (query, key, value))
    if (group := parallel_state.get_context_parallel_group()).size() > 1:  # Queries attend to every rank's keys.
        key, value = (_in_order(gather_from_sequence_parallel_region(each, group=group)) for each in (key, value))
    return kernel(query, key, value, sinks).flatten(1).unsqueeze(1)


def _in_order(gathered: Tensor) -> Tensor:
    """Restores the token order after context parallelism, which gives each rank an early and a late piece."""
    pieces = gathered.chunk(2 * parallel_state.get_context_parallel_world_size())
    return torch.cat([*pieces[::2], *pieces[::-2]])
