"""Chooses the attention kernel for each micro-batch."""

import math
import time
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from actors.compute.device import Compute
from actors.trainer.model.attention import flex
from actors.trainer.model.attention.flex import FlexKernel
from actors.trainer.model.attention.recurrence import uses_fla
from actors.trainer.model.attention.tiled import TiledKernel
from tandem.batch.packing import Mask
from tandem.models.architecture import Architecture
from tandem.models.layers.attention import Attention

Kernel = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]
"""Query, key and value are contiguous [tokens, heads, head size], and any sinks follow, one for each head.

The output has the query's heads and the value's size.
"""

CAUSAL = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention-2": SDPBackend.FLASH_ATTENTION}
FLEX = "FlexAttention"
LONG, TIMED = 2048, 8192
"""A single sequence of at least LONG tokens gets a plain causal kernel. The kernels are timed at TIMED tokens."""
LONG_MULTIPLE = 512
"""cuDNN builds a plan for each length, so a long sequence is padded to a multiple of this."""


class Kernels:
    """A model's attention kernels. On a GPU it times those for long sequences, which also compiles FlexAttention."""

    def __init__(self, model: Architecture, compute: Compute, tp: int = 1) -> None:
        self._model, self._compute, self._for_long = model, compute, FLEX
        self.description = FLEX if compute.on_gpu else "tiled SDPA"
        plain = list(filter(_is_plain, model.softmax_kinds))
        if compute.on_gpu and compute.dtype != torch.float32 and model.context_length >= LONG and plain:
            heads, kv_heads = model.num_heads // tp, max(1, model.num_kv_heads // tp)
            shapes = (heads, model.head_size), (kv_heads, model.head_size), (kv_heads, model.value_size)
            length = min(TIMED, model.context_length // LONG_MULTIPLE * LONG_MULTIPLE)
            seconds = _timed(compute, shapes, plain[0].scale_in(model), length)
            self._for_long = min(seconds, key=seconds.__getitem__)
            times = (f"{name} {1000 * s:.2f} ms" if s < math.inf else f"{name} unusable" for name, s in seconds.items())
            self.description += f", and {self._for_long} for one long sequence ({length:,} tokens: {', '.join(times)})"
        if model.is_recurrent:
            self.description += f", and Gated DeltaNet in {'flash-linear-attention' if uses_fla(compute) else 'torch'}"

    def multiple(self, mask: Mask, cp: int) -> int:
        """The multiple to pad a micro-batch to. It doesn't depend on the timing, since all ranks must pad alike."""
        if not self._compute.on_gpu:
            return 1
        return LONG_MULTIPLE if cp == 1 and _is_long_sequence(mask) else flex.MULTIPLE * cp

    def for_mask(self, mask: Mask, kind: Attention) -> Kernel:
        scale, compute = kind.scale_in(self._model), self._compute
        if not compute.on_gpu:
            return TiledKernel(mask, scale, compute.dtype, kind.window)
        name = self._for_long if _is_long_sequence(mask) and _is_plain(kind) else FLEX
        return _on_gpu(name, mask, scale, compute, kind.window)


def _is_plain(kind: Attention) -> bool:
    return not (kind.window or kind.sinks)


def _is_long_sequence(mask: Mask) -> bool:
    return len(mask.ends) >= LONG and mask.is_causal


def _on_gpu(name: str, mask: Mask, scale: float, compute: Compute, window: int | None = None) -> Kernel:
    return FlexKernel(mask, scale, compute, window) if name == FLEX else partial(_causal, CAUSAL[name], scale)


def _causal(backend: SDPBackend, scale: float, query: Tensor, key: Tensor, value: Tensor, _sinks: object) -> Tensor:
    query, key, value = (each[None].transpose(1, 2) for each in (query, key, value))
    with sdpa_kernel(backend):
        output = scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=True)
    return output.squeeze(0).transpose(0, 1)


@cache
def _timed(compute: Compute, shapes: tuple[tuple[int, int], ...], scale: float, length: int) -> dict[str, float]:
    """Times each kernel's forward and backward pass, in seconds. A kernel that refuses these heads gets infinity."""
    options = {"dtype": compute.dtype, "device": compute.device}
    inputs = [torch.randn(length, *shape, **options).requires_grad_() for shape in shapes]  # type: ignore[call-overload]

    def once(kernel: Kernel) -> float:
        torch.cuda.synchronize()
        started = time.perf_counter()
        output = kernel(inputs[0], inputs[1], inputs[2], None)
        torch.autograd.grad(output, inputs, output.detach())
        torch.cuda.synchronize()
        return time.perf_counter() - started

    seconds = {}
    for name in (*CAUSAL, FLEX):
        kernel = _on_gpu(name, Mask.causal(length), scale, compute)
        try:
            seconds[name] = min(once(kernel) for _ in range(5))
        except RuntimeError:
            if name == FLEX:  # All other micro-batches need it.
                raise
            seconds[name] = math.inf
    return seconds
