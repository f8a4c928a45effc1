"""Puts whole tensors together from the ranks that share them, with one collective for a bucket of them."""

import math
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from actors.trainer.model.base import RankModel
from actors.weights.buckets import Bucket, make_buckets
from actors.weights.mapping import Box, HeldTensor, as_matrix, copy_overlap
from actors.weights.transfer import flat

BUCKET_ELEMENTS = 1 << 27
ValuesOf = Callable[[HeldTensor], Tensor]
"""It gives values that are shaped like a held tensor, such as its gradient."""


class Gather:
    """Every rank creates one. The ranks of `Parallelism.one_copy`, or all, then call it and get the same result."""

    def __init__(self, policy: RankModel) -> None:
        parallel, copies = policy.parallel, policy.parallel.copies
        self._rules = {name: rule for rule in policy.rules for name in rule.parts}
        self._device, self._trains = next(policy.parameters()).device, policy.options.trains
        self._group = dist.new_subgroups_by_enumeration(copies)[0] if len(copies[0]) > 1 else None
        number = dist.get_rank() % math.lcm(parallel.tp, parallel.ep)
        self._own = {
            rule: held
            for rule, held in policy.held.items()
            if policy.is_original(held) and number < (parallel.ep if rule.is_of_experts else parallel.tp)
        }

    @property
    def trained_shapes(self) -> Bucket:
        return {name: rule.parts[name] for name, rule in self._rules.items() if self._trains(rule)}

    def whole(self, shapes: Bucket, dtype: str, of: ValuesOf | None = None) -> Iterator[tuple[str, Tensor]]:
        for bucket in make_buckets(shapes, BUCKET_ELEMENTS):
            yield from flat.views(self(bucket, dtype, of=of), flat.entries(bucket, dtype)).items()

    def __call__(self, bucket: Bucket, dtype: str, out: Tensor | None = None, of: ValuesOf | None = None) -> Tensor:
        """Returns the bytes of the bucket's tensors, end to end.

        Each byte is written by one rank and is 0 on the others, so a sum gathers them exactly. An all-gather would
        need equal shares, and a bucket's experts or layers are often all on one rank.
        """
        entries = flat.entries(bucket, dtype)
        if out is None:
            out = torch.empty(flat.num_bytes(entries), dtype=torch.uint8, device=self._device)
        if self._group:
            out.zero_()
        targets = flat.views(out, entries)
        for rule in dict.fromkeys(self._rules[name] for name in bucket):
            for name, box in held.parts(of(held) if of else held.tensor) if (held := self._own.get(rule)) else ():
                if name in targets:
                    copy_overlap(box, Box.whole(as_matrix(targets[name])))
        if self._group:
            dist.all_reduce(out, group=self._group)
        return out
