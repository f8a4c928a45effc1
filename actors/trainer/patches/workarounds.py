"""Workarounds for faults in Megatron, on any device. Each names the versions that need it.

tests/actors/trainer/patches/test_workarounds.py reproduces most of the faults, and fails once Megatron fixes one.
"""

import logging
from types import SimpleNamespace
from typing import Any

import torch
from megatron.core.optimizer import clip_grads
from megatron.core.tensor_parallel import layers
from megatron.core.transformer import mlp, multi_latent_attention, transformer_layer
from megatron.core.utils import local_multi_tensor_l2_norm

from actors.compute import functions
from actors.compute.fusion import add_product


class RMSNorm(torch.nn.RMSNorm):
    """megatron-core 0.16 to 0.21: without TransformerEngine, its norm ignores `params_dtype`, and refuses SP
    and 1 + weight."""

    def __init__(self, config: Any, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__(hidden_size, eps=eps, dtype=config.params_dtype)
        self._is_centered = config.layernorm_zero_centered_gamma

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # Saving a view would keep its whole base tensor alive.
        return functions.recomputable(self._normalize, x.contiguous())

    def _normalize(self, x: torch.Tensor) -> torch.Tensor:
        if x.is_cpu and x.dtype == torch.float32:
            return functions.CpuRMSNorm.apply(x, self.weight + 1 if self._is_centered else self.weight, self.eps)
        if self._is_centered:  # In bfloat16, 1 + weight would lose a small weight's digits.
            normed = torch.nn.functional.rms_norm(x, self.normalized_shape, None, self.eps)
            return normed.addcmul(normed, self.weight)
        return super().forward(x)


def fuse_gradient_norm() -> None:
    """megatron-core 0.16 to 0.21: without TransformerEngine or Apex, the host waits for each gradient's norm."""

    def norm(_chunk_size: int, _flag: Any, lists: list[list[torch.Tensor]], *_: Any) -> tuple[torch.Tensor, None]:
        if lists[0][0].is_cuda:
            return torch.stack(torch._foreach_norm(lists[0])).norm(dim=0, keepdim=True), None
        flat = (each.reshape(-1) for each in lists[0])  # On a CPU, torch's norm loses digits on large tensors.
        return torch.stack([each.dot(each) for each in flat]).sum(0, keepdim=True).sqrt(), None

    if clip_grads.l2_norm_impl is local_multi_tensor_l2_norm:
        clip_grads.l2_norm_impl = norm


def fuse_without_apex() -> None:
    """megatron-core 0.16 to 0.21: only Apex adds a product to a gradient in place, and its SwiGLU compiles twice."""

    def add_weight_gradient(inputs: torch.Tensor, gradient: torch.Tensor, total: torch.Tensor) -> None:
        add_product(total, gradient.flatten(0, -2).T, inputs.flatten(0, -2))

    def swiglu(both: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:  # We set no bias and no clamp.
        return functions.recomputable(lambda each: functions.SwiGLU.apply(each, None), both)

    layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(wgrad_gemm_accum_fp32=add_weight_gradient)
    layers._grad_accum_fusion_available = True
    mlp.bias_swiglu_impl = swiglu


def silence_unknown_mlp_warning() -> None:
    """megatron-core 0.16: each layer warns that it doesn't know the class of its MLP."""
    transformer_layer.logger.setLevel(logging.ERROR)


def fix_latent_attention_imports() -> None:
    """Without TransformerEngine, Megatron's latent attention fails: 0.16 believes that it has it, and 0.21 asks whether
    a tensor is an instance of None."""
    if getattr(multi_latent_attention, "QuantizedTensor", type) is None:
        multi_latent_attention.QuantizedTensor = type("QuantizedTensor", (), {})
    multi_latent_attention.HAVE_TE &= isinstance(multi_latent_attention.TELinear, type)
