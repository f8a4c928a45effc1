"""Connects a micro-batch to the loss in `tandem/algorithms/loss.py`, which knows nothing of packing or ranks."""

from collections import Counter
from functools import partial

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from actors.compute.device import Compute
from actors.trainer.passes import sum_over_ranks
from tandem.algorithms.loss import TrainedTokens, token_losses
from tandem.algorithms.presets import Algorithm
from tandem.batch.packing import MicroBatch
from tandem.batch.shard import Indices, TrainingShard
from tandem.columns import Columns
from tandem.run.metrics import Metrics

BY_TOKEN = ("logprob_gap", "clipped", "kl", "entropy", "masked", "teacher_kl")
"""These are means over the trained tokens. A loss function's other metrics are averaged as the loss is."""


class Objective:
    """The policy's loss in one optimizer update. It adds up the metrics of the micro-batches."""

    def __init__(self, algorithm: Algorithm, compute: Compute, shard: TrainingShard, columns: Columns) -> None:
        """`columns` must have `advantages`. Without `old_logprobs`, the policy is still the old one."""
        self._algorithm, self._upload, self._shard, self._columns = algorithm, compute.upload, shard, columns
        self._sums = torch.zeros(len(BY_TOKEN) + 2, dtype=torch.float64, device=compute.device)
        self._weighted: dict[str, Tensor] = {}

    def __call__(self, batch: MicroBatch, logprobs: Tensor, entropy: Tensor | None = None) -> Tensor:
        """Returns the micro-batch's term of the loss. The terms are summed, since the weights hold the denominator."""
        shard, upload, algorithm, detached = self._shard, self._upload, self._algorithm, logprobs.detach()
        samples = shard.column_bounds.searchsorted(batch.column_indices, side="right") - 1
        columns = {name: upload(values[batch.column_indices]) for name, values in self._columns.items()}
        old, advantages = columns.pop("old_logprobs", detached), columns.pop("advantages")
        lengths, weights = upload(shard.lengths[samples]), upload(shard.weights[samples])
        by_sample = partial(self._sum_by, samples)
        by_pair = partial(self._sum_by, samples // 2) if algorithm.trains_pairs else None
        bonus = entropy if algorithm.entropy else None
        tokens = TrainedTokens(logprobs, old, advantages, lengths, by_sample, columns, algorithm, bonus, by_pair)
        losses, metrics = token_losses(tokens)
        loss, zero = (weights * losses).sum(), detached.new_zeros(())

        with torch.no_grad():
            metrics["logprob_gap"] = (detached - tokens.server_logprobs).abs()
            metrics |= {
                "kl": tokens.kl("k3") if algorithm.kl else zero,
                "entropy": zero if entropy is None else entropy,
            }
            terms = [metrics.pop(name, zero).expand(len(detached)) for name in BY_TOKEN]
            self._sums += torch.stack([each.sum(dtype=torch.float64) for each in (*terms, loss, zero + len(detached))])
            for name, values in ({"": zero + 1} | metrics if metrics else {}).items():
                self._weighted[name] = self._weighted.get(name, zero) + (weights * values).sum()
        return loss

    def include(self, earlier: "Objective", factor: float) -> None:
        """Starts from the sums of the update's earlier parts, whose weights were too small by `factor`."""
        self._sums = earlier._sums.clone()
        self._sums[len(BY_TOKEN)] *= factor
        self._weighted = {name: factor * each for name, each in earlier._weighted.items()}

    def metrics(self) -> Metrics:
        """Returns the update's metrics. All ranks must call it."""
        *sums, loss, num_tokens = sum_over_ranks(self._sums)
        found = {name: total / max(1, num_tokens) for name, total in zip(BY_TOKEN, sums, strict=True)} | {"loss": loss}
        if not (self._algorithm.trains_pairs or self._algorithm.loss in self._algorithm.plugins):
            return found
        by_rank: list[Metrics] = [{}] * dist.get_world_size()  # Only the last stage knows the names.
        dist.all_gather_object(by_rank, {name: each.item() for name, each in self._weighted.items()})
        totals = Counter[str]()
        for each in by_rank:
            totals.update(each)
        weight = totals.pop("", 0) or 1
        return found | {name: total / weight for name, total in totals.items()}

    def _sum_by(self, owners: Indices, values: Tensor) -> Tensor:
        index = self._upload(owners)
        sums = values.new_zeros(len(self._shard.numbers)).index_add_(0, index, values.detach())
        if parallel_state.get_context_parallel_world_size() > 1:
            dist.all_reduce(sums, group=parallel_state.get_context_parallel_group())
        return sums[index]
