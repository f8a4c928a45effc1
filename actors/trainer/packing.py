"""Lays samples end to end, without padding, so that a group's prompt is computed once. Pure numpy."""

import heapq
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tandem.sample import Sample, Tokens

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Family:
    """A prompt and some of its responses, each with the weight of its tokens in the loss."""

    samples: list[Sample]
    weights: list[float]

    @property
    def lengths(self) -> list[int]:
        """The tokens to feed: the prompt's, then each distinct response's."""
        distinct = {_fed(sample).tobytes(): len(_fed(sample)) for sample in self.samples}
        return [len(self.samples[0].prompt_tokens), *distinct.values()]


@dataclass(frozen=True)
class Pack:
    """One micro-batch."""

    tokens: Indices  # [fed]
    positions: Indices  # [fed]; each response goes on from the end of its prompt
    lengths: list[list[int]]  # for each family, as in Family.lengths
    predictors: Indices  # [trained]: the fed token whose logits predict each response token
    targets: Indices  # [trained]
    weights: NDArray[np.float32]  # [trained]
    server_logprobs: NDArray[np.float32]  # [trained]


def plan_micro_batches(
    samples: Sequence[Sample], weights: Sequence[float], budget: int, num_ranks: int
) -> list[list[list[Family]]]:
    """For each rank, the same number of micro-batches, as even as can be. Some may be empty.

    None is over the budget, unless it is one sample that is.
    """
    groups: dict[int, Family] = defaultdict(lambda: Family([], []))
    for sample, weight in zip(samples, weights, strict=True):
        groups[sample.group].samples.append(sample)
        groups[sample.group].weights.append(weight)
    fair_share = math.ceil(sum(sum(group.lengths) for group in groups.values()) / num_ranks)
    families = [part for group in groups.values() for part in _split(group, min(budget, fair_share))]
    families.sort(key=lambda family: -sum(family.lengths))

    sizes = [min(sum(family.lengths), budget) for family in families]
    per_rank = max(1, math.ceil(sum(sizes) / (budget * num_ranks)))
    while (bins := _fill(sizes, per_rank * num_ranks, budget)) is None:
        per_rank += 1 + per_rank // 16
    return [[[families[index] for index in held] for held in bins[rank::num_ranks]] for rank in range(num_ranks)]


def pack(families: Sequence[Family]) -> Pack:
    tokens, positions, predictors = [], [], []
    end = 0
    for family in families:
        prompt = family.samples[0].prompt_tokens
        tokens.append(prompt)
        positions.append(np.arange(len(prompt)))
        end += len(prompt)
        last_of_prompt, starts = end - 1, {}
        for sample in family.samples:
            fed = _fed(sample)
            if (key := fed.tobytes()) not in starts:  # Short answers are often the same, and are then fed once.
                starts[key] = end
                tokens.append(fed)
                positions.append(len(prompt) + np.arange(len(fed)))
                end += len(fed)
            predictors += [np.array([last_of_prompt]), starts[key] + np.arange(len(fed))]
    samples = [sample for family in families for sample in family.samples]
    weights = np.array([weight for family in families for weight in family.weights], dtype=np.float32)
    return Pack(
        tokens=np.concatenate(tokens, dtype=np.int64),
        positions=np.concatenate(positions),
        lengths=[family.lengths for family in families],
        predictors=np.concatenate(predictors),
        targets=np.concatenate([sample.response_tokens for sample in samples], dtype=np.int64),
        weights=weights.repeat([len(sample.response_tokens) for sample in samples]),
        server_logprobs=np.concatenate([sample.logprobs for sample in samples]),
    )


def placeholder() -> Pack:
    """For a rank with nothing to do, which still has to take part in the step. It trains on no token."""
    one, none, no_floats = np.zeros(1, np.int64), np.zeros(0, np.int64), np.zeros(0, np.float32)
    return Pack(one, one, [[1]], none, none, no_floats, no_floats)


def _fed(sample: Sample) -> Tokens:
    """A response's last token predicts nothing."""
    return sample.response_tokens[:-1]


def _split(group: Family, limit: int) -> list[Family]:
    """Each part repeats the prompt."""
    if sum(group.lengths) <= limit:
        return [group]
    parts: list[Family] = []
    size = 0
    for sample, weight in zip(group.samples, group.weights, strict=True):
        if not parts or size + len(_fed(sample)) > limit:
            parts.append(Family([], []))
            size = len(sample.prompt_tokens)
        parts[-1].samples.append(sample)
        parts[-1].weights.append(weight)
        size += len(_fed(sample))
    return parts


def _fill(sizes: Sequence[int], num_bins: int, budget: int) -> list[list[int]] | None:
    """Puts each size, largest first, in the emptiest bin. None if that overfills one."""
    heap: list[tuple[int, int, list[int]]] = [(0, number, []) for number in range(num_bins)]
    for index, size in enumerate(sizes):
        load, number, held = heap[0]
        if load + size > budget:
            return None
        held.append(index)
        heapq.heapreplace(heap, (load + size, number, held))
    return [held for _, _, held in sorted(heap)]
