"""Turns a batch's rewards into an advantage and a loss weight for each sample."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tandem.algorithms.presets import Algorithm
from tandem.plugins import call_with_retry, users_traceback
from tandem.sample import Sample
from tandem.system.errors import RunError

Floats = NDArray[np.float32]
EPSILON = 1e-6
KEPT = "kept_by_filter"
GroupMetrics = dict[str, list[float]]
"""The numbers that an advantage function has returned beside its advantages, one for each group."""


@dataclass(frozen=True)
class GroupRewards:
    """What an advantage function gets: the samples of one prompt, without those whose reward failed."""

    rewards: NDArray[np.float64]
    """After the overlong penalty, and after the KL penalty if `algorithm.kl_in` is `reward`."""
    lengths: NDArray[np.int64]
    """The number of trained tokens in each sample."""
    algorithm: Algorithm


def group_relative(group: GroupRewards) -> ArrayLike:
    """GRPO's advantage and its variants, chosen by `algorithm.baseline` and `algorithm.normalize`."""
    rewards, algorithm, scale = group.rewards.tolist(), group.algorithm, 1.0
    # statistics is exact, so equal rewards give exactly 0, and those samples can be skipped.
    baseline = 0.0 if algorithm.baseline == "none" else statistics.mean(rewards)
    if algorithm.baseline == "others" and len(rewards) > 1:
        scale *= len(rewards) / (len(rewards) - 1)
    if algorithm.normalize == "group" and len(rewards) > 1:
        scale /= statistics.stdev(rewards) + EPSILON
    return (group.rewards - baseline) * scale


ADVANTAGES: dict[str, Callable[[GroupRewards], ArrayLike]] = {"group_relative": group_relative}


@dataclass(frozen=True)
class Scores:
    """The group, reward and length of every sample in a batch."""

    groups: NDArray[np.int64]
    rewards: NDArray[np.float64]
    """After the overlong penalty. NaN where the reward failed."""
    lengths: NDArray[np.int64]

    @classmethod
    def of(cls, samples: Sequence[Sample], algorithm: Algorithm) -> "Scores":
        rewards = np.array([shaped_reward(sample, algorithm) for sample in samples], np.float64)
        lengths = np.array([sample.num_trained_in_episode for sample in samples])
        return cls(np.array([s.group for s in samples]), rewards, lengths)


def is_informative(group: Sequence[Sample]) -> bool:
    """Whether dynamic sampling keeps a group. `algorithm.filter` leaves its verdict among the reward's parts."""
    if verdicts := [sample.parts[KEPT] for sample in group if KEPT in sample.parts]:
        return bool(verdicts[0])
    return len({sample.reward for sample in group} - {None}) > 1


def shaped_reward(sample: Sample, algorithm: Algorithm) -> float | None:
    """Applies DAPO's soft penalty to the reward of a response that comes near the token limit."""
    if sample.reward is None or not algorithm.overlong:
        return sample.reward
    limit = algorithm.source_tokens.get(sample.source, algorithm.max_tokens)
    ramp, longest = algorithm.overlong * limit, max(len(each.response_tokens) for each in sample.sequences)
    return sample.reward - max(0.0, longest - (limit - ramp)) / ramp


def sample_advantages(scores: Scores, algorithm: Algorithm, metrics: GroupMetrics | None = None) -> Floats:
    """Returns each sample's advantage, which all its tokens share. It is 0 where the reward failed."""
    if algorithm.loss == "likelihood":
        return np.ones(len(scores.groups), np.float32)
    values = _by_group(scores, algorithm, metrics)
    if algorithm.normalize == "batch" and (lengths := scores.lengths[counted := ~np.isnan(values)]).any():
        values -= values[counted][0]  # Equal values become exactly 0.
        values -= np.average(values[counted], weights=lengths)
        values /= np.sqrt(np.average(values[counted] ** 2, weights=lengths)) + EPSILON
    return np.nan_to_num(values).astype(np.float32)


