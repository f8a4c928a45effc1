"""The modules that take the place of Megatron's attention."""

from dataclasses import dataclass
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import ColumnParallelLinear, gather_from_sequence_parallel_region
from megatron.core.transformer.multi_latent_attention import MLASelfAttention
from torch import Tensor

from actors.compute.functions import Rotation
from actors.trainer.model.attention.kernels import Kernel
from actors.trainer.model.router import Balance

LATENT_NORM_EPSILON = 1e-6
"""The epsilon of the norms on the latents. DeepSeek's code and transformers use it whatever the config says."""


@dataclass(kw_only=True)
class PackParams(PackedSeqParams):
    """Takes our kernel and positions through Megatron's layers, whose packing has no shared prefixes or positions."""

    kernel: Kernel
    cos_sin: tuple[Tensor, Tensor]
    """RoPE's cosines and sines, at each token's own position."""
    routes: Tensor | None = None
    """The experts to replay, [tokens, layers, experts a token]."""
    balance: Balance | None = None


class PackedAttention(torch.nn.Module):
    """Replaces Megatron's `core_attention`, and applies RoPE. Tensors are [tokens, 1, heads, head size]."""

    def __init__(self, **_: Any) -> None:
        super().__init__()

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any) -> Tensor:
        pack: PackParams = options["packed_seq_params"]
        return _attend(pack, Rotation.apply(query, *pack.cos_sin), Rotation.apply(key, *pack.cos_sin), value)


class PackedLatentAttention(MLASelfAttention):
    """Megatron's MLA modules with our forward pass, since Megatron's computes RoPE's angles without our positions.

    Without TransformerEngine, Megatron also splits the down projections among tensor-parallel ranks, and then drops
    what the other ranks' heads add to the gradient of the rotated key. Here each rank has them whole.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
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

        def rotate(pairs: Tensor) -> Tensor:  # DeepSeek's RoPE is interleaved: it pairs neighbouring numbers.
            return Rotation.apply(pairs.unflatten(-1, (-1, 2)).mT.flatten(-2), *packed_seq_params.cos_sin)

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
        return self.linear_proj(_attend(packed_seq_params, query, key, value))


class _WholeLinear(torch.nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(weight)

    def forward(self, hidden: Tensor) -> tuple[Tensor, None]:
        return torch.nn.functional.linear(hidden, self.weight), None


def _attend(pack: PackParams, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Runs the micro-batch's kernel, and returns [tokens, 1, heads x value size]."""
    # As a view, the value would keep the whole projection alive until the backward pass.
    query, key, value = (each.squeeze(1).contiguous() for each in (query, key, value))
    if (group := parallel_state.get_context_parallel_group()).size() > 1:  # Queries attend to every rank's keys.
        key, value = (_in_order(gather_from_sequence_parallel_region(each, group=group)) for each in (key, value))
    return pack.kernel(query, key, value).flatten(1).unsqueeze(1)


def _in_order(gathered: Tensor) -> Tensor:
    """Restores the token order after context parallelism, which gives each rank an early and a late piece."""
    pieces = gathered.chunk(2 * parallel_state.get_context_parallel_world_size())
    return torch.cat([*pieces[::2], *pieces[::-2]])
