"""Lays samples end to end, so that what begins a group's samples is computed once. Pure numpy."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from tandem.models.architecture import Architecture
from tandem.models.flops import forward_flops
from tandem.sample import Sample, Tokens

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class PrefixGroup:
    """A prompt and some of its responses, each with the place of its first trained token among the batch's."""

    samples: list[Sample]
    starts: list[int]

    @cached_property
    def branches(self) -> list[tuple[int, int]]:
        """The samples' numbers in order of their responses, each with how many tokens it shares with the one before."""
        inputs = [fed(sample) for sample in self.samples]
        order = sorted(range(len(inputs)), key=lambda number: inputs[number].tobytes())
        return [(order[0], 0), *((now, _num_shared(inputs[before], inputs[now])) for before, now in pairwise(order))]

    @property
    def prompt_size(self) -> int:
        return len(self.samples[0].prompt_tokens)

    @cached_property
    def size(self) -> int:
        """How many tokens are fed."""
        return self.prompt_size + sum(len(fed(self.samples[number])) - shared for number, shared in self.branches)


@dataclass(frozen=True)
class Mask:
    """Which keys each query attends to. A pack is in depth-first order, so that is `key <= query < ends[key]`."""

    ends: Indices  # [keys], of the whole pack
    queries: tuple[range, ...]
    """The whole pack, or a context-parallel rank's pieces of it."""

    @classmethod
    def causal(cls, size: int) -> "Mask":
        return cls(np.full(size, size), (range(size),))

    @property
    def is_causal(self) -> bool:
        """It is one whole sequence."""
        return len(self.queries) == 1 and bool(self.ends.min() == len(self.ends))


@dataclass(frozen=True)
class MicroBatch:
    """One micro-batch, or a context-parallel rank's share of one."""

    tokens: Indices  # [fed]
    positions: Indices  # [fed]; each response goes on from the end of its prompt
    mask: Mask
    predictors: Indices  # [trained]: the fed token whose logits predict each of the model's own
    targets: Indices  # [trained]
    places: Indices  # [trained]: among the batch's

    def flops(self, model: Architecture) -> int:
        """Of a forward pass."""
        pairs = int((self.positions + 1).sum())
        return forward_flops(model, len(self.tokens), pairs, int(np.count_nonzero(np.bincount(self.predictors))))


def pack(families: Sequence[PrefixGroup]) -> MicroBatch:
    tokens, positions, predictors = [], [], []
    ends, end = np.zeros(sum(family.size for family in families), np.int64), 0
    for family in families:
        prompt = family.samples[0].prompt_tokens
        path = np.arange(end, end := end + len(prompt))  # Where the tokens of the sequence at hand lie in the pack.
        tokens.append(prompt)
        positions.append(np.arange(len(prompt)))
        paths = {}
        for number, shared in family.branches:
            new = fed(family.samples[number])[shared:]
            paths[number] = path = np.concatenate([path[: len(prompt) + shared], np.arange(end, end := end + len(new))])
            tokens.append(new)
            positions.append(np.arange(len(path) - len(new), len(path)))
            ends[path] = end
        predictors += [paths[number][len(prompt) - 1 :][each.trained] for number, each in enumerate(family.samples)]
    samples = [sample for family in families for sample in family.samples]
    starts = [start for family in families for start in family.starts]
    return MicroBatch(
        tokens=np.concatenate(tokens, dtype=np.int64),
        positions=np.concatenate(positions),
        mask=Mask(ends, (range(end),)),
        predictors=np.concatenate(predictors),
        targets=np.concatenate([sample.response_tokens[sample.trained] for sample in samples], dtype=np.int64),
        places=np.concatenate([start + np.arange(len(own)) for start, own in zip(starts, predictors, strict=True)]),
    )


def placeholder() -> MicroBatch:
    """For a rank with nothing to do, which still has to take part in the step. It trains on no token."""
    one, none = np.zeros(1, np.int64), np.zeros(0, np.int64)
    return MicroBatch(one, one, Mask.causal(1), none, none, none)


def padded(pack: MicroBatch, multiple: int) -> MicroBatch:
    """With tokens at its end that nothing attends to or learns from. One sequence stays one sequence."""
    if not (extra := -len(pack.tokens) % multiple):
        return pack
    tokens, positions = (np.pad(each, (0, extra)) for each in (pack.tokens, pack.positions))
    mask = Mask.causal(len(tokens))
    if not pack.mask.is_causal:
        mask.ends[:-extra] = pack.mask.ends
    return replace(pack, tokens=tokens, positions=positions, mask=mask)


def share_of(pack: MicroBatch, rank: int, num_ranks: int) -> MicroBatch:
    """An early and a late piece, since late tokens attend to more. Twice `num_ranks` must divide the pack."""
    if num_ranks == 1:
        return pack
    size = len(pack.tokens) // (2 * num_ranks)
    pieces = tuple(range(piece * size, (piece + 1) * size) for piece in (rank, 2 * num_ranks - 1 - rank))
    own = np.concatenate(pieces)
    here = np.isin(pack.predictors, own)
    trained = own.searchsorted(pack.predictors[here]), pack.targets[here], pack.places[here]
    return MicroBatch(pack.tokens[own], pack.positions[own], Mask(pack.mask.ends, pieces), *trained)


def fed(sample: Sample) -> Tokens:
    """A response's last token predicts nothing."""
    return sample.response_tokens[:-1]


def _num_shared(one: Tokens, other: Tokens) -> int:
    length = min(len(one), len(other))
    return int(np.append(one[:length] != other[:length], True).argmax())
