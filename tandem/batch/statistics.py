"""Computes the metrics that describe a batch of samples."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from tandem.run.metrics import Metrics
from tandem.sample import FAILED, Sample, step_of


def summarize(samples: Sequence[Sample]) -> Metrics:
    """Averages rewards and lengths. A part of the reward is averaged over the samples that have it."""
    rewards = [sample.reward for sample in samples if sample.reward is not None]
    parts = defaultdict(list)
    for name, value in (each for sample in samples for each in sample.parts.items() if each[0] != FAILED):
        parts[name if name == "accuracy" else f"reward/{name}"].append(value)
    return {
        "reward": statistics.fmean(rewards),
        **{name: statistics.fmean(values) for name, values in parts.items()},
        "reward_failures": sum(map(has_failed, samples)),
        "response_length": statistics.fmean(sample.num_trained_in_episode for sample in samples),
        "truncated": statistics.fmean(sample.finish_reason == "length" for sample in samples),
        **count_tokens(samples),
    }


def by_source(drawn: Sequence[Sample], trained: Sequence[Sample]) -> Metrics:
    """Describes each named source's samples. `groups` counts those that are trained on, and the rest all drawn."""
    metrics: Metrics = {}
    for name in sorted({sample.source for sample in drawn} - {""}):
        own = [sample for sample in drawn if sample.source == name]
        values = summarize(own) if any(sample.reward is not None for sample in own) else count_tokens(own)
        values["groups"] = len({sample.group for sample in trained if sample.source == name})
        metrics |= {f"source/{name}/{key}": value for key, value in values.items()}
    return metrics


def count_tokens(samples: Sequence[Sample]) -> Metrics:
    """Tokens between the model's turns, such as a tool's result, count as prompt tokens."""
    trained = sum(sample.num_trained_in_episode for sample in samples)
    total = sum(len(each.prompt_tokens) + len(each.response_tokens) for sample in samples for each in sample.sequences)
    return {"prompt_tokens": total - trained, "response_tokens": trained}


def has_failed(sample: Sample) -> bool:
    return sample.reward is None or FAILED in sample.parts


def rewards_differ(group: Sequence[Sample]) -> bool:
    return len({each.reward for each in group} - {None}) > 1


def approx_entropy(samples: Sequence[Sample]) -> float:
    """Estimates the sampler's entropy, as the mean negative log-prob of the tokens that it drew."""
    total = sum(float(each.logprobs[each.trained].sum()) for sample in samples for each in sample.sequences)
    return -total / max(1, sum(sample.num_trained_in_episode for sample in samples))


def preference_metrics(log_ratios: Sequence[float], beta: float) -> Metrics:
    """Returns DPO's metrics, from the log-ratios of each pair's chosen and rejected reply in turn."""
    margins = beta * np.subtract(log_ratios[::2], log_ratios[1::2])
    values = {"loss": np.logaddexp(0, -margins), "accuracy": margins > 0, "margin": margins}
    return {name: float(each.mean()) for name, each in values.items()}


def staleness(samples: Sequence[Sample], trained: int) -> Metrics:
    """Measures by how many steps the weights that sampled each token are behind those of step `trained`."""
    ages: Counter[int] = Counter()
    for sample in (each for episode in samples for each in episode.sequences if each.weight_version):
        ends = [*(first for first, _ in sample.later_versions), len(sample.response_tokens)]
        for (first, version), end in zip(sample.versions, ends, strict=True):
            ages[trained - step_of(version)] += end - first
    return {"staleness": statistics.fmean(ages, list(ages.values())), "max_staleness": max(ages)}


def pass_at_k(samples: Sequence[Sample]) -> Metrics:
    """The unbiased estimate of Chen et al. (2021), for powers of 2 and for all samples. A failed one is left out."""
    right = defaultdict(list)
    for sample in samples:
        if sample.reward is not None:
            right[sample.group].append(sample.parts["accuracy"] >= 1)
    most = max(map(len, right.values()))
    return {
        f"pass@{k}": statistics.fmean(
            1 - math.comb(each.count(False), k) / math.comb(len(each), k) for each in right.values() if len(each) >= k
        )
        for k in range(1, most + 1)
        if most > 1 and (k == most or k.bit_count() == 1)
    }
