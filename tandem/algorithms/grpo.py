"""GRPO. It gives each sample a weight for its tokens, so the trainer needn't know which algorithm runs."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tandem.config.schema import AlgorithmConfig
from tandem.sample import Sample

if TYPE_CHECKING:
    from torch import Tensor


def advantages(groups: Sequence[int], rewards: Sequence[float | None]) -> list[float | None]:
    """Each reward's distance from its group's mean, in standard deviations. A missing reward stays missing."""
    scored = defaultdict(list)
    for group, reward in zip(groups, rewards, strict=True):
        if reward is not None:
            scored[group].append(reward)
    # statistics is exact, so equal rewards give exactly 0, and those samples can be skipped.
    mean = {group: statistics.mean(values) for group, values in scored.items()}
    spread = {group: statistics.stdev(values) if len(values) > 1 else 0.0 for group, values in scored.items()}
    return [
        None if reward is None else (reward - mean[group]) / (spread[group] + 1e-6)
        for group, reward in zip(groups, rewards, strict=True)
    ]


def token_weights(samples: Sequence[Sample], algorithm: AlgorithmConfig) -> list[float]:
    """For each sample, its advantage over the batch's denominator. A sample without a reward counts nowhere."""
    scored = [sample for sample in samples if sample.reward is not None]
    num_tokens = sum(len(sample.response_tokens) for sample in scored)

    def denominator(sample: Sample) -> int:
        return num_tokens if algorithm.average == "token" else len(scored) * len(sample.response_tokens)

    values = advantages([sample.group for sample in samples], [sample.reward for sample in samples])
    return [value / denominator(sample) if value else 0.0 for sample, value in zip(samples, values, strict=True)]


def split_updates(samples: Sequence[Sample], num_updates: int) -> list[list[Sample]]:
    """Consecutive parts of a batch, of whole groups, as even as can be."""
    places = {group: place for place, group in enumerate(sorted({sample.group for sample in samples}))}
    parts: list[list[Sample]] = [[] for _ in range(num_updates)]
    for sample in samples:
        parts[places[sample.group] * num_updates // len(places)].append(sample)
    return parts


def policy_loss(logprobs: "Tensor", old_logprobs: "Tensor", weights: "Tensor", clip: float) -> "Tensor":
    """PPO's clipped surrogate."""
    ratio = (logprobs - old_logprobs).exp()
    return -(weights * ratio).minimum(weights * ratio.clamp(1 - clip, 1 + clip)).sum()
