"""A mixture of experts with stacked weights and grouped GEMMs, so that more experts launch no more kernels."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear, all_to_all
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from torch import Tensor
from torch.nn.functional import grouped_mm

from actors.compute.device import Compute
from actors.compute.functions import ClampedSwiGLU, SwiGLU
from actors.compute.fusion import already_added, fused, main_grad
from actors.trainer.model.router import Balance, Router
from tandem.models.layers.mlp import ClampedExperts, Experts


class MixtureOfExperts(torch.nn.Module):
    """Takes the place of Megatron's MoELayer, which without TransformerEngine runs its experts one by one."""

    def __init__(self, config: TransformerConfig, kind: Experts, compute: Compute, **_: Any) -> None:
        super().__init__()
        self._group, self._compute = parallel_state.get_expert_model_parallel_group(), compute
        num_local, hidden = kind.number // self._group.size(), config.hidden_size
        self.numbers = range(self._group.rank() * num_local, (self._group.rank() + 1) * num_local)
        """The global numbers of this rank's experts."""
        self.router = Router(kind, hidden, compute)
        self._kind, linear = kind, BiasedGroupedLinear if isinstance(kind, ClampedExperts) else GroupedLinear
        self.linear_fc1 = linear(num_local, hidden, 2 * kind.ffn_size, compute)
        self.linear_fc2 = linear(num_local, kind.ffn_size, hidden, compute)
        self.shared_experts: Any = _shared_mlp(config, kind.shared_size) if kind.shared_size else None
        if self.shared_experts and kind.shared_gate:
            self.shared_experts.gate_weight = torch.nn.Parameter(self.router.weight.new_empty(1, hidden))
        self._all_numbers = torch.arange(kind.number, device=compute.device)
        self.routing: tuple[Tensor | None, Balance | None] = None, None
        """The router's further inputs. Megatron's layer passes none, so the model sets them before each call."""

    def forward(self, hidden: Tensor, **_: Any) -> tuple[Tensor, None]:
        tokens = hidden.flatten(0, -2)
        weights, chosen = self.router(tokens, *self.routing)
        routes = _Routes(chosen, self._all_numbers)
        # The all-to-all needs its sizes on the host. Their copy starts now, and overlaps with the work below.
        exchange = self._begin_exchange(routes.ends) if self._group.size() > 1 else None
        rows, weights = routes.permute(tokens), weights.flatten().gather(0, routes.order)[:, None]
        shared = self._shared(hidden) if self.shared_experts else None
        rows = exchange(rows, weights) if exchange else self._experts(rows, weights, routes.ends)
        output = routes.unpermute(rows).view_as(hidden)
        return output if shared is None else output + shared, None

    def _shared(self, hidden: Tensor) -> Tensor:
        output = self.shared_experts(hidden)[0]
        return output * (hidden @ self.shared_experts.gate_weight.T).sigmoid() if self._kind.shared_gate else output

    def _experts(self, rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        """Runs the local experts. Routing weights apply before the second GEMM, so its output need not be saved."""
        if isinstance(kind := self._kind, ClampedExperts):
            at = torch.arange(len(rows), device=rows.device)[:, None]
            one_hot = ((torch.nn.functional.pad(ends[:-1], (1, 0)) <= at) & (at < ends)).to(rows.dtype)
            inner = ClampedSwiGLU.apply(self.linear_fc1(rows, ends, one_hot), weights, kind.alpha, kind.limit)
            return self.linear_fc2(inner, ends, (one_hot * weights).to(rows.dtype))
        return self.linear_fc2(SwiGLU.apply(self.linear_fc1(rows, ends), weights), ends)

    def _begin_exchange(self, ends: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
        """Returns a function like `_experts` that sends each row to its expert's rank and back."""
        group, num_local = self._group, len(self.numbers)
        sent = ends.diff(prepend=ends.new_zeros(1))
        received = torch.empty_like(sent)  # [ranks x local experts]
        dist.all_to_all_single(received, sent, group=group)
        sizes = self._compute.download(torch.stack([sent, received]).view(2, -1, num_local).sum(dim=2))

        def exchange(rows: Tensor, weights: Tensor) -> Tensor:
            to_each, from_each = sizes().tolist()
            rows, weights = (all_to_all(group, each, from_each, to_each) for each in (rows, weights))
            chosen = (self._all_numbers % num_local).repeat_interleave(received, output_size=len(rows))
            routes = _Routes(chosen[:, None], self._all_numbers[:num_local])
            rows = routes.permute(rows)
            rows = self._experts(rows, routes.permute(weights), routes.ends)
            return all_to_all(group, routes.unpermute(rows), to_each, from_each)

        return exchange


class GroupedLinear(torch.nn.Module):
    def __init__(self, number: int, inputs: int, outputs: int, compute: Compute) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(
            torch.empty(number, outputs, inputs, dtype=compute.dtype, device=compute.device)
        )

    def forward(self, rows: Tensor, ends: Tensor) -> Tensor:
        return grouped_product(rows, self.weight, ends)


class BiasedGroupedLinear(torch.nn.Module):
    """gpt-oss's form, in which each expert has a bias, and a row of its weight for each input."""

    def __init__(self, number: int, inputs: int, outputs: int, compute: Compute) -> None:
        super().__init__()
        new = partial(torch.empty, dtype=compute.dtype, device=compute.device)
        self.weight, self.bias = map(torch.nn.Parameter, (new(number, inputs, outputs), new(number, outputs)))

    def forward(self, rows: Tensor, ends: Tensor, of_biases: Tensor) -> Tensor:
        """`of_biases` has each row's factor for each expert's bias. Indexing would add their gradients by atomics."""
        return torch.addmm(_GroupedProduct.apply(rows, self.weight, ends, True), of_biases, self.bias)


def grouped_product(rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """Expert n takes the rows from `ends[n - 1]` to `ends[n]`."""
    return _GroupedProduct.apply(rows, weight, ends, False)


class _Routes:
    """The permutation from tokens to rows and back. A row is a token at one of its experts, sorted by expert."""

    def __init__(self, chosen: Tensor, numbers: Tensor) -> None:
        in_order, self.order = chosen.flatten().sort(stable=True)
        self.ends = torch.searchsorted(in_order, numbers, right=True, out_int32=True)
        self.token_of_row, self.rows_of_token = self.order // chosen.shape[1], self.order.argsort().view_as(chosen)

    def permute(self, tokens: Tensor) -> Tensor:
        return _Route.apply(tokens, self, True)

    def unpermute(self, rows: Tensor) -> Tensor:
        """Adds up each token's rows."""
        return _Route.apply(rows, self, False)


class _Route(torch.autograd.Function):
    """Permutes or unpermutes, and each is the other's gradient. Both only gather, while autograd would use atomics."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, routes: _Routes, permuting: bool) -> Tensor:
        ctx.back = routes, not permuting
        return values.index_select(0, routes.token_of_row) if permuting else _sum_of(values, routes.rows_of_token)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Route.apply(gradient, *ctx.back), None, None


@fused
def _sum_of(rows: Tensor, indices: Tensor) -> Tensor:
    return rows[indices].sum(dim=1)


class _GroupedProduct(torch.autograd.Function):
    """`weight` is [experts, outputs, inputs], or if `transposed`, [experts, inputs, outputs]."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, ends: Tensor, transposed: bool) -> Tensor:
        ctx.weight, ctx.transposed = weight, transposed  # A saved tensor would come back without its main_grad.
        ctx.save_for_backward(rows, ends)
        right = weight if transposed else weight.mT
        return grouped_mm(rows, right, offs=ends) if len(rows) else rows.new_empty(0, right.shape[2])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        (rows, ends), weight, gradient = ctx.saved_tensors, ctx.weight, gradient.contiguous()
        right, factors = (weight.mT, (rows.T, gradient)) if ctx.transposed else (weight, (gradient.T, rows))
        of_rows = grouped_mm(gradient, right, offs=ends) if len(rows) else torch.empty_like(rows)
        if not weight.requires_grad:
            return of_rows, None, None, None
        total = main_grad(weight) if weight.is_leaf else torch.zeros_like(weight)  # An adapter's are computed.
        if len(rows):
            _add_where_used(total, grouped_mm(*factors, offs=ends), ends)
        return of_rows, already_added(weight) if weight.is_leaf else total, None, None


@fused
def _add_where_used(total: Tensor, gradient: Tensor, ends: Tensor) -> None:
    """Skips experts that got no rows, since on Blackwell torch leaves their gradient uninitialized."""
    used = ends > torch.nn.functional.pad(ends[:-1], (1, 0))
    total.add_(gradient.where(used[:, None, None], 0))


def _shared_mlp(config: TransformerConfig, size: int) -> torch.nn.Module:
    config = copy.copy(config)
    config.ffn_hidden_size = size
    linears = MLPSubmodules(linear_fc1=ColumnParallelLinear, linear_fc2=RowParallelLinear)
    return MLP(config, linears, ffn_hidden_size=size, tp_group=parallel_state.get_tensor_model_parallel_group())
