"""Sends float32 matrix products on a CPU to oneDNN.

torch sends them to MKL, which leaves AVX-512 unused on AMD processors. There oneDNN is twice as fast, and with
AVX2 the two are level. Replacing the kernel itself serves Megatron and transformers, forward and backward.
"""

import platform
import warnings
from functools import cache

import torch
from torch import Tensor

FEW_ROWS = 64


def _linear(inputs: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, None, "none", [], "")


def _mm(left: Tensor, right: Tensor) -> Tensor:
    plain = left.dtype == right.dtype == torch.float32 and left.dim() == right.dim() == 2
    if plain and left.shape[1] == right.shape[0] and left.numel() and right.numel():
        if len(left) <= FEW_ROWS and right.T.is_contiguous():  # oneDNN rearranges its second factor at each call.
            return _linear(right.T, left.contiguous()).T.contiguous()
        # oneDNN is fast only for a dense matrix or its transpose.
        return _linear(left, right.T if right.is_contiguous() else right.T.contiguous())
    return torch.mm(left, right, out=left.new_empty(0))


@cache  # It also keeps the library alive, and the kernel is registered for as long as that is.
def install() -> torch.library.Library | None:
    if platform.machine() != "x86_64" or not torch.backends.mkldnn.is_available():
        return None
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # torch warns that a kernel is replaced
        library.impl("mm", _mm, "CPU")
    return library
