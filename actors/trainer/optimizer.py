"""Megatron's optimizer, with our settings."""

import math
from typing import Any

import torch
from megatron.core import optimizer as megatron_optimizer
from megatron.core.distributed import DistributedDataParallel
from megatron.core.optimizer.clip_grads import clip_grad_by_total_norm_fp32

from actors.device import Compute
from tandem.config.schema import OptimizerConfig


class Optimizer:
    """AdamW, which keeps float32 master weights under a bfloat16 model."""

    def __init__(self, model: DistributedDataParallel, settings: OptimizerConfig, compute: Compute) -> None:
        self._settings = settings
        config = megatron_optimizer.OptimizerConfig(
            optimizer="adam",
            lr=settings.lr,
            weight_decay=settings.weight_decay,
            clip_grad=settings.clip_grad,
            bf16=compute.dtype == torch.bfloat16,
            params_dtype=compute.dtype,
        )
        self.megatron = megatron_optimizer.get_megatron_optimizer(config, [model])
        self._apply_settings()
        self._allocate_moments()

    @torch.no_grad()
    def step(self, lr: float) -> float:
        """Returns the gradient's norm before clipping. If that is not finite, nothing has changed."""
        self.megatron.prepare_grads()
        grad_norm = float(self.megatron.get_grad_norm())
        if math.isfinite(grad_norm):  # Megatron's own step would go on, and fill the weights with NaN.
            for group in self.megatron.param_groups:
                group["lr"] = lr
            for part in self.megatron.chained_optimizers:
                clip_grad_by_total_norm_fp32(part.get_parameters(), self._settings.clip_grad, grad_norm)
            self.megatron.step_with_ready_grads()
        return grad_norm

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes the moments and the step count from a checkpoint. The settings stay this run's."""
        self.megatron.load_state_dict(state)
        self._apply_settings()

    def state(self) -> list[torch.Tensor]:
        """The master weights, where they aren't the model's own, and the moments."""
        parts = self.megatron.chained_optimizers
        masters = [each for part in parts for group in getattr(part, "fp32_from_float16_groups", []) for each in group]
        moments = [each for part in parts for own in part.optimizer.state.values() for each in own.values()]
        return masters + [each for each in moments if isinstance(each, torch.Tensor) and each.dim()]

    def _allocate_moments(self) -> None:
        """torch would do it at the end of the first step, and a run that doesn't fit would fail only in its second."""
        for adam in (part.optimizer for part in self.megatron.chained_optimizers):
            if isinstance(adam, torch.optim.AdamW):
                for parameter in (each for group in adam.param_groups for each in group["params"]):
                    moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
                    adam.state[parameter] = {"step": parameter.new_zeros(()), **moments}

    def _apply_settings(self) -> None:
        settings = self._settings
        for group in self.megatron.param_groups:
            group["betas"] = settings.beta1, settings.beta2
            group["weight_decay"] = settings.weight_decay * group["wd_mult"]
            if "fused" in group:  # torch's AdamW, which otherwise makes a pass over memory for each operation
                group["fused"] = True
