"""What saves a GPU passes over its memory: compiled element-wise code, and products that add to a gradient in place."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from actors.compute import cpu_matmul

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

MAX_VARIANTS = 64
"""A function is compiled for each width that it meets. Past torch's own limit of 8, it would run uncompiled."""


@cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Only the dimensions that `any_size` has marked may vary, so all others are constants in its kernels."""
    torch._dynamo.config.recompile_limit = MAX_VARIANTS
    return torch.compile(function, dynamic=False)


def any_size(tensor: Tensor, *dimensions: int) -> Tensor:
    for dimension in dimensions:
        torch._dynamo.maybe_mark_dynamic(tensor, dimension)
    return tensor


def fused(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """On a GPU it is compiled once, for any size of its tensors' first dimension. It has no gradient.

    A CPU runs it as it is, since compiling there needs a C++ compiler. So does a single row, which torch would
    compile for again.
    """

    @wraps(function)
    def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        if any(isinstance(each, Tensor) and (each.is_cpu or len(each) < 2) for each in arguments):
            return function(*arguments, **options)
        marked = (any_size(each.detach(), 0) if isinstance(each, Tensor) else each for each in arguments)
        return compiled(function)(*marked, **options)

    return call


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total` is float32."""
    if total.is_cpu:
        cpu_matmul.add_product(total, left, right)
    elif left.dtype == total.dtype:
        total.addmm_(left, right)
    else:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)


def float32_product(left: Tensor, right: Tensor) -> Tensor:
    if left.is_cpu or left.dtype == torch.float32:
        return left.float() @ right.float()
    return torch.mm(left, right, out_dtype=torch.float32)


def main_grad(weight: Tensor) -> Tensor:
    """The float32 sum of a weight's gradients, which Megatron keeps."""
    return vars(weight)["main_grad"]


def already_added(weight: Tensor) -> Tensor:
    """What a backward pass returns for a weight whose `main_grad` it has added to. Megatron waits for some tensor."""
    vars(weight)["grad_added_to_main_grad"] = True
    return torch.empty_like(weight)
