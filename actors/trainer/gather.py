"""Puts whole tensors together from the ranks that share them."""

from collections.abc import Callable, Collection, Iterator

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from actors.trainer.model import Policy
from actors.weights.mapping import merge, split
from tandem.models.table import Rule, rules, rules_by_part, tensor_dtype


def whole_tensors(
    policy: Policy, names: Collection[str] | None = None, of: Callable[[Tensor], Tensor] = Tensor.detach
) -> Iterator[tuple[str, Tensor]]:
    """By Hugging Face's names, one at a time. `Parallelism.one_copy`, or all ranks, call it, and each gets them all.

    They are views of the weights where the layout allows, so use each before the next optimizer step.
    """
    model = policy.architecture
    for rule in rules(model) if names is None else dict.fromkeys(map(rules_by_part(model).__getitem__, names)):
        yield from (part for part in split(rule, _whole(policy, rule, of)) if names is None or part[0] in names)


def _whole(policy: Policy, rule: Rule, of: Callable[[Tensor], Tensor]) -> Tensor:
    parallel, experts, stage = policy.parallel, policy.architecture.experts, policy.stage_of(rule)
    here = stage == parallel_state.get_pipeline_model_parallel_rank()
    if held := here and policy.held.get(rule):
        shards = of(held.tensor)[None]
        if held.num_shards > 1:
            own, shards = shards[0], shards.new_empty(held.num_shards, *held.tensor.shape)
            dist.all_gather_into_tensor(shards.flatten(0, 1), own, parallel_state.get_tensor_model_parallel_group())
        whole = merge(rule, shards)
    else:
        dtype = tensor_dtype(next(iter(rule.parts)), str(policy.config.params_dtype).removeprefix("torch."))
        whole = next(policy.parameters()).new_empty(rule.shape, dtype=getattr(torch, dtype))
    if here and experts and rule.expert is not None and parallel.ep > 1:
        owner = rule.expert * parallel.ep // experts.number
        dist.broadcast(whole, group=parallel_state.get_expert_model_parallel_group(), group_src=owner)
    if parallel.pp > 1:
        dist.broadcast(whole, group=parallel_state.get_pipeline_model_parallel_group(), group_src=stage)
    return whole
