"""What we do around our dependencies, on any device. Each has a test that fails once it is no longer needed."""

from typing import Any

import torch
from megatron.core.optimizer import clip_grads
from megatron.core.transformer import multi_latent_attention
from megatron.core.utils import local_multi_tensor_scale


class RMSNorm(torch.nn.RMSNorm):
    """megatron-core 0.16 to 0.21: without TransformerEngine, its norm ignores `params_dtype` and refuses SP."""

    def __init__(self, config: Any, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__(hidden_size, eps=eps, dtype=config.params_dtype)


def clip_in_place() -> None:
    """megatron-core 0.16 to 0.21: without TransformerEngine or Apex, clipping makes a scaled copy of each gradient."""

    def scale(_chunk_size: int, _flag: Any, source_and_target: list[list[torch.Tensor]], factor: float) -> None:
        torch._foreach_mul_(source_and_target[1], factor)  # Clipping passes the gradients as both.

    if clip_grads.multi_tensor_scale_impl is local_multi_tensor_scale:
        clip_grads.multi_tensor_scale_impl = scale


def admit_missing_transformer_engine() -> None:
    """Without TransformerEngine, Megatron's latent attention fails: 0.16 believes that it has it, and 0.21 asks whether
    a tensor is an instance of None."""
    if getattr(multi_latent_attention, "QuantizedTensor", type) is None:
        multi_latent_attention.QuantizedTensor = type("QuantizedTensor", (), {})
    multi_latent_attention.HAVE_TE &= isinstance(multi_latent_attention.TELinear, type)
