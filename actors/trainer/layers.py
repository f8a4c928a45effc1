"""The two layers in which Megatron would compute something else than transformers does."""

from typing import Any

import torch
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer.multi_latent_attention import MLASelfAttention
from torch import Tensor

from actors.trainer.attention import PackParams
from tandem.models.architecture import Experts

LATENT_NORM_EPSILON = 1e-6
"""DeepSeek's own code and transformers use it whatever the config says."""


class Router(torch.nn.Module):
    """Megatron's rates a group by its best `topk // group_topk` experts, not two, and always normalizes a sigmoid.

    There is no auxiliary loss, and the bias stays as it was loaded.
    """

    def __init__(self, experts: Experts, weight: Tensor) -> None:
        super().__init__()
        self._experts, self.weight = experts, weight
        self.expert_bias: Tensor | None
        self.register_buffer("expert_bias", torch.zeros(experts.number) if experts.biased else None)

    def forward(self, hidden: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        """Each [tokens, experts]: the weights, which are 0 for most, and which are chosen."""
        experts = self._experts
        logits = torch.nn.functional.linear(hidden.flatten(0, -2).float(), self.weight.float())
        scores = logits.softmax(-1) if experts.score == "softmax" else logits.sigmoid()
        merits = scores.detach() if self.expert_bias is None else scores.detach() + self.expert_bias
        if experts.groups_per_token < experts.num_groups:
            groups = merits.unflatten(1, (experts.num_groups, -1))
            allowed = _best(groups.topk(2).values.sum(-1), experts.groups_per_token)
            merits = groups.masked_fill(~allowed[..., None], -torch.inf).flatten(1)
        chosen = _best(merits, experts.per_token)
        weights = scores * chosen
        if experts.normalized:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return weights * experts.scale, chosen


def _best(merits: Tensor, number: int) -> Tensor:
    return torch.zeros_like(merits, dtype=torch.bool).scatter_(1, merits.topk(number, sorted=False).indices, True)


class LatentAttention(MLASelfAttention):
    """Megatron's makes its own angles, and numbers a pack's tokens from 0.

    Without TransformerEngine it also divides the projections to the latents among tensor-parallel ranks, and then
    drops what the other ranks' heads add to the gradient of the rotated key. Here each rank has them whole.
    """

    def __init__(self, *arguments: Any, magnitude: float, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.rotary_pos_emb = _GivenAngles(magnitude)
        for name in ("linear_q_down_proj", "linear_kv_down_proj"):
            if isinstance(divided := getattr(self, name, None), ColumnParallelLinear):
                setattr(self, name, _WholeLinear(divided.weight.new_empty(divided.output_size, divided.input_size)))
        for name in ("q_layernorm", "kv_layernorm", "linear_q_up_proj", "linear_kv_up_proj"):
            if hasattr(module := getattr(self, name, None), "eps"):
                module.eps = LATENT_NORM_EPSILON  # type: ignore[union-attr]

    def _resolve_qk_norm_config(self, submodules: Any) -> dict[str, Any]:
        """The spec as it is. megatron-core 0.21 would put a norm before queries that are not compressed."""
        return vars(submodules)

    def get_query_key_value_tensors(self, hidden: Tensor, _: None, __: None, pack: PackParams, **___: Any) -> Any:
        self.rotary_pos_emb.angles = pack.angles
        return super().get_query_key_value_tensors(hidden)


class _WholeLinear(torch.nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(weight)

    def forward(self, hidden: Tensor) -> tuple[Tensor, None]:
        return torch.nn.functional.linear(hidden, self.weight), None


class _GivenAngles(torch.nn.Module):
    """Answers as Megatron's YaRN embedding does."""

    def __init__(self, magnitude: float) -> None:
        super().__init__()
        self._magnitude = magnitude
        self.angles: Tensor | None = None

    def get_rotary_seq_len(self, *_: Any) -> None:
        """Only `forward` would use it."""

    def forward(self, *_: Any, **__: Any) -> tuple[Tensor | None, float]:
        return self.angles, self._magnitude
