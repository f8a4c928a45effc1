"""The fourth form of a sample: a `MicroBatch` lays samples end to end, so that a shared prefix is computed once."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from tandem.batch.routing import replayed_routes
from tandem.batch.shard import Indices, PrefixGroup, Shard
from tandem.columns import ROUTES, Columns
from tandem.images.tokens import images_in
from tandem.models.architecture import Architecture
from tandem.models.flops import forward_flops
from tandem.sample import Sample


@dataclass(frozen=True)
class Mask:
    """Which keys each query attends to. Tokens are in depth-first order, so that is `key <= query < ends[key]`."""

    ends: Indices  # [keys], of the whole micro-batch
    queries: tuple[range, ...]
    """The whole micro-batch, or a context-parallel rank's pieces of it."""
    positions: Indices  # [keys], for sliding windows and recurrent layers; the padding counts as one sequence

    @classmethod
    def causal(cls, size: int) -> "Mask":
        return cls(np.full(size, size), (range(size),), np.arange(size))

    @property
    def is_causal(self) -> bool:
        """Whether this is the plain causal mask of one sequence."""
        return len(self.queries) == 1 and bool(self.ends.min() == len(self.ends))


@dataclass(frozen=True)
class MicroBatch:
    """The input of one forward pass, or a context-parallel rank's part of it."""

    tokens: Indices  # [fed]
    positions: Indices  # [fed]; each response goes on from the end of its prompt
    mask: Mask
    predictors: Indices  # [trained]: the fed token whose logits predict each trained token
    targets: Indices  # [trained]
    column_indices: Indices  # [trained]: where each trained token is in the shard's columns
    sampling_mask: np.ndarray | None = None  # [trained]
    routing: Columns = field(default_factory=dict)
    """What the MoE routers get, each [fed, ...] with zeros for padding. See `tandem.batch.routing`."""
    images: Sequence[tuple[int, int]] = ()
    """Where each image begins in the whole micro-batch, and its number."""

    def flops(self, model: Architecture) -> int:
        """Counts the FLOPs of a forward pass."""
        pairs = int((self.positions + 1).sum())
        return forward_flops(model, len(self.tokens), pairs, int(np.count_nonzero(np.bincount(self.predictors))))


def pack(shard: Shard, groups: Sequence[PrefixGroup], model: Architecture | None = None) -> MicroBatch:
    """Packs some of a shard's samples. Without any, it gives one token that is not trained, for an idle rank.

    `model` is needed to read the servers' routes.
    """
    if not groups:
        one, none = np.zeros(1, np.int64), np.zeros(0, np.int64)
        return MicroBatch(one, one, Mask.causal(1), none, none, none)
    tokens, positions, predictors, targets, column_indices = [], [], [], [], []
    ends, end = np.zeros(sum(group.size for group in groups), np.int64), 0
    routed: list[tuple[Indices, np.ndarray]] = []
    for group in groups:
        indices = dict(zip(group.numbers, shard.numbers.searchsorted(group.numbers), strict=True))
        spans = {number: slice(*shard.bounds[index : index + 2]) for number, index in indices.items()}
        prompt = shard.prompts[indices[group.numbers[0]]]
        tokens.append(prompt)
        positions.append(np.arange(len(prompt)))
        path, paths = np.arange(end, end := end + len(prompt)), {}  # A path is where a sequence's tokens lie.
        for number, shared in group.branches:
            new = shard.tokens[spans[number]][shared:-1]
            paths[number] = path = np.concatenate([path[: len(prompt) + shared], np.arange(end, end := end + len(new))])
            tokens.append(new)
            positions.append(np.arange(len(path) - len(new), len(path)))
            ends[path] = end
        for number, index in indices.items():
            trained = shard.mask[spans[number]]
            predictors.append(paths[number][len(prompt) - 1 :][trained])
            targets.append(shard.tokens[spans[number]][trained])
            column_indices.append(np.arange(*shard.column_bounds[index : index + 2]))
            routed += [] if shard.routes is None else [(paths[number], shard.routes[spans[number]])]
    routing = {ROUTES: replayed_routes(routed, end, model)} if routed and model else {}
    joined = partial(np.concatenate, dtype=np.int64)
    mask, trained_parts = (
        Mask(ends, (range(end),), joined(positions)),
        (joined(predictors), joined(targets), joined(column_indices)),
    )
    kept = None if shard.sampling_mask is None else shard.sampling_mask[trained_parts[-1]]
    return MicroBatch(fed := joined(tokens), mask.positions, mask, *trained_parts, kept, routing, images_in(fed))


def pack_all(samples: Sequence[Sample]) -> MicroBatch:
    """Packs samples into one micro-batch, however large, for checks and benchmarks."""
    groups: dict[int, tuple[int, ...]] = {}
    for number, sample in enumerate(samples):
        groups[sample.group] = (*groups.get(sample.group, ()), number)
    return pack(Shard.of(samples, range(len(samples))), [PrefixGroup.of(samples, each) for each in groups.values()])


def padded(batch: MicroBatch, multiple: int) -> MicroBatch:
    """Appends tokens that nothing attends to or trains on. A single sequence keeps its causal mask."""
    if not (extra := -len(batch.tokens) % multiple):
        return batch
    tokens, positions = (np.pad(each, (0, extra)) for each in (batch.tokens, batch.positions))
    mask = Mask.causal(len(tokens))
    if not batch.mask.is_causal:
        mask.ends[:-extra] = batch.mask.ends
        mask.positions[:] = np.concatenate([batch.positions, np.arange(extra)])
    routing = {name: np.pad(each, [(0, extra), *[(0, 0)] * (each.ndim - 1)]) for name, each in batch.routing.items()}
    return replace(batch, tokens=tokens, positions=positions, mask=mask, routing=routing)


def context_parallel_part(batch: MicroBatch, rank: int, num_ranks: int) -> MicroBatch:
    """Gives a rank an early and a late piece, as late tokens attend to more. Twice `num_ranks` must divide the size."""
    if num_ranks == 1:
        return batch
    size = len(batch.tokens) // (2 * num_ranks)
    pieces = tuple(range(piece * size, (piece + 1) * size) for piece in (rank, 2 * num_ranks - 1 - rank))
    fed = np.concatenate(pieces)
    here = np.isin(batch.predictors, fed)
    trained = fed.searchsorted(batch.predictors[here]), batch.targets[here], batch.column_indices[here]
    kept = None if batch.sampling_mask is None else batch.sampling_mask[here]
    routing = {name: each[fed] for name, each in batch.routing.items()}
    mask = replace(batch.mask, queries=pieces)
    return MicroBatch(batch.tokens[fed], batch.positions[fed], mask, *trained, kept, routing, batch.images)
