"""From a batch's rewards to an advantage and a weight for each token, so the trainer needn't know the algorithm."""

import statistics
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tandem.algorithms.presets import Algorithm
from tandem.sample import Sample

Floats = NDArray[np.float32]
EPSILON = 1e-6


def is_informative(group: Sequence[Sample]) -> bool:
    """Dynamic sampling keeps only such groups."""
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


def token_advantages(samples: Sequence[Sample], algorithm: Algorithm, drift: Floats | None = None) -> Floats:
    """For the samples' own tokens, end to end. `drift` is their log-probs less the reference model's."""
    lengths = np.array([sample.num_own for sample in samples])
    if algorithm.supervised:
        return np.ones(lengths.sum(), np.float32)
    rewards = [shaped_reward(sample, algorithm) for sample in samples]
    costs = [] if drift is None else np.split(algorithm.kl * drift.astype(np.float64), lengths.cumsum()[:-1])
    if costs and algorithm.kl_in == "reward":
        rewards = [None if each is None else each - float(own.sum()) for each, own in zip(rewards, costs, strict=True)]
    by_sample = advantages([sample.group for sample in samples], rewards, algorithm)
    values = np.repeat([each or 0.0 for each in by_sample], lengths)
    if costs and algorithm.kl_in == "returns":
        values -= np.concatenate([own[::-1].cumsum()[::-1] for own in costs])
    counted = np.repeat([each is not None for each in by_sample], lengths)
    if algorithm.normalize == "batch" and counted.any():
        values -= values[counted][0]  # Equal values become exactly 0.
        values = (values - values[counted].mean()) / (values[counted].std() + EPSILON)
    return (values * counted).astype(np.float32)


def token_weights(samples: Sequence[Sample], algorithm: Algorithm) -> list[float]:
    """What each of a sample's tokens counts in an update's loss. With these, gradients are simply summed."""
    lengths = [sample.num_own * (algorithm.supervised or sample.reward is not None) for sample in samples]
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
