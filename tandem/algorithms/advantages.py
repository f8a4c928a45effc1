"""From a batch's rewards to an advantage and a weight for each token, so the trainer needn't know the algorithm."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from tandem.algorithms.presets import Algorithm
from tandem.sample import Sample

Floats = NDArray[np.float32]
EPSILON = 1e-6
KEPT = "kept_by_filter"


def is_informative(group: Sequence[Sample]) -> bool:
    """Dynamic sampling keeps only such groups. `algorithm.filter` leaves its verdict among the reward's parts."""
    if verdicts := [sample.parts[KEPT] for sample in group if KEPT in sample.parts]:
        return bool(verdicts[0])
    return len({sample.reward for sample in group} - {None}) > 1


def shaped_reward(sample: Sample, algorithm: Algorithm) -> float | None:
    """With DAPO's soft penalty for a response that comes near the limit."""
    if sample.reward is None or not algorithm.overlong:
        return sample.reward
    ramp = algorithm.overlong * algorithm.max_tokens
    return sample.reward - max(0.0, len(sample.response_tokens) - (algorithm.max_tokens - ramp)) / ramp


def advantages(groups: Sequence[int], rewards: Sequence[float | None], algorithm: Algorithm) -> list[float | None]:
    """Each reward against its group's. A missing reward stays missing, and counts nowhere."""
    scored = defaultdict(list)
    for group, reward in zip(groups, rewards, strict=True):
        if reward is not None:
            scored[group].append(reward)
    baselines, scales = {}, {}
    for group, values in scored.items():
        # statistics is exact, so equal rewards give exactly 0, and those samples can be skipped.
        baselines[group], scales[group] = 0.0 if algorithm.baseline == "none" else statistics.mean(values), 1.0
        if algorithm.baseline == "others" and len(values) > 1:
            scales[group] *= len(values) / (len(values) - 1)
        if algorithm.normalize == "group" and len(values) > 1:
            scales[group] /= statistics.stdev(values) + EPSILON
    return [
        None if reward is None else (reward - baselines[group]) * scales[group]
        for group, reward in zip(groups, rewards, strict=True)
    ]


@dataclass(frozen=True)
class Scores:
    """A batch without its tokens."""

    groups: NDArray[np.int64]
    rewards: NDArray[np.float64]
    """Shaped. NaN where there is none."""
    lengths: NDArray[np.int64]
    """In own tokens."""

    @classmethod
    def of(cls, samples: Sequence[Sample], algorithm: Algorithm) -> "Scores":
        rewards = np.array([shaped_reward(sample, algorithm) for sample in samples], np.float64)
        return cls(
            np.array([each.group for each in samples]), rewards, np.array([each.num_trained for each in samples])
        )


def sample_advantages(scores: Scores, algorithm: Algorithm) -> NDArray[np.float64]:
    """What each of a sample's tokens gets if there is no KL in the reward. NaN for one that counts nowhere."""
    if algorithm.supervised:
        return np.ones(len(scores.groups))
    values = _against_groups(scores, algorithm)
    if algorithm.normalize == "batch" and (lengths := scores.lengths[counted := ~np.isnan(values)]).any():
        values -= values[counted][0]  # Equal values become exactly 0.
        values -= np.average(values[counted], weights=lengths)
        values /= np.sqrt(np.average(values[counted] ** 2, weights=lengths)) + EPSILON
    return values


def token_advantages(
    scores: Scores,
    algorithm: Algorithm,
    own: NDArray[np.int64] | slice = slice(None),
    drift: Floats | None = None,
    add_up: Callable[[NDArray[np.float64]], NDArray[np.float64]] = np.asarray,
) -> Floats:
    """For the tokens of the `own` samples, end to end. `drift` is their log-probs less the reference model's.

    `add_up` sums over all who hold some of the batch.
    """
    lengths = scores.lengths[own]
    costs = [] if drift is None else np.split(algorithm.kl * drift.astype(np.float64), lengths.cumsum())[:-1]
    if drift is not None and algorithm.kl_in == "reward":
        totals = np.zeros(len(scores.rewards))
        totals[own] = [each.sum() for each in costs]
        scores = replace(scores, rewards=scores.rewards - add_up(totals))
    if drift is None or algorithm.kl_in != "returns" or algorithm.supervised:
        return np.repeat(np.nan_to_num(sample_advantages(scores, algorithm))[own].astype(np.float32), lengths)

    by_sample = _against_groups(scores, algorithm)
    values = np.repeat(by_sample[own], lengths) - np.concatenate([[], *(each[::-1].cumsum()[::-1] for each in costs)])
    if algorithm.normalize == "batch" and (size := scores.lengths[counted := ~np.isnan(by_sample)].sum()):
        values -= by_sample[counted][0]
        values -= add_up(np.array([np.nansum(values)])) / size
        values /= np.sqrt(add_up(np.array([np.nansum(values**2)])) / size) + EPSILON
    return np.nan_to_num(values).astype(np.float32)


def _against_groups(scores: Scores, algorithm: Algorithm) -> NDArray[np.float64]:
    rewards = [None if math.isnan(each) else each for each in scores.rewards.tolist()]
    return np.array(advantages(scores.groups.tolist(), rewards, algorithm), np.float64)


def token_weights(samples: Sequence[Sample], algorithm: Algorithm) -> list[float]:
    """What each of a sample's tokens counts in an update's loss. With these, gradients are simply summed."""
    lengths = [sample.num_trained * (algorithm.supervised or sample.reward is not None) for sample in samples]
    num_samples, num_tokens = sum(map(bool, lengths)), sum(lengths)
    fixed = {"token": num_tokens, "fixed": num_samples * algorithm.max_tokens}.get(algorithm.average)
    return [1 / (fixed or num_samples * length) if length else 0.0 for length in lengths]


def split_updates(samples: Sequence[Sample], num_updates: int) -> list[list[int]]:
    """The samples' numbers in consecutive parts of whole groups, as even as can be. Too few groups make fewer parts."""
    places = {group: place for place, group in enumerate(sorted({sample.group for sample in samples}))}
    parts = defaultdict(list)
    for number, sample in enumerate(samples):
        parts[places[sample.group] * num_updates // len(places)].append(number)
    return [parts[key] for key in sorted(parts)]
