"""Parts of the model with a backward pass by hand. They keep less, and pass over memory less often, than autograd."""

from typing import Any

import torch
from torch import Tensor

from actors.rotary import rotated


class Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return rotated(heads, cos, sin)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return rotated(gradient, cos, sin, direction=-1), None, None


class Logprobs(torch.autograd.Function):
    """Of `targets`, each by the logits of its row. The kept log-probs become the gradient in their place."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, rows: Tensor, targets: Tensor) -> Tensor:
        ctx.save_for_backward(logprobs := logits.log_softmax(dim=1), rows, targets)
        return logprobs[rows, targets]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        logprobs, rows, targets = ctx.saved_tensors
        by_row = gradient.new_zeros(len(logprobs)).index_add_(0, rows, gradient)
        return logprobs.exp_().mul_(-by_row[:, None]).index_put_((rows, targets), gradient, accumulate=True), None, None


class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: Tensor) -> Tensor:
        ctx.save_for_backward(both)
        gate, up = both.chunk(2, dim=-1)
        return torch.nn.functional.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        [both] = ctx.saved_tensors
        (gate, up), (of_gate, of_up) = both.chunk(2, dim=-1), (result := torch.empty_like(both)).chunk(2, dim=-1)
        torch.ops.aten.silu.out(gate, out=of_up).mul_(gradient)
        torch.ops.aten.silu_backward.grad_input(gradient, gate, grad_input=of_gate).mul_(up)
        return result


class RMSNorm(torch.autograd.Function):
    """For float32 on a CPU, where torch has a fused kernel only for layer norm."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        scale = (
            torch.linalg.vector_norm(hidden, dim=-1, keepdim=True).square_().div_(len(weight)).add_(epsilon).rsqrt_()
        )
        ctx.save_for_backward(hidden, weight, scale)
        return (hidden * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        hidden, weight, scale = ctx.saved_tensors
        gradient, mean, scale = gradient.contiguous(), torch.zeros_like(scale), scale.contiguous()
        of_hidden, of_weight, _ = torch.ops.aten.native_layer_norm_backward(
            gradient, hidden, weight.shape, mean, scale, weight, None, [True, True, False]
        )
        # With a mean of 0, layer norm's gradient differs only in having the part that flows through the mean taken off.
        return of_hidden.add_(scale * (gradient @ weight)[..., None], alpha=1 / len(weight)), of_weight, None
