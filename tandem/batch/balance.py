"""Divides samples among replicas, and a replica's among micro-batches, so that all have about the same FLOPs."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from tandem.batch.shard import Indices, Packing, PrefixGroup
from tandem.models.architecture import Architecture
from tandem.models.flops import causal_pairs, forward_flops
from tandem.planner.memory import prefix_group_limit
from tandem.sample import Sample

TOLERANCE = 0.01
"""A bin that is no further above the mean is left as it is."""
PASSES = 3
MIXING_COST = 0.04
"""How much more work replicas in lockstep accept, to get a like mix of long and short samples."""
FLOPS, TOKENS = 0, 1


class Balancer:
    """Balances one batch. Its methods take and return samples by their indices in that batch."""

    def __init__(
        self, samples: Sequence[Sample], model: Architecture, *, share_prefixes: bool = True, whole_groups: bool = False
    ) -> None:
        """With `whole_groups`, a group stays in one micro-batch at any cost, because its loss needs all its samples."""
        self._model, self._fed = model, [len(sample.response_tokens) - 1 for sample in samples]
        self._shares, self._whole_groups = share_prefixes, whole_groups
        self._prefix_ids = [
            sample.group if self._shares or whole_groups else number for number, sample in enumerate(samples)
        ]
        self._group_of = cache(partial(PrefixGroup.of, samples))

    def assign_replicas(self, numbers: Sequence[int], num_replicas: int, *, lockstep: bool = False) -> list[list[int]]:
        """Returns each replica's samples. A group stays together, unless splitting it speeds up the slowest replica.

        Replicas in `lockstep` wait for each other in every micro-batch. They wait least if all have a like mix of long
        and short samples, so their groups are split where that costs little.
        """
        if num_replicas == 1:
            return [list(numbers)]

        def balanced(groups: list[PrefixGroup]) -> _Bins:
            bins = self._bins(numbers, groups, math.inf)
            bins.fill(num_replicas)
            if not self._whole_groups:
                bins.even_out(at_any_cost=True)
            return bins

        best = balanced(self._groups(numbers))
        if (lockstep or not best.is_even) and not self._whole_groups:
            apart = balanced([self._group_of((number,)) for number in numbers])
            if apart.loads[FLOPS].max() < (1 + MIXING_COST * lockstep) * best.loads[FLOPS].max():
                best = apart
        return best.contents

    def plan_micro_batches(
        self, numbers: Sequence[int], budget: int, *, at_least: int = 1, even: bool = False
    ) -> Packing:
        """Returns as few micro-batches as the token budget allows, the costliest first. Some may be empty.

        Only one that holds a single group may exceed the budget: see `prefix_group_limit`. `even` is for ranks that
        wait for each other in every micro-batch, and may repeat a prompt where that saves more waiting than it costs.
        """
        if not numbers:
            return [[] for _ in range(at_least)]
        parts = [part for group in self._groups(numbers) for part in self._split(group, budget)]
        bins = self._bins(numbers, parts, budget)
        count = max(at_least, math.ceil(sum(min(part.size, budget) for part in parts) / budget))
        while not bins.fill(count):
            count += 1 + count // 16
        if even and not self._whole_groups:
            bins.even_out(at_any_cost=False)
        contents = bins.contents
        ordered = [contents[index] for index in np.argsort(-bins.loads[FLOPS], kind="stable")]
        return [self._groups(each) if self._shares else [self._group_of((n,)) for n in each] for each in ordered]

    def _groups(self, numbers: Sequence[int]) -> list[PrefixGroup]:
        groups = defaultdict(list)
        for number in numbers:
            groups[self._prefix_ids[number]].append(number)
        return [self._group_of(tuple(each)) for each in groups.values()]

    def _split(self, group: PrefixGroup, budget: int) -> list[PrefixGroup]:
        """Splits a group that is over the budget, by first-fit decreasing. Each part repeats the prompt."""
        order, shared = zip(*group.branches, strict=True)
        lengths, prompt = np.array([self._fed[number] for number in order]), group.prompt_size
        limit = max(budget, prefix_group_limit(prompt, int(lengths.max()), int(lengths.sum())))
        if group.size <= limit or self._whole_groups:
            return [group]
        parts: list[list[int]] = []
        free: list[int] = []
        costs: list[Indices] = []  # How many tokens each response would add to the part.
        for at in np.lexsort((order, -lengths)):
            part = next((part for part, left in enumerate(free) if left >= costs[part][at]), len(parts))
            if part == len(parts):
                parts.append([])
                free.append(limit - prompt)
                costs.append(lengths)
            parts[part].append(order[at])
            free[part] -= costs[part][at]
            # In sorted order, two responses share the least that any neighbours between them share.
            before, after = (np.minimum.accumulate(np.array(each, int)) for each in (shared[at:0:-1], shared[at + 1 :]))
            costs[part] = np.minimum(costs[part], lengths - np.concatenate([before[::-1], [0], after]))
        return [self._group_of(tuple(part)) for part in parts]

    def _bins(self, numbers: Sequence[int], parts: list[PrefixGroup], budget: float) -> "_Bins":
        index = {number: at for at, number in enumerate(numbers)}
        members = [[index[number] for number in part.numbers] for part in parts]
        response, prompt = np.zeros((2, 2, len(numbers)))
        for part, at in zip(parts, members, strict=True):
            size = part.prompt_size
            prompt[:, at] = [[forward_flops(self._model, size, causal_pairs(size, size), 0)], [size]]
            for number, shared in part.branches:
                # The tokens count in full, since a response that moves may leave those that share its prefix.
                length, new = self._fed[number], self._fed[number] - shared
                flops = forward_flops(self._model, new, causal_pairs(new, size + length), new)
                response[:, index[number]] = flops, length
        group = np.unique([self._prefix_ids[number] for number in numbers], return_inverse=True)[1]
        items = [(at, part.size) for part, at in zip(parts, members, strict=True)]
        return _Bins(np.array(numbers), group, response, prompt, items, budget)


@dataclass
class _Bins:
    """Bin packing, in which a bin pays for each of its responses and once for each of their prompts."""

    _numbers: Indices  # [samples]
    _group: Indices  # [samples]: equal for those that share a prompt
    _response: np.ndarray  # [FLOPS or TOKENS, samples]
    _prompt: np.ndarray  # [FLOPS or TOKENS, samples]
    _items: list[tuple[list[int], int]]
    """The samples that start out in one bin, and their size in tokens."""
    _budget: float

    @property
    def contents(self) -> list[list[int]]:
        return [self._numbers[self.of_sample == index].tolist() for index in range(self.loads.shape[1])]

    @property
    def is_even(self) -> bool:
        return bool(self.loads[FLOPS].max() <= (1 + TOLERANCE) * self.loads[FLOPS].mean())

    def fill(self, num_bins: int) -> bool:
        """Puts each item, costliest first, into the cheapest bin that has room. Returns False if one doesn't fit."""
        self.of_sample: Indices = np.zeros(len(self._group), np.int64)
        self.loads: np.ndarray = np.zeros((2, num_bins))
        flops = [self._response[FLOPS, at].sum() + self._prompt[FLOPS, at[0]] for at, _ in self._items]
        for cost, (at, size) in sorted(zip(flops, self._items, strict=True), key=lambda each: -each[0]):
            has_room = (self.loads[TOKENS] + size <= self._budget) | (self.loads[TOKENS] == 0)
            if not has_room.any():
                return False
            self.of_sample[at] = cheapest = np.where(has_room, self.loads[FLOPS], np.inf).argmin()
            self.loads[:, cheapest] += cost, size
        return True

    def even_out(self, *, at_any_cost: bool) -> None:
        """Lightens the costliest bins, by moving or swapping one sample at a time.

        A move must gain more than it costs to repeat the prompts. `at_any_cost` waives that for the costliest bin.
        """
        num_bins, num_samples = self.loads.shape[1], len(self._group)
        # Each bin gets a sample that costs nothing, so that a move is a swap too.
        bins = np.concatenate([self.of_sample, np.arange(num_bins)])
        group = np.pad(self._group + 1, (0, num_bins))
        response, prompt = (np.pad(each, ((0, 0), (0, num_bins))) for each in (self._response, self._prompt))
        counts = np.zeros((group.max() + 1, num_bins), np.int64)
        np.add.at(counts, (group, bins), 1)
        once = prompt / counts[group, bins]
        self.loads = loads = np.stack([np.bincount(bins, each, num_bins) for each in response + once])

        def after(leaving: Indices, coming: Indices) -> np.ndarray:
            """Returns the loads of the bin that `leaving` is in, after a swap with `coming`."""
            here, differ = bins[leaving], group[leaving] != group[coming]
            freed = response[:, leaving] + prompt[:, leaving] * (differ & (counts[group[leaving], here] == 1))
            return loads[:, here] - freed + response[:, coming] + prompt[:, coming] * (counts[group[coming], here] == 0)

        def relieve(number: int) -> bool:
            load, inside = loads[FLOPS, number], bins == number
            ours, theirs = np.flatnonzero(inside[:num_samples])[:, None], np.flatnonzero(~inside)[None]
            source, target = after(ours, theirs), after(theirs, ours)
            gain = load - np.maximum(source[FLOPS], target[FLOPS])
            added = source[FLOPS] + target[FLOPS] - load - loads[FLOPS, bins[theirs]]
            allowed = (np.maximum(source[TOKENS], target[TOKENS]) <= self._budget) & (gain > 1e-4 * load)
            allowed &= (at_any_cost and load == loads[FLOPS].max()) | (added < gain)
            if not allowed.any():
                return False
            row, column = np.unravel_index(np.where(allowed, gain - added / 2, -np.inf).argmax(), gain.shape)
            pair = np.array([ours[row, 0], theirs[0, column]])
            loads[:, bins[pair]] = np.stack([source[:, row, column], target[:, row, column]], axis=1)
            moved, to = (each[pair < num_samples] for each in (pair, bins[pair[::-1]]))
            np.subtract.at(counts, (group[moved], bins[moved]), 1)
            np.add.at(counts, (group[moved], to), 1)
            bins[moved] = to
            return True

        for _ in range(PASSES):  # Relieving one bin may make room for one that was stuck.
            stuck = np.zeros(num_bins, bool)
            while (left := np.where(stuck, 0, loads[FLOPS])).max() > (1 + TOLERANCE) * loads[FLOPS].mean():
                stuck[left.argmax()] = not relieve(int(left.argmax()))
        self.of_sample = bins[:num_samples]
