"""PPO's critic: a second trained model, whose values give each token its advantage."""

import numpy as np
import torch
from torch import Tensor

from actors.trainer.passes import Passes, sum_over_ranks, without_routes
from actors.trainer.roles import TrainedModel
from tandem.algorithms.advantages import Floats
from tandem.algorithms.gae import generalized_advantages, standardized, value_losses
from tandem.algorithms.presets import Algorithm
from tandem.batch.packing import MicroBatch
from tandem.batch.shard import TrainingShard
from tandem.columns import Columns
from tandem.config.algorithm import CriticConfig
from tandem.run.metrics import Metrics


class Critic:
    def __init__(self, role: TrainedModel, settings: CriticConfig, algorithm: Algorithm, passes: Passes) -> None:
        self.role, self.settings, self._algorithm, self._passes = role, settings, algorithm, passes

    def estimate(self, shard: TrainingShard, batches: list[MicroBatch], log_ratios: Floats) -> Columns:
        """Returns the columns `values`, `returns` and `advantages`. `log_ratios` give the KL penalty."""
        values = self._passes.column(self.role.model, shard, without_routes(batches))
        rewards = np.nan_to_num(shard.scores.rewards[shard.owners])
        costs = np.float32(self._algorithm.kl) * log_ratios
        advantages = generalized_advantages(rewards, shard.column_bounds, values, costs, self._algorithm)
        returns = advantages + values
        if self._algorithm.normalize == "batch":
            counted = np.repeat(shard.weights > 0, shard.lengths)
            advantages = standardized(advantages, counted, self._passes.sum_over_replicas)
        return {"values": values, "returns": returns.astype(np.float32), "advantages": advantages.astype(np.float32)}

    def gradient(self, shard: TrainingShard, columns: Columns, batches: list[MicroBatch]) -> Metrics:
        """Computes one update's gradient. The loss is averaged as the policy's is."""
        upload, weights = self._passes.compute.upload, np.repeat(shard.weights, shard.lengths)
        sums = torch.zeros(2, dtype=torch.float64, device=self._passes.compute.device)

        def loss_of(batch: MicroBatch, values: Tensor) -> Tensor:
            weight, old, returns = (
                upload(each[batch.column_indices]) for each in (weights, columns["values"], columns["returns"])
            )
            loss = (weight * value_losses(values, old, returns, self.settings.clip)).sum()
            sums.add_(torch.stack([loss.detach(), (weight * old).sum()]))
            return loss

        self.role.zero_gradient()
        self._passes.gradient(self.role, without_routes(batches), loss_of, learns=True)
        return dict(zip(("value_loss", "value"), sum_over_ranks(sums), strict=True))
