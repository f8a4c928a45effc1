"""Puts whole tensors together from the ranks that share them, with one collective for a bucket of them."""

import math
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from actors.trainer.model.gpt import PackedGPT
from actors.weights.buckets import Bucket
from actors.weights.mapping import Box, copy_overlap
from actors.weights.transfer import flat
from tandem.models.table import rules_by_part


class Gather:
    """Every rank creates one. The ranks of `Parallelism.one_copy`, or all, then call it and get the same result."""

    def __init__(self, policy: PackedGPT) -> None:
        parallel, copies = policy.parallel, policy.parallel.copies
        self._rules, self._device = rules_by_part(policy.architecture), next(policy.parameters()).device
        self._group = dist.new_subgroups_by_enumeration(copies)[0] if len(copies[0]) > 1 else None
        number = dist.get_rank() % math.lcm(parallel.tp, parallel.ep)
        self._own = {
            rule: held
            for rule, held in policy.held.items()
            if policy.is_original(held) and number < (parallel.tp if rule.expert is None else parallel.ep)
        }

    def __call__(
        self, bucket: Bucket, dtype: str, out: Tensor | None = None, of: Callable[[Tensor], Tensor] = Tensor.detach
    ) -> Tensor:
        """Returns the bytes of the bucket's tensors, end to end. `of` picks a parameter's value or its gradient.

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
            for name, box in held.parts(of(held.parameter)) if (held := self._own.get(rule)) else ():
                if name in targets:
                    copy_overlap(box, Box.whole(targets[name]))
        if self._group:
            dist.all_reduce(out, group=self._group)
        return out
