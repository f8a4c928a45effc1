"""What we do around our dependencies, on any device. Each has a test that fails once it is no longer needed."""

from typing import Any

import torch
from megatron.core.optimizer import clip_grads
from megatron.core.transformer import multi_latent_attention
from megatron.core.utils import local_multi_tensor_l2_norm

from actors.trainer import functions


class RMSNorm(torch.nn.RMSNorm):
    """megatron-core 0.16 to 0.21: without TransformerEngine, its norm ignores `params_dtype` and refuses SP."""

    def __init__(self, config: Any, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__(hidden_size, eps=eps, dtype=config.params_dtype)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.is_cpu and x.dtype == torch.float32:
            return functions.RMSNorm.apply(x, self.weight, self.eps)
        return super().forward(x)


def norm_at_once() -> None:
    """megatron-core 0.16 to 0.21: without TransformerEngine or Apex, the host waits for each gradient's norm."""

    def norm(_chunk_size: int, _flag: Any, lists: list[list[torch.Tensor]], *_: Any) -> tuple[torch.Tensor, None]:
        flat = (each.reshape(-1) for each in lists[0])
        return torch.stack([each.dot(each) for each in flat]).sum(0, keepdim=True).sqrt(), None

    if clip_grads.l2_norm_impl is local_multi_tensor_l2_norm:
        clip_grads.l2_norm_impl = norm


def admit_missing_transformer_engine() -> None:
    """Without TransformerEngine, Megatron's latent attention fails: 0.16 believes that it has it, and 0.21 asks whether
    a tensor is an instance of None."""
    if getattr(multi_latent_attention, "QuantizedTensor", type) is None:
        multi_latent_attention.QuantizedTensor = type("QuantizedTensor", (), {})
    multi_latent_attention.HAVE_TE &= isinstance(multi_latent_attention.TELinear, type)
