"""Operations with a hand-written backward pass, which saves fewer tensors and reads less memory than autograd's."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from actors.compute.fusion import fused


def rotated(heads: Tensor, cos: Tensor, sin: Tensor, direction: int = 1) -> Tensor:
    """Rotates number i of a head's first half with number i of the second. `cos` and `sin` have two equal halves."""
    (first, second), result = heads.chunk(2, dim=-1), heads * cos
    half = first.shape[-1]
    result[..., :half].addcmul_(second, sin[..., :half], value=-direction)
    result[..., half:].addcmul_(first, sin[..., :half], value=direction)
    return result


_rotated = fused(rotated)


def recomputable(function: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    """Calls a cheap function that saves its input, so that a `FrugalLinear` need not save the result."""
    vars(result := function(inputs))["recompute"] = partial(function, inputs.detach())
    return result


class FrugalLinear(torch.autograd.Function):
    """`linear`, for LoRA's A. The frozen matrix beside it saves no input, so this one avoids that too where it can."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.recompute = vars(inputs).get("recompute")
        ctx.save_for_backward(weight, None if ctx.recompute else inputs)
        return linear(inputs, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        (weight, inputs), recompute, ctx.recompute = ctx.saved_tensors, ctx.recompute, None
        inputs = recompute() if recompute else inputs
        return gradient @ weight, gradient.flatten(0, -2).T @ inputs.flatten(0, -2)


class Rotation(torch.autograd.Function):
    """Applies RoPE. Its backward pass is the opposite rotation."""

    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotated(heads, cos, sin)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotated(gradient, cos, sin, direction=-1), None, None


class SwiGLU(torch.autograd.Function):
    """Computes `silu(gate) * up` from their concatenation. `weights` is an optional float32 column that scales rows."""

    @staticmethod
    def forward(ctx: Any, both: Tensor, weights: Tensor | None) -> Tensor:
        ctx.save_for_backward(both, weights)
        return _swiglu(both, weights)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        return _swiglu_backward(gradient, *ctx.saved_tensors)


@fused
def _swiglu(both: Tensor, weights: Tensor | None) -> Tensor:
    gate, up = both.chunk(2, dim=-1)
    result = silu(gate).mul_(up)
    return result if weights is None else result.mul_(weights)


@fused
def _swiglu_backward(gradient: Tensor, both: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor | None]:
    gate, up = both.chunk(2, dim=-1)
    of_gate, of_up = torch.ops.aten.silu_backward(gradient, gate).mul_(up), silu(gate).mul_(gradient)
    if weights is None:
        return torch.cat([of_gate, of_up], dim=-1), None
    of_weights = (of_up.float() * up).sum(dim=-1, keepdim=True)
    return torch.cat([of_gate, of_up], dim=-1).mul_(weights), of_weights


class ClampedSwiGLU(torch.autograd.Function):
    """gpt-oss's activation, from interleaved gates and ups. `weights` is a float32 column that scales rows."""

    @staticmethod
    def forward(ctx: Any, both: Tensor, weights: Tensor, alpha: float, limit: float) -> Tensor:
        ctx.constants = alpha, limit
        ctx.save_for_backward(both, weights)
        return _clamped(both, weights, alpha, limit)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        return *_clamped_backward(gradient, *ctx.saved_tensors, *ctx.constants), None, None


@fused
def _clamped(both: Tensor, weights: Tensor, alpha: float, limit: float) -> Tensor:
    gate, up = both[:, ::2].float().clamp(max=limit), both[:, 1::2].float().clamp(-limit, limit)
    return (gate * (alpha * gate).sigmoid() * (up + 1) * weights).to(both.dtype)


@fused
def _clamped_backward(
    gradient: Tensor, both: Tensor, weights: Tensor, alpha: float, limit: float
) -> tuple[Tensor, Tensor]:
    raw_gate, raw_up = both[:, ::2].float(), both[:, 1::2].float()
    gate, up = raw_gate.clamp(max=limit), raw_up.clamp(-limit, limit) + 1
    sigmoid = (alpha * gate).sigmoid()
    of_up, of_gate = gradient * gate * sigmoid, gradient * up * sigmoid * (1 + alpha * gate * (1 - sigmoid))
    of_both = torch.stack([of_gate * (raw_gate <= limit), of_up * (raw_up.abs() <= limit)], dim=-1).flatten(1)
    return (of_both * weights).to(both.dtype), (of_up * up).sum(dim=-1, keepdim=True)


class CpuRMSNorm(torch.autograd.Function):
    """RMSNorm for float32 on a CPU, where torch has a fused kernel only for layer norm."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        mean_square = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True).square_().div_(len(weight))
        scale = mean_square.add_(epsilon).rsqrt_()
        ctx.save_for_backward(hidden, weight, scale)
        return (hidden * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        hidden, weight, scale = ctx.saved_tensors
        gradient, mean, scale = gradient.contiguous(), torch.zeros_like(scale), scale.contiguous()
        of_hidden, of_weight, _ = torch.ops.aten.native_layer_norm_backward(
            gradient, hidden, weight.shape, mean, scale, weight, None, [True, ctx.needs_input_grad[1], False]
        )
        # With a mean of 0, layer norm's gradient differs only by the term through the mean, so that is added back.
        return of_hidden.add_(scale * (gradient @ weight)[..., None], alpha=1 / len(weight)), of_weight, None
