"""Lays samples end to end, without padding, so that what begins a group's samples is computed once. Pure numpy."""

import heapq
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from tandem.models.architecture import Architecture
from tandem.models.flops import causal_pairs, forward_flops
from tandem.sample import Sample, Tokens

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Family:
    """A prompt and some of its responses, each with the place of its first trained token among the batch's."""

    samples: list[Sample]
    starts: list[int]

    @cached_property
    def branches(self) -> list[tuple[int, int]]:
        """The samples' numbers in order of their responses, each with how many tokens it shares with the one before."""
        fed = [_fed(sample) for sample in self.samples]
        order = sorted(range(len(fed)), key=lambda number: fed[number].tobytes())
        return [(order[0], 0), *((now, _num_shared(fed[before], fed[now])) for before, now in pairwise(order))]

    @cached_property
    def size(self) -> int:
        """How many tokens are fed."""
        own = (len(_fed(self.samples[number])) - shared for number, shared in self.branches)
        return len(self.samples[0].prompt_tokens) + sum(own)


@dataclass(frozen=True)
class Span:
    """The next tokens of a pack. They are the last of their `keys`, and each attends to those up to itself."""

    length: int
    keys: Indices


@dataclass(frozen=True)
class Pack:
    """One micro-batch, or a context-parallel rank's share of one."""

    tokens: Indices  # [fed]
    positions: Indices  # [fed]; each response goes on from the end of its prompt
    spans: list[Span]  # keys count through the shares of all ranks, one after another
    predictors: Indices  # [trained]: the fed token whose logits predict each of the model's own
    targets: Indices  # [trained]
    places: Indices  # [trained]: among the batch's

    def flops(self, model: Architecture) -> int:
        """Of a forward pass."""
        pairs = sum(causal_pairs(span.length, len(span.keys)) for span in self.spans)
        return forward_flops(model, len(self.tokens), pairs, len(np.unique(self.predictors)))


def plan_micro_batches(
    samples: Sequence[Sample], starts: Sequence[int], budget: int, num_ranks: int, at_least: int = 1
) -> list[list[list[Family]]]:
    """For each rank, the same number of micro-batches, as even as can be. Some may be empty.

    None is over the budget, unless it is one sample that is.
    """
    groups: dict[int, Family] = defaultdict(lambda: Family([], []))
    for sample, start in zip(samples, starts, strict=True):
        groups[sample.group].samples.append(sample)
        groups[sample.group].starts.append(start)
    fair_share = math.ceil(sum(group.size for group in groups.values()) / num_ranks)
    families = [part for group in groups.values() for part in _split(group, min(budget, fair_share))]
    families.sort(key=lambda family: -family.size)

    sizes = [min(family.size, budget) for family in families]
    per_rank = max(at_least, math.ceil(sum(sizes) / (budget * num_ranks)))
    while (bins := _fill(sizes, per_rank * num_ranks, budget)) is None:
        per_rank += 1 + per_rank // 16
    return [[[families[index] for index in held] for held in bins[rank::num_ranks]] for rank in range(num_ranks)]


def pack(families: Sequence[Family]) -> Pack:
    tokens, positions, spans, predictors = [], [], [], []
    end = 0
    for family in families:
        prompt = family.samples[0].prompt_tokens
        path = np.arange(end, end := end + len(prompt))  # Where the tokens of the sequence at hand lie in the pack.
        tokens.append(prompt)
        positions.append(np.arange(len(prompt)))
        spans.append(Span(len(prompt), path))
        paths = {}
        for number, shared in family.branches:
            new = _fed(family.samples[number])[shared:]
            paths[number] = path = np.concatenate([path[: len(prompt) + shared], np.arange(end, end := end + len(new))])
            tokens.append(new)
            positions.append(np.arange(len(path) - len(new), len(path)))
            spans += [Span(len(new), path)] * bool(len(new))
        predictors += [paths[number][len(prompt) - 1 :][each.own] for number, each in enumerate(family.samples)]
    samples = [sample for family in families for sample in family.samples]
    starts = [start for family in families for start in family.starts]
    return Pack(
        tokens=np.concatenate(tokens, dtype=np.int64),
        positions=np.concatenate(positions),
        spans=spans,
        predictors=np.concatenate(predictors),
        targets=np.concatenate([sample.response_tokens[sample.own] for sample in samples], dtype=np.int64),
        places=np.concatenate([start + np.arange(len(own)) for start, own in zip(starts, predictors, strict=True)]),
    )


def placeholder() -> Pack:
    """For a rank with nothing to do, which still has to take part in the step. It trains on no token."""
    one, none = np.zeros(1, np.int64), np.zeros(0, np.int64)
    return Pack(one, one, [Span(1, one)], none, none, none)


def padded(pack: Pack, multiple: int) -> Pack:
    """With a sequence at its end that nothing attends to or learns from."""
    size, extra = len(pack.tokens), -len(pack.tokens) % multiple
    if not extra:
        return pack
    tokens, positions = (np.pad(each, (0, extra)) for each in (pack.tokens, pack.positions))
    return replace(pack, tokens=tokens, positions=positions, spans=[*pack.spans, Span(extra, size + np.arange(extra))])


def share_of(pack: Pack, rank: int, num_ranks: int) -> Pack:
    """An early and a late piece, since late tokens attend to more. Twice `num_ranks` must divide the pack."""
    if num_ranks == 1:
        return pack
    pieces = np.arange(len(pack.tokens)).reshape(2 * num_ranks, -1)
    shares = np.concatenate([pieces[:num_ranks], pieces[num_ranks:][::-1]], axis=1)  # [rank, tokens]
    gathered = shares.flatten().argsort()  # Where each of the pack's tokens goes.
    spans = []
    for first, last in (pieces[piece, [0, -1]] for piece in (rank, -1 - rank)):
        for span in pack.spans:
            start, end = max(span.keys[-span.length], first), min(span.keys[-1], last) + 1
            if start < end:
                spans.append(Span(int(end - start), gathered[span.keys[span.keys < end]]))
    owners, predictors = np.divmod(gathered[pack.predictors], shares.shape[1])
    trained = (each[owners == rank] for each in (predictors, pack.targets, pack.places))
    return Pack(pack.tokens[shares[rank]], pack.positions[shares[rank]], spans, *trained)


def _fed(sample: Sample) -> Tokens:
    """A response's last token predicts nothing."""
    return sample.response_tokens[:-1]


def _num_shared(one: Tokens, other: Tokens) -> int:
    length = min(len(one), len(other))
    return int(np.append(one[:length] != other[:length], True).argmax())


def _split(group: Family, limit: int) -> list[Family]:
    """Each part repeats the prompt."""
    if group.size <= limit:
        return [group]
    parts: list[Family] = []
    size = 0
    for sample, start in zip(group.samples, group.starts, strict=True):
        if not parts or size + len(_fed(sample)) > limit:
            parts.append(Family([], []))
            size = len(sample.prompt_tokens)
        parts[-1].samples.append(sample)
        parts[-1].starts.append(start)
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
