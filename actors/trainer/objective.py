"""Connects a micro-batch to the loss in `tandem/algorithms/loss.py`, which knows nothing of packing or ranks."""

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from actors.compute.device import Compute
from tandem.algorithms.loss import TrainedTokens, token_losses
from tandem.algorithms.presets import Algorithm
from tandem.batch.packing import MicroBatch
from tandem.batch.shard import TrainingShard
from tandem.sample import Columns

SUMS = ("loss", "logprob_gap", "clipped", "kl", "entropy", "tokens")


class Objective:
    """The loss of one optimizer update. It adds up the metrics of the micro-batches in `sums`."""

    def __init__(self, algorithm: Algorithm, compute: Compute, shard: TrainingShard, columns: Columns) -> None:
        """`columns` must have `advantages`. Without `old_logprobs`, the policy is still the old one."""
        self._algorithm, self._upload, self._shard, self._columns = algorithm, compute.upload, shard, columns
        self.sums = torch.zeros(len(SUMS), dtype=torch.float64, device=compute.device)

    def __call__(self, batch: MicroBatch, logprobs: Tensor, entropy: Tensor | None = None) -> Tensor:
        """Returns the micro-batch's term of the loss. The terms are summed, since the weights hold the denominator."""
        shard, upload, detached = self._shard, self._upload, logprobs.detach()
        samples = shard.column_bounds.searchsorted(batch.column_indices, side="right") - 1

        def sum_by_sample(values: Tensor) -> Tensor:
            index = upload(samples)
            sums = values.new_zeros(len(shard.numbers)).index_add_(0, index, values.detach())
            if parallel_state.get_context_parallel_world_size() > 1:
                dist.all_reduce(sums, group=parallel_state.get_context_parallel_group())
            return sums[index]

        columns = {name: upload(values[batch.column_indices]) for name, values in self._columns.items()}
        old, advantages = columns.pop("old_logprobs", detached), columns.pop("advantages")
        lengths = upload(shard.lengths[samples])
        tokens = TrainedTokens(logprobs, old, advantages, lengths, sum_by_sample, columns, self._algorithm, entropy)
        losses, clipped = token_losses(tokens)
        loss, zero = (upload(shard.weights[samples]) * losses).sum(), detached.new_zeros(())

        with torch.no_grad():
            gap, kl = (detached - tokens.server_logprobs).abs(), tokens.kl("k3") if self._algorithm.kl else zero
            terms = loss, gap, clipped, kl, zero if entropy is None else entropy, zero + len(detached)
            self.sums += torch.stack([each.sum(dtype=torch.float64) for each in terms])
        return loss
