"""A share of a batch as the loss needs it: arrays over its trained tokens, which a pack knows by their places."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from actors.compute.device import Compute
from tandem.algorithms.advantages import Floats
from tandem.algorithms.loss import Tokens, kl_estimate, token_losses
from tandem.algorithms.presets import Algorithm
from tandem.batch.packing import MicroBatch
from tandem.sample import Sample

SUMS = ("loss", "logprob_gap", "clipped", "kl", "entropy", "tokens")


class Flat:
    """The samples' own tokens, end to end."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        self.samples = samples
        self.lengths = np.array([sample.num_trained for sample in samples], dtype=np.int64)
        self.starts = self.lengths.cumsum() - self.lengths
        self.served = np.concatenate(
            [np.zeros(0, np.float32), *(sample.logprobs[sample.trained] for sample in samples)]
        )

    def of(self, number: int) -> slice:
        return slice(self.starts[number], self.starts[number] + self.lengths[number])


@dataclass(frozen=True)
class UpdateBatch:
    """One optimizer update."""

    algorithm: Algorithm
    compute: Compute
    flat: Flat
    advantages: Floats
    weights: Floats
    """By sample."""
    old: Floats | None
    """None in a step's first update, whose own log-probs are the old ones."""
    reference: Floats | None

    def loss(self, pack: MicroBatch, logprobs: Tensor, entropy: Tensor | None) -> tuple[Tensor, Tensor]:
        """The pack's share of the loss, and of each of SUMS."""

        def here(array: np.ndarray, at: np.ndarray = pack.places) -> Tensor:
            return self.compute.upload(array[at])

        owners = self.flat.starts.searchsorted(pack.places, side="right") - 1

        def sum_by_sample(values: Tensor) -> Tensor:
            index = self.compute.upload(owners)
            sums = values.new_zeros(len(self.weights)).index_add_(0, index, values)
            if parallel_state.get_context_parallel_world_size() > 1:
                dist.all_reduce(sums, group=parallel_state.get_context_parallel_group())
            return sums[index]

        now, served = logprobs.detach(), here(self.flat.served)
        old = now if self.old is None else here(self.old)
        tokens = Tokens(
            logprobs,
            old=old,
            served=torch.where(served.isnan(), old, served),  # An agent encoded such a token anew.
            advantages=here(self.advantages),
            lengths=here(self.flat.lengths, owners),
            sum_by_sample=sum_by_sample,
            reference=None if self.reference is None else here(self.reference),
            entropy=entropy,
        )
        losses, clipped = token_losses(tokens, self.algorithm)
        loss = (here(self.weights, owners) * losses).sum()
        nothing = now.new_zeros(())
        kl = nothing if tokens.reference is None else kl_estimate(now - tokens.reference, "k3")
        terms = (
            loss,
            (now - tokens.served).abs(),
            clipped,
            kl,
            nothing if entropy is None else entropy,
            nothing + len(now),
        )
        return loss, torch.stack([each.detach().sum(dtype=torch.float64) for each in terms])
