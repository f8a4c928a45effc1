"""Divides samples among replicas, and a replica's among micro-batches, so that all have about the same FLOPs."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from tandem.batch.packing import Indices, PrefixGroup, fed
from tandem.models.architecture import Architecture
from tandem.models.flops import causal_pairs, forward_flops
from tandem.planner.memory import prefix_group_limit
from tandem.sample import Sample

TOLERANCE = 0.01
"""A bin that is no further above the mean is left as it is."""
PASSES = 3
MIXING_COST = 0.04
FLOPS, TOKENS = 0, 1


def deal_out(samples: Sequence[Sample], model: Architecture, num_replicas: int, *, lockstep: bool = False) -> Indices:
    """Each sample's replica. A group stays together, unless the slowest replica gains by repeating its prompt.

    Replicas in `lockstep` wait for each other in every micro-batch. They wait least if all have a like mix of long and
    short samples, so their groups are broken up where that costs little.
    """
    if num_replicas == 1 or not samples:
        return np.zeros(len(samples), np.int64)

    def dealt(parts: list[PrefixGroup]) -> _Bins:
        bins = _Bins(samples, parts, model, math.inf)
        bins.fill(num_replicas)
        bins.even_out(at_any_cost=True)
        return bins

    by_group = dealt(_groups(samples))
    if by_group.is_even and not lockstep:
        return by_group.of_sample
    by_sample = dealt([PrefixGroup([sample], [number]) for number, sample in enumerate(samples)])
    is_better = by_sample.loads[FLOPS].max() < (1 + MIXING_COST * lockstep) * by_group.loads[FLOPS].max()
    return (by_sample if is_better else by_group).of_sample


def plan_micro_batches(
    samples: Sequence[Sample],
    starts: Sequence[int],
    model: Architecture,
    budget: int,
    *,
    at_least: int = 1,
    even: bool = False,
) -> list[list[PrefixGroup]]:
    """As few as the budget allows, the costliest first. Some may be empty.

    Only one that holds a single group may be over the budget: see `prefix_group_limit`. `even` is for ranks that wait
    for each other in every micro-batch, and may repeat a prompt where that saves more waiting than it costs.
    """
    if not samples:
        return [[] for _ in range(at_least)]
    parts = [part for group in _groups(samples) for part in _split(group, budget)]
    bins = _Bins(samples, parts, model, budget)
    number = max(at_least, math.ceil(sum(min(part.size, budget) for part in parts) / budget))
    while not bins.fill(number):
        number += 1 + number // 16
    if even:
        bins.even_out(at_any_cost=False)
    plan: list[dict[int, PrefixGroup]] = [defaultdict(lambda: PrefixGroup([], [])) for _ in range(number)]
    for sample, start, place in zip(samples, starts, bins.of_sample, strict=True):
        plan[place][sample.group].samples.append(sample)
        plan[place][sample.group].starts.append(start)
    return [list(plan[place].values()) for place in np.argsort(-bins.loads[FLOPS], kind="stable")]


def _groups(samples: Sequence[Sample]) -> list[PrefixGroup]:
    """Their `starts` are the samples' numbers."""
    groups: dict[int, PrefixGroup] = defaultdict(lambda: PrefixGroup([], []))
    for number, sample in enumerate(samples):
        groups[sample.group].samples.append(sample)
        groups[sample.group].starts.append(number)
    return list(groups.values())


def _split(group: PrefixGroup, budget: int) -> list[PrefixGroup]:
    """Each part repeats the prompt. The longest responses come first, each into the first part that has room."""
    lengths = [len(fed(sample)) for sample in group.samples]
    limit = max(budget, prefix_group_limit(group.prompt_size, max(lengths), sum(lengths)))
    if group.size <= limit:
        return [group]
    parts: list[PrefixGroup] = []
    room: list[int] = []
    for number in sorted(range(len(lengths)), key=lambda number: -lengths[number]):
        at = next((at for at, left in enumerate(room) if left >= lengths[number]), len(parts))
        if at == len(parts):
            parts.append(PrefixGroup([], []))
            room.append(limit - group.prompt_size)
        parts[at].samples.append(group.samples[number])
        parts[at].starts.append(group.starts[number])
        room[at] -= lengths[number]
    return parts


