"""Turns a scored batch into a shard for each replica: it computes the advantages, and plans every micro-batch."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from tandem.algorithms.advantages import GroupMetrics, Scores, denominator, sample_advantages, token_weights
from tandem.algorithms.presets import Algorithm
from tandem.batch.balance import Balancer
from tandem.batch.sequences import sequences_of
from tandem.batch.shard import Packing, Shard, TrainingShard, UpdateBatch
from tandem.models.architecture import Architecture
from tandem.plan import Plan
from tandem.planner.parallelism import Parallelism
from tandem.sample import Sample

MICRO_BATCHES_A_STAGE, MIN_PIPELINED_TOKENS = 4, 2048
"""A pipeline idles while it fills and drains, so it gets this many micro-batches, unless they would be smaller."""


@dataclass(frozen=True)
class BatchSharder:
    algorithm: Algorithm
    model: Architecture
    parallel: Parallelism
    token_budget: int
    num_updates: int = 1
    skip_zero_advantage: bool = True

    @classmethod
    def of(cls, plan: Plan) -> "BatchSharder":
        config, layout = plan.config, plan.layout
        algorithm = Algorithm.of(config.algorithm, config.rollout.max_tokens, plan.user_code)
        algorithm = replace(algorithm, source_tokens={name: each.max_tokens for name, each in config.sources.items()})
        updates, skips = config.optimizer.updates, config.trainer.skip_zero_advantage
        return cls(algorithm, plan.architecture, layout.parallel, layout.token_budget, updates, skips)

    def shard(self, samples: Sequence[Sample], *, continues: bool = False) -> list[TrainingShard]:
        """Returns a shard for each replica. A sample whose loss is exactly 0 goes to none."""
        algorithm, (sequences, owners) = self.algorithm, sequences_of(samples)
        scores, weights = Scores.of(samples, algorithm), np.zeros(len(sequences), np.float32)
        metrics: GroupMetrics = {}
        advantages = None if algorithm.advantages_in_trainer else sample_advantages(scores, algorithm, metrics)[owners]
        skips = self.skip_zero_advantage and not algorithm.learns_without_advantage
        # The router's loss is computed for each sequence, so that needs all its tokens to itself.
        shares = self.parallel.shares_prefix(self.model) and not algorithm.router_loss
        rules = {"share_prefixes": shares, "whole_groups": algorithm.trains_pairs}
        balancer, updates = Balancer(sequences, self.model, **rules), []
        for members in split_updates(samples, self.num_updates):
            numbers = np.flatnonzero(np.isin(owners, members)).tolist()
            by_sample = token_weights([samples[member] for member in members], algorithm)
            weights[numbers] = np.take(by_sample, np.searchsorted(members, owners[numbers]))
            trained = [n for n in numbers if weights[n] and (not skips or advantages is None or advantages[n])]
            # With nothing to learn, one group still runs forward, to measure the log-prob gap.
            computed = trained or [n for n in numbers if sequences[n].group == sequences[numbers[0]].group]
            replicas = balancer.assign_replicas(computed, self.parallel.dp, lockstep=self.parallel.ep > 1)
            packings = self._plan_micro_batches(balancer, replicas)
            num_samples, num_tokens = len(set(owners[trained])), sum(map(_num_tokens, packings))
            updates.append([UpdateBatch(packing, num_samples, num_tokens, len(trained)) for packing in packings])
        if algorithm.ratio == "product":  # That ratio's gradient is a sum over the sequence, which is not averaged.
            weights *= scores.lengths[owners] / np.maximum(1, [each.num_trained for each in sequences])

        shards, versions = [], frozenset(version for each in sequences for _, version in each.versions)
        shared: dict[str, Any] = {"scores": scores, "versions": versions, "metrics": metrics, "continues": continues}
        shared["denominator"] = denominator(samples, algorithm)
        for own in map(list, zip(*updates, strict=True)):
            numbers = sorted(n for update in own for groups in update.packing for each in groups for n in each.numbers)
            more = {"weights": weights[numbers], "advantages": None if advantages is None else advantages[numbers]}
            shards.append(TrainingShard.of(sequences, numbers, updates=own, owners=owners[numbers], **shared, **more))
        return shards

    def shard_for_scoring(self, samples: Sequence[Sample], replica: int) -> tuple[Shard, Packing]:
        """Returns one replica's part of samples that only need their log-probs computed."""
        replicas = [range(first, len(samples), self.parallel.dp) for first in range(self.parallel.dp)]
        packings = self._plan_micro_batches(Balancer(samples, self.model, share_prefixes=False), replicas)
        return Shard.of(samples, replicas[replica]), packings[replica]

    def _plan_micro_batches(self, balancer: Balancer, replicas: Sequence[Sequence[int]]) -> list[Packing]:
        parallel = self.parallel
        budget, even = self.token_budget * parallel.cp, parallel.ep > 1 or parallel.pp > 1
        plan = partial(balancer.plan_micro_batches, budget=budget, even=even)
        packings = list(map(plan, replicas))
        counts = [len(packing) for packing in packings]
        if parallel.pp > 1:
            most = (_num_tokens(packing) // parallel.cp // MIN_PIPELINED_TOKENS for packing in packings)
            counts = list(map(max, counts, (min(each, MICRO_BATCHES_A_STAGE * parallel.pp) for each in most)))
        if parallel.ep > 1:  # Replicas share their experts, so all must run the same number of micro-batches.
            counts = [max(counts)] * len(counts)
        for replica, count in enumerate(counts):
            if missing := count - len(packings[replica]):
                finer = plan(replicas[replica], at_least=count)
                packings[replica] = finer if len(finer) == count else packings[replica] + [[]] * missing
        return packings


def split_updates(samples: Sequence[Sample], num_updates: int) -> list[list[int]]:
    """Returns the samples of each update: consecutive whole groups, as evenly as can be. Too few groups make fewer."""
    indices = {group: index for index, group in enumerate(dict.fromkeys(sample.group for sample in samples))}
    updates = defaultdict(list)
    for number, sample in enumerate(samples):
        updates[indices[sample.group] * num_updates // len(indices)].append(number)
    return [updates[key] for key in sorted(updates)]


def _num_tokens(packing: Packing) -> int:
    return sum(group.size for groups in packing for group in groups)
