"""What the trainer needs of a model, whether Megatron's layers compute it or transformers' module does."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core import parallel_state
from torch import Tensor

from actors.trainer.model.lora import Adapter
from actors.weights.mapping import HeldTensor
from tandem.batch.packing import Mask, MicroBatch
from tandem.images.processor import Images
from tandem.models.adapters.lora import Lora, adapter_rules
from tandem.models.architecture import Architecture
from tandem.models.rule import Rule
from tandem.models.table import critic_rules, rules
from tandem.planner.parallelism import Parallelism


@dataclass(frozen=True)
class ModelOptions:
    lora: Lora | None = None
    """With it, all is frozen but the adapter, which is drawn from `seed`, and a critic's value head."""
    seed: int = 0
    is_critic: bool = False
    images: Images | None = None
    train_vision: bool = False
    trains_entropy: bool = True
    """If not, the entropy is only a metric, and the backward pass does no work for it."""

    def rules(self, model: Architecture) -> list[Rule]:
        adapter = adapter_rules(model, self.lora) if self.lora else []
        return (critic_rules if self.is_critic else rules)(model) + adapter

    def trains(self, rule: Rule) -> bool:
        if self.lora:
            return ".lora_" in rule.name or rule.name.startswith("value_head.")
        return rule.is_trained(vision=self.train_vision)


class RankModel(torch.nn.Module, ABC):
    """This rank's part of a model. Its weights are zero until a checkpoint is loaded."""

    architecture: Architecture
    parallel: Parallelism
    options: ModelOptions
    config: Any
    """Megatron's TransformerConfig."""
    rules: list[Rule]
    held: dict[Rule, HeldTensor]
    adapter: Adapter | None
    router_loss: Tensor
    """This rank's part of the routers' weighted loss, which each backward pass adds to."""
    description: str
    """What computes it, for the log."""

    @abstractmethod
    def forward(self, pack: MicroBatch, temperature: float, with_entropy: bool = False) -> Tensor:
        """Returns log-probs and maybe entropies, float32 [1 or 2, trained]. A critic returns values.

        Earlier stages return hidden states.
        """

    def multiple(self, mask: Mask) -> int:
        """The multiple to which its kernels need a micro-batch padded."""
        return 1

    @property
    def saved(self) -> dict[Rule, HeldTensor]:
        """The tensors that belong in a checkpoint."""
        return {rule: held for rule, held in self.held.items() if held.parameter.requires_grad or not self.adapter}

    def stage_of(self, rule: Rule) -> int:
        if rule.layer is None:
            return 0 if rule.name.startswith("embedding") or rule.role == "vision" else self.parallel.pp - 1
        stages = self.parallel.stages(self.architecture.num_layers)
        return next(stage for stage, layers in enumerate(stages) if rule.layer in layers)

    def is_original(self, held: HeldTensor) -> bool:
        """False for duplicates: the last stage's tied embedding, and unsplit tensors on TP ranks other than 0."""
        tp_rank = parallel_state.get_tensor_model_parallel_rank()
        unique = held.num_shards > 1 or held.rule.is_of_experts or tp_rank == 0
        return unique and self.stage_of(held.rule) == parallel_state.get_pipeline_model_parallel_rank()
