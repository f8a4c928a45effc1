"""Picks the library for float32 matrix products on an x86 CPU.

torch sends them to MKL, which leaves AVX-512 unused on AMD processors. There oneDNN is twice as fast, and with AVX2
the two are level. On Intel's, MKL is the faster. The choice follows the maker and no timing, so that a machine always
gives the same bits.
"""

import os
import platform
import warnings
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

FEW_ROWS = 64
"""With up to this many rows, a product is 2 or 3 times as fast if the weights come first, as they aren't repacked."""
BLOCK_ROWS = (96, 64)
"""MKL is then faster on blocks of the weights that fit in a core's cache."""


@cache
def prefers_onednn() -> bool:
    if platform.machine() != "x86_64" or not torch.backends.mkldnn.is_available():
        return False
    return (cpuinfo := Path("/proc/cpuinfo")).exists() and "GenuineIntel" not in cpuinfo.read_text()[:1000]


def keep_few_kernels() -> None:
    """Shrinks torch's and oneDNN's kernel caches, which hold 1,024 shapes (100 MiB) that a trainer rarely sees again.

    Call it before the first product, which is when they read their limits.
    """
    for name in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
        os.environ.setdefault(name, "64")


def linear(inputs: Tensor, weight: Tensor) -> Tensor:
    """Computes `inputs @ weight.T` on any device. The result has whichever memory layout is fastest."""
    if len(inputs) > FEW_ROWS or not inputs.is_cpu or inputs.dtype != torch.float32:
        return torch.mm(inputs, weight.T)
    if prefers_onednn():
        return _onednn(weight, inputs.contiguous()).T
    size = next((each for each in BLOCK_ROWS if len(weight) % each == 0), len(weight))
    blocks = weight.unflatten(0, (-1, size))
    return torch.bmm(blocks, inputs.T.contiguous().expand(len(blocks), -1, -1)).flatten(0, 1).T


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype == total.dtype and not prefers_onednn():
        total.addmm_(left, right)
    else:
        total.add_(left @ right)


def _onednn(inputs: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, None, "none", [], "")


def _mm(left: Tensor, right: Tensor) -> Tensor:
    plain = left.dtype == right.dtype == torch.float32 and left.dim() == right.dim() == 2
    if plain and left.shape[1] == right.shape[0] and left.numel() and right.numel():
        if len(left) <= FEW_ROWS and right.T.is_contiguous():
            return linear(left, right.T).contiguous()
        if prefers_onednn():  # It is fast only for a dense matrix or its transpose.
            return _onednn(left, right.T if right.is_contiguous() else right.T.contiguous())
    return torch.mm(left, right, out=left.new_empty(0))


@cache  # It also keeps the library alive, and the kernel is registered for as long as that is.
def install() -> torch.library.Library:
    """Replaces torch's `mm` kernel on the CPU, so that Megatron and transformers use ours, forward and backward."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # torch warns that a kernel is replaced
        library.impl("mm", _mm, "CPU")
    return library
