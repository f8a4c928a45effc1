"""Chooses each token's experts, or replays a server's choice, and adds the load-balancing loss."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from actors.compute.device import Compute
from actors.compute.fusion import add_product, already_added, float32_product, fused, main_grad
from tandem.models.layers.mlp import ClampedExperts, Experts


@dataclass(frozen=True)
class Balance:
    """The inputs of the load-balancing loss, for this rank's tokens."""

    sequence: Tensor  # [tokens]
    weight: Tensor  # [tokens]; 0 for padding
    num_sequences: int
    total: Tensor
    """The backward pass adds each layer's loss to this. The forward pass may run twice."""


class Router(torch.nn.Module):
    """`expert_bias` stays as it was loaded.

    Megatron's router rates a group by its best `topk // group_topk` experts instead of two, and always normalizes.
    """

    def __init__(self, experts: Experts, hidden_size: int, compute: Compute) -> None:
        super().__init__()
        self._experts = experts
        self.weight = torch.nn.Parameter(
            torch.empty(experts.number, hidden_size, dtype=compute.dtype, device=compute.device)
        )
        has_bias = isinstance(experts, ClampedExperts)
        self.bias = torch.nn.Parameter(self.weight.new_empty(experts.number)) if has_bias else None
        self.expert_bias: Tensor | None
        self.register_buffer("expert_bias", torch.zeros(experts.number) if experts.biased else None)

    def forward(self, tokens: Tensor, replayed: Tensor | None, balance: Balance | None) -> tuple[Tensor, Tensor]:
        """Returns the chosen experts' weights and their numbers, each [tokens, experts per token].

        `replayed` has the numbers plus 1. The weights are still our own, so that the router has a gradient.
        """
        experts, logits = self._experts, _Float32Linear.apply(tokens, self.weight)
        logits = logits if self.bias is None else logits + self.bias
        scores = logits.softmax(-1) if experts.score == "softmax" else logits.sigmoid()
        chosen = self._choose(scores.detach())
        if replayed is not None:
            chosen = chosen.where(replayed == 0, replayed - 1)
        weights = scores.gather(1, chosen)
        if experts.normalized:
            weights = _Normalize.apply(weights)
        if balance and torch.is_grad_enabled():
            weights = _WithLoss.apply(weights, self._balance_loss(scores, chosen, balance), balance.total)
        return weights if experts.scale == 1 else weights * experts.scale, chosen

    def _choose(self, scores: Tensor) -> Tensor:
        experts, ranking = self._experts, scores if self.expert_bias is None else scores + self.expert_bias
        if experts.groups_per_token < experts.num_groups:
            groups = ranking.unflatten(1, (experts.num_groups, -1))
            worst = groups.topk(2).values.sum(-1).topk(experts.num_groups - experts.groups_per_token, largest=False)
            ranking = groups.scatter(1, worst.indices[..., None].expand(-1, -1, groups.shape[2]), -torch.inf).flatten(1)
        return ranking.topk(experts.per_token, sorted=False).indices

    def _balance_loss(self, scores: Tensor, chosen: Tensor, balance: Balance) -> Tensor:
        """DeepSeek-V3's sequence-wise loss. Unlike one over a micro-batch, it is the same in any layout."""
        experts, is_real = self._experts, (balance.weight > 0).float()
        loads = torch.zeros_like(scores).scatter_(1, chosen, is_real[:, None].expand_as(chosen))
        counts = scores.new_zeros(balance.num_sequences, experts.number).index_add_(0, balance.sequence, loads)
        if (group := parallel_state.get_tensor_and_context_parallel_group()).size() > 1:
            dist.all_reduce(counts, group=group)
        by_token = (scores * counts[balance.sequence]).sum(-1) / scores.sum(-1)
        return (balance.weight * by_token).sum() * experts.number / experts.per_token


class _WithLoss(torch.autograd.Function):
    """Passes values on, and in the backward pass treats `loss` as a term of the whole loss."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, loss: Tensor, total: Tensor) -> Tensor:
        ctx.loss, ctx.total = loss.detach(), total
        return values.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        ctx.total += ctx.loss
        return gradient, torch.ones_like(ctx.loss), None


class _Float32Linear(torch.autograd.Function):
    """The router's linear layer, with a float32 result, since rounding would change which experts are chosen."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor) -> Tensor:
        ctx.weight = weight
        ctx.save_for_backward(tokens)
        return float32_product(tokens, weight.T)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        [tokens] = ctx.saved_tensors
        gradient = gradient.to(tokens.dtype)
        if not ctx.weight.requires_grad:
            return gradient @ ctx.weight, None
        add_product(main_grad(ctx.weight), gradient.T, tokens)
        return gradient @ ctx.weight, already_added(ctx.weight)


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor) -> Tensor:
        ctx.save_for_backward(weights)
        return _normalized(weights)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _normalized_backward(gradient, *ctx.saved_tensors)


@fused
def _normalized(weights: Tensor) -> Tensor:
    return weights / (weights.sum(-1, keepdim=True) + 1e-20)


@fused
def _normalized_backward(gradient: Tensor, weights: Tensor) -> Tensor:
    total = weights.sum(-1, keepdim=True) + 1e-20
    return (gradient - (gradient * weights).sum(-1, keepdim=True) / total) / total
