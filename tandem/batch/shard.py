"""The third form of a sample: a `Shard` is all that one data-parallel replica gets of a batch, as a few arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tandem.algorithms.advantages import Floats, GroupMetrics, Scores
from tandem.columns import ROUTES, SAMPLING_MASK, Columns, join_columns
from tandem.sample import Sample, Tokens, num_shared

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class PrefixGroup:
    """Samples with one prompt that share a micro-batch. The prompt, and any prefix that they share, is fed once."""

    numbers: tuple[int, ...]
    """The samples' indices in the batch."""
    branches: list[tuple[int, int]]
    """The same numbers sorted by response, each with how many tokens it shares with the response before it."""
    prompt_size: int
    size: int
    """How many tokens are fed to the model."""

    @classmethod
    def of(cls, samples: Sequence[Sample], numbers: tuple[int, ...]) -> "PrefixGroup":
        inputs = {number: samples[number].response_tokens[:-1] for number in numbers}  # The last token is not fed.
        order = sorted(numbers, key=lambda number: inputs[number].tobytes())
        branches = [(order[0], 0), *((now, num_shared(inputs[last], inputs[now])) for last, now in pairwise(order))]
        prompt_size = len(samples[numbers[0]].prompt_tokens)
        size = prompt_size + sum(len(inputs[number]) - shared for number, shared in branches)
        return cls(numbers, branches, prompt_size, size)


Packing = list[list[PrefixGroup]]
"""The groups in each of a replica's micro-batches. An empty one keeps the replica in step with the others."""


@dataclass(frozen=True)
class UpdateBatch:
    """A replica's part of one optimizer update."""

    packing: Packing
    num_samples: int
    """How many all replicas train on. If none has anything to learn, `packing` only measures the log-prob gap."""
    num_tokens: int
    """How many tokens all replicas feed to the model."""
    num_sequences: int


@dataclass(frozen=True)
class Shard:
    numbers: Indices  # [samples]: their indices in the batch, ascending
    prompts: list[Tokens]  # [samples]; a group's are one array
    tokens: Tokens  # [response tokens]: the responses, end to end
    mask: NDArray[np.bool_]  # [response tokens]: which are trained
    bounds: Indices  # [samples + 1]: where each sample begins in `tokens`
    column_bounds: Indices  # [samples + 1]: where each sample begins in `columns`
    columns: Columns  # each [trained tokens]
    routes: np.ndarray | None  # [response tokens]: the column of that name, which untrained tokens need too
    sampling_mask: np.ndarray | None  # [trained tokens]

    @classmethod
    def of(cls, samples: Sequence[Sample], numbers: Sequence[int], **more: Any) -> Self:
        """Copies these samples of a batch into arrays, and leaves their text behind. `more` is a subclass's fields."""
        own = [samples[number] for number in numbers]
        prompts = {each.group: each.prompt_tokens for each in own}
        masks = (np.ones(len(each.response_tokens), bool) if each.mask is None else each.mask for each in own)
        # A replica may get no sample, and needs the same columns as the others.
        empty = {name: values[:0] for each in samples for name, values in each.columns.items()}
        columns, mask = (
            join_columns([empty, *(each.columns for each in own)]),
            np.concatenate([np.zeros(0, bool), *masks]),
        )
        routes = columns.pop(ROUTES, None)
        columns = columns if mask.all() else {name: values[mask] for name, values in columns.items()}
        return cls(
            numbers=np.array(numbers, np.int64),
            prompts=[prompts[each.group] for each in own],
            tokens=np.concatenate([np.zeros(0, np.int32), *(each.response_tokens for each in own)]),
            mask=mask,
            bounds=np.cumsum([0, *(len(each.response_tokens) for each in own)]),
            column_bounds=np.cumsum([0, *(each.num_trained for each in own)]),
            routes=routes,
            sampling_mask=columns.pop(SAMPLING_MASK, None),
            columns=columns,
            **more,
        )

    @property
    def lengths(self) -> Indices:
        """The number of trained tokens in each sample."""
        return np.diff(self.column_bounds)


@dataclass(frozen=True)
class TrainingShard(Shard):
    """A shard with all that the trainer needs for a step."""

    updates: list[UpdateBatch]
    weights: Floats  # [samples]: each token's weight in the loss
    advantages: Floats | None  # [samples]; None if the trainer computes them, from `scores` and its KL or values
    scores: Scores  # of the whole batch
    owners: Indices  # [samples]: the index in `scores` of each one's episode, which may have several sequences
    versions: frozenset[str]  # of all weights that sampled the batch
    metrics: GroupMetrics
    denominator: int  # of the whole batch's mean loss, which `weights` are already divided by
    continues: bool
    """Whether its batch is only a further part of a step's, whose earlier parts the ranks have accumulated."""
