"""Megatron's optimizer, with our settings."""

import math
from collections import defaultdict
from dataclasses import dataclass

import torch
from megatron.core import optimizer as megatron_optimizer
from megatron.core.distributed import DistributedDataParallel
from torch import Tensor

from actors.compute.device import Compute
from actors.trainer.optim.adam import Adam
from actors.trainer.optim.muon import AdamAndMuon
from actors.weights.mapping import HeldTensor
from tandem.config.schema import OptimizerConfig
from tandem.planner.parallelism import Parallelism

MASTER = "fp32_param"


@dataclass(frozen=True)
class OptimizerShard:
    """What a rank keeps for a parameter's elements from `start` to `end`: the moments, and any master weights."""

    start: int
    end: int
    tensors: dict[str, Tensor]


class Optimizer:
    """AdamW or Muon, with float32 master weights under a bfloat16 model."""

    def __init__(
        self, model: DistributedDataParallel, settings: OptimizerConfig, compute: Compute, parallel: Parallelism
    ) -> None:
        self.settings, self.distributed = settings, parallel.distributed_optimizer
        self._has_masters, self._offloaded = compute.dtype == torch.bfloat16, parallel.offload_optimizer
        config = megatron_optimizer.OptimizerConfig(
            optimizer="adam",
            lr=settings.lr,
            adam_beta1=settings.beta1,
            adam_beta2=settings.beta2,
            weight_decay=settings.weight_decay,
            clip_grad=settings.clip_grad,
            bf16=self._has_masters,
            params_dtype=compute.dtype,
            use_distributed_optimizer=self.distributed,
        )
        self.megatron = megatron_optimizer.get_megatron_optimizer(config, [model])
        self._parts = [part for part in self.megatron.chained_optimizers if part.get_parameters()]
        matrices = defaultdict[Tensor, list[HeldTensor]](list)
        for held in model.module.held.values() if settings.name == "muon" else ():
            assert not (self.distributed or self._offloaded), "Muon needs whole matrices"
            if held.rule.has_matrices:
                matrices[getattr(held.parameter, "main_param", held.parameter)].append(held)
        for part in self._parts:  # One Adam everywhere. Megatron's choice, and so its state, follows what is installed.
            groups = [
                {"params": group["params"], "weight_decay": settings.weight_decay * group["wd_mult"]}
                | {"betas": (settings.beta1, settings.beta2), "eps": settings.eps}
                for group in part.optimizer.param_groups
            ]
            if matrices:
                part.optimizer = AdamAndMuon(groups, matrices, settings.momentum)
            else:
                part.optimizer = Adam(groups, offloaded=self._offloaded)
        self._parameters = list(model.parameters())
        self.num_updates = 0

    @torch.no_grad()
    def step(self, lr: float) -> float:
        """Updates the weights, unless the gradient's norm is not finite. Returns that norm, before clipping."""
        self.megatron.prepare_grads()
        grad_norm = float(self.megatron.get_grad_norm())
        if math.isfinite(grad_norm):  # Megatron's own step would go on, and fill the weights with NaN.
            for part in self._parts:
                for group in part.optimizer.param_groups:
                    group["lr"] = lr
                part.optimizer.divide_next_by((grad_norm + 1e-6) / self.settings.clip_grad)
            self.megatron.step_with_ready_grads()
            self.num_updates += 1
        return grad_norm

    def shards(self) -> dict[Tensor, OptimizerShard]:
        """Returns this rank's state for each of the model's parameters. A distributed optimizer has only a few."""
        found = {}
        for part in self._parts:
            state = part.optimizer.state
            for parameter in part.model_param_group_index_map if self.distributed else self._parameters:
                if self.distributed:
                    master = part._get_main_param_and_optimizer_states(parameter)["param"]
                    start = part._get_model_param_range_map(parameter)["param"].start
                else:
                    master, start = getattr(parameter, "main_param", parameter), 0
                if master in state:
                    tensors = {name: each for name, each in state[master].items() if name != "step"}
                    tensors |= {MASTER: master} if self._has_masters else {}
                    found[parameter] = OptimizerShard(start, start + master.numel(), tensors)
        return found

    def state(self) -> list[Tensor]:
        """Returns the tensors that it keeps on the device."""
        tensors = (each for shard in self.shards().values() for each in shard.tensors.items())
        return [tensor for name, tensor in tensors if name == MASTER or not self._offloaded]

    def resume_at(self, num_updates: int) -> None:
        self.num_updates = num_updates
        for state in (each for part in self._parts for each in part.optimizer.state.values()):
            state["step"].fill_(num_updates)