def advantages_with_kl(
    scores: Scores,
    algorithm: Algorithm,
    owners: NDArray[np.int64],
    lengths: NDArray[np.int64],
    log_ratios: Floats,
    sum_over_replicas: Callable[[NDArray[np.float64]], NDArray[np.float64]],
    metrics: GroupMetrics | None = None,
) -> Floats:
    """Returns an advantage for each trained token of some sequences, with the KL in the reward or the returns.

    The sequences have `lengths` trained tokens, and belong to the samples `owners`. `log_ratios` are those tokens'
    log-probs minus the reference model's.
    """
    costs = np.split(algorithm.kl * log_ratios.astype(np.float64), lengths.cumsum())[:-1]
    if algorithm.kl_in == "reward":
        totals = np.zeros(len(scores.rewards))
        np.add.at(totals, owners, [each.sum() for each in costs])
        scores = replace(scores, rewards=scores.rewards - sum_over_replicas(totals))
        return np.repeat(sample_advantages(scores, algorithm, metrics)[owners], lengths)

    by_sample = _by_group(scores, algorithm, metrics)
    costs_to_go = np.concatenate([[], *(each[::-1].cumsum()[::-1] for each in costs)])
    values = np.repeat(by_sample[owners], lengths) - costs_to_go
    if algorithm.normalize == "batch" and (size := scores.lengths[counted := ~np.isnan(by_sample)].sum()):
        values -= by_sample[counted][0]
        values -= sum_over_replicas(np.array([np.nansum(values)])) / size
        values /= np.sqrt(sum_over_replicas(np.array([np.nansum(values**2)])) / size) + EPSILON
    return np.nan_to_num(values).astype(np.float32)


def token_weights(samples: Sequence[Sample], algorithm: Algorithm) -> list[float]:
    """Returns the weight of each sample's tokens in an update's loss. It includes the denominator of the mean."""
    lengths, total, sizes = _counted(samples, algorithm), denominator(samples, algorithm), Counter[int]()
    for sample, length in zip(samples, lengths, strict=True):
        sizes[sample.group] += length
    within = {"sample": lengths, "group": [sizes[each.group] for each in samples]}.get(algorithm.average)
    return [1 / (total * (within[at] if within else 1)) if length else 0.0 for at, length in enumerate(lengths)]


def denominator(samples: Sequence[Sample], algorithm: Algorithm) -> int:
    """Returns how many things the loss is a mean of. Those of whole groups add up."""
    lengths = _counted(samples, algorithm)
    groups = [each.group for each, length in zip(samples, lengths, strict=True) if length]
    counts = {"sample": len(groups), "group": len(set(groups)), "token": sum(lengths)}
    return counts.get(algorithm.average, len(groups) * algorithm.max_tokens)


def _counted(samples: Sequence[Sample], algorithm: Algorithm) -> list[int]:
    return [each.num_trained_in_episode * (algorithm.supervised or each.reward is not None) for each in samples]


def _by_group(scores: Scores, algorithm: Algorithm, metrics: GroupMetrics | None) -> NDArray[np.float64]:
    """Calls the advantage function on each group. A sample without a reward gets NaN."""
    name, values, members = algorithm.advantage, np.full(len(scores.groups), np.nan), defaultdict(list)
    function = algorithm.plugins.get(name) or ADVANTAGES[name]
    for number in np.flatnonzero(~np.isnan(scores.rewards)).tolist():
        members[scores.groups[number]].append(number)
    for numbers in members.values():
        group = GroupRewards(scores.rewards[numbers], scores.lengths[numbers], algorithm)
        try:
            found: Any = call_with_retry(function, group)
            if isinstance(found, tuple) and len(found) == 2 and isinstance(found[1], Mapping):
                for key, value in found[1].items():
                    ({} if metrics is None else metrics).setdefault(f"advantage/{key}", []).append(
                        float(np.mean(value))
                    )
                found = found[0]
            found = np.asarray(found, np.float64)
        except Exception as error:
            raise RunError(f"algorithm.advantage {name} failed:\n{users_traceback(error)}") from None
        if found.shape != (len(numbers),) or not np.isfinite(found).all():
            raise RunError(
                f"algorithm.advantage {name} must return a finite number for each sample. For the rewards "
                f"{scores.rewards[numbers].tolist()} it returned {found.tolist()}."
            )
        values[numbers] = found
    return values
