"""Deals a batch out to the data-parallel replicas. Each gets only the tokens that it will compute, as a few arrays."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tandem.algorithms.advantages import Floats, Scores, sample_advantages, split_updates, token_weights
from tandem.algorithms.presets import Algorithm
from tandem.batch.balance import deal_out
from tandem.batch.packing import Indices
from tandem.models.architecture import Architecture
from tandem.plan import Plan
from tandem.planner.parallelism import Parallelism
from tandem.sample import Sample, Tokens


@dataclass(frozen=True)
class Shard:
    scores: Scores
    """Like the next two, for every sample of the batch."""
    weights: Floats
    updates: Indices
    """Which of the step's updates each belongs to."""
    versions: frozenset[str]
    """Of all weights that the batch was sampled from."""
    own: Indices
    """This replica's samples."""
    prompts: dict[int, Tokens]
    """By group."""
    ends: Indices
    """Of each response in the next three."""
    tokens: Tokens
    logprobs: Floats
    mask: NDArray[np.bool_] | None

    def samples(self) -> list[Sample]:
        """Views, without any text."""
        found, start = [], 0
        for group, end in zip(self.scores.groups[self.own].tolist(), self.ends.tolist(), strict=True):
            tokens, logprobs = self.tokens[start:end], self.logprobs[start:end]
            mask = None if self.mask is None else self.mask[start:end]
            found.append(Sample(group, 0, "", self.prompts[group], "", tokens, logprobs, "", "", mask=mask))
            start = end
        return found


@dataclass(frozen=True)
class BatchSharder:
    algorithm: Algorithm
    num_updates: int
    skip_zero_advantage: bool
    model: Architecture
    parallel: Parallelism

    @classmethod
    def of(cls, plan: Plan) -> "BatchSharder":
        config = plan.config
        algorithm, skips = Algorithm.of(config.algorithm, config.rollout.max_tokens), config.trainer.skip_zero_advantage
        return cls(algorithm, config.optimizer.updates, skips, plan.architecture, plan.layout.parallel)

    @property
    def computes_all(self) -> bool:
        """Even a sample without an advantage."""
        return self.algorithm.regularized or not self.skip_zero_advantage

    def deal(self, samples: Sequence[Sample]) -> list[Shard]:
        """Each update's FLOPs are spread evenly. A reference model needs every sample, whatever its reward."""
        scores, algorithm = Scores.of(samples, self.algorithm), self.algorithm
        weights, updates = np.zeros(len(samples), np.float32), np.zeros(len(samples), np.int64)
        teaches = np.nan_to_num(sample_advantages(scores, algorithm)) != 0
        hands: list[list[int]] = [[] for _ in range(self.parallel.dp)]
        for number, part in enumerate(split_updates(samples, self.num_updates)):
            weights[part], updates[part] = token_weights([samples[each] for each in part], algorithm), number
            wanted = [n for n in part if algorithm.kl or (weights[n] and (self.computes_all or teaches[n]))]
            # With nothing to learn, one group still shows the log-prob gap.
            wanted = wanted or [each for each in part if samples[each].group == samples[part[0]].group]
            own = [samples[each] for each in wanted]
            replicas = deal_out(own, self.model, self.parallel.dp, lockstep=self.parallel.ep > 1)
            for each, replica in zip(wanted, replicas, strict=True):
                hands[replica].append(each)
        versions = frozenset(version for sample in samples for _, version in sample.versions)
        return [Shard(scores, weights, updates, versions, *_arrays(samples, hand)) for hand in hands]


def _arrays(
    samples: Sequence[Sample], numbers: list[int]
) -> tuple[Indices, dict[int, Tokens], Indices, Tokens, Floats, NDArray[np.bool_] | None]:
    own, mask = [samples[number] for number in numbers], None
    if any(each.mask is not None for each in own):
        mask = np.concatenate([np.ones(len(e.response_tokens), bool) if e.mask is None else e.mask for e in own])
    return (
        np.array(numbers, np.int64),
        {each.group: each.prompt_tokens for each in own},
        np.cumsum([len(each.response_tokens) for each in own], dtype=np.int64),
        np.concatenate([np.zeros(0, np.int32), *(each.response_tokens for each in own)]),
        np.concatenate([np.zeros(0, np.float32), *(each.logprobs for each in own)]),
        mask,
    )