class _Bins:
    """A bin pays for each of its responses, and once for each of their prompts, in FLOPs and in tokens."""

    def __init__(self, samples: Sequence[Sample], parts: list[PrefixGroup], model: Architecture, budget: float) -> None:
        self._parts, self._budget = parts, budget
        self._group = np.unique([sample.group for sample in samples], return_inverse=True)[1]
        self._own, self._prompt = np.zeros((2, 2, len(samples)))
        for part in parts:
            size = part.prompt_size
            self._prompt[:, part.starts] = [[forward_flops(model, size, causal_pairs(size, size), 0)], [size]]
            for number, shared in part.branches:
                # The tokens count in full, since a response that moves may lose those that it begins like.
                length = len(fed(part.samples[number]))
                new = length - shared
                flops = forward_flops(model, new, causal_pairs(new, size + length), new)
                self._own[:, part.starts[number]] = flops, length

    @property
    def is_even(self) -> bool:
        return bool(self.loads[FLOPS].max() <= (1 + TOLERANCE) * self.loads[FLOPS].mean())

    def fill(self, num_bins: int) -> bool:
        """Each part, costliest first, goes to the cheapest bin that has room for it. False if none has."""
        self.of_sample: Indices = np.zeros(len(self._group), np.int64)
        self.loads: np.ndarray = np.zeros((2, num_bins))
        flops = [self._own[FLOPS, part.starts].sum() + self._prompt[FLOPS, part.starts[0]] for part in self._parts]
        for cost, part in sorted(zip(flops, self._parts, strict=True), key=lambda each: -each[0]):
            has_room = (self.loads[TOKENS] + part.size <= self._budget) | (self.loads[TOKENS] == 0)
            if not has_room.any():
                return False
            place = np.where(has_room, self.loads[FLOPS], np.inf).argmin()
            self.of_sample[part.starts] = place
            self.loads[:, place] += cost, part.size
        return True

    def even_out(self, *, at_any_cost: bool) -> None:
        """Relieves the costly bins, by moving or swapping one sample at a time.

        A step must gain more than the prompts cost that it repeats, but `at_any_cost` not for the costliest bin.
        """
        num_bins, num_samples = self.loads.shape[1], len(self._group)
        # Each bin gets a sample that costs nothing, so that a move is a swap too.
        place = np.concatenate([self.of_sample, np.arange(num_bins)])
        group = np.pad(self._group + 1, (0, num_bins))
        own, prompt = (np.pad(each, ((0, 0), (0, num_bins))) for each in (self._own, self._prompt))
        counts = np.zeros((group.max() + 1, num_bins), np.int64)
        np.add.at(counts, (group, place), 1)
        once = prompt / counts[group, place]
        self.loads = loads = np.stack([np.bincount(place, each, num_bins) for each in own + once])

        def after(leaving: Indices, coming: Indices) -> np.ndarray:
            """The loads of the bin that `leaving` is in."""
            here, differ = place[leaving], group[leaving] != group[coming]
            freed = own[:, leaving] + prompt[:, leaving] * (differ & (counts[group[leaving], here] == 1))
            return loads[:, here] - freed + own[:, coming] + prompt[:, coming] * (counts[group[coming], here] == 0)

        def relieve(number: int) -> bool:
            load, inside = loads[FLOPS, number], place == number
            ours, theirs = np.flatnonzero(inside[:num_samples])[:, None], np.flatnonzero(~inside)[None]
            source, target = after(ours, theirs), after(theirs, ours)
            gain = load - np.maximum(source[FLOPS], target[FLOPS])
            added = source[FLOPS] + target[FLOPS] - load - loads[FLOPS, place[theirs]]
            allowed = (np.maximum(source[TOKENS], target[TOKENS]) <= self._budget) & (gain > 1e-4 * load)
            allowed &= (at_any_cost and load == loads[FLOPS].max()) | (added < gain)
            if not allowed.any():
                return False
            row, column = np.unravel_index(np.where(allowed, gain - added / 2, -np.inf).argmax(), gain.shape)
            pair = np.array([ours[row, 0], theirs[0, column]])
            loads[:, place[pair]] = np.stack([source[:, row, column], target[:, row, column]], axis=1)
            moved, to = (each[pair < num_samples] for each in (pair, place[pair[::-1]]))
            np.subtract.at(counts, (group[moved], place[moved]), 1)
            np.add.at(counts, (group[moved], to), 1)
            place[moved] = to
            return True

        for _ in range(PASSES):  # Relieving one bin may make room for one that was stuck.
            stuck = np.zeros(num_bins, bool)
            while (left := np.where(stuck, 0, loads[FLOPS])).max() > (1 + TOLERANCE) * loads[FLOPS].mean():
                stuck[left.argmax()] = not relieve(int(left.argmax()))
        self.of_sample = place[:num_samples]
