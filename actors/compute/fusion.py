"""Kernel fusion: compiled element-wise functions, and products that accumulate into a gradient in place."""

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
    """Compiles a function for static shapes, except for the dimensions that `any_size` has marked."""
    torch._dynamo.config.recompile_limit = MAX_VARIANTS
    return torch.compile(function, dynamic=False)


def any_size(tensor: Tensor, *dimensions: int) -> Tensor:
    for dimension in dimensions:
        torch._dynamo.maybe_mark_dynamic(tensor, dimension)
    return tensor


def fused(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorator: on a GPU, compiles a function once for any size of its tensors' first dimension. It has no gradient.

    On a CPU the function runs eagerly, since compiling there needs a C++ compiler. It also does for a single row, for
    which torch would recompile.
    """

    @wraps(function)
    def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        if any(isinstance(each, Tensor) and (each.is_cpu or len(each) < 2) for each in arguments):
            return function(*arguments, **options)
        marked = (any_size(each.detach(), 0) if isinstance(each, Tensor) else each for each in arguments)
        return compiled(function)(*marked, **options)

    return call


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Adds `left @ right` to the float32 tensor `total`, in place."""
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
    """The placeholder gradient for a weight whose `main_grad` is already updated. Megatron's hook needs a tensor."""
    vars(weight)["grad_added_to_main_grad"] = True
    return torch.empty_like(weight)
