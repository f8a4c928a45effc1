from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from actors.trainer import attention
from actors.trainer.packing import Family, pack, padded, plan_micro_batches, share_of
from tests.tiny import sample

SCALE = 0.3

shapes = st.lists(
    st.tuples(st.integers(1, 20), st.lists(st.integers(1, 20), min_size=1, max_size=6)), min_size=1, max_size=6
)
bits = st.lists(st.integers(0, 1), min_size=1, max_size=12)
"""Responses that often begin alike."""


def batch(shape):
    """Every token has an id of its own."""
    ids = iter(range(10**6))
    prompts = [[next(ids) for _ in range(length)] for length, _ in shape]
    return [
        sample(group, prompts[group], [next(ids) for _ in range(length)])
        for group, (_, lengths) in enumerate(shape)
        for length in lengths
    ]


@given(shape=shapes, budget=st.integers(1, 120), num_ranks=st.integers(1, 4), with_tools=st.booleans())
def test_each_of_the_models_tokens_is_trained_once_from_the_token_before_it(shape, budget, num_ranks, with_tools):
    samples = batch(shape)
    expected = []
    for number, each in enumerate(samples):
        whole, first = [*each.prompt_tokens, *each.response_tokens], len(each.prompt_tokens)
        own = [at for at in range(first, len(whole)) if whole[at] % 3 or not with_tools or at == first]
        samples[number] = replace(each, mask=np.isin(np.arange(first, len(whole)), own))
        expected += [(whole[at], whole[at - 1], at - 1, 100 * number + place) for place, at in enumerate(own)]

    plans = plan_micro_batches(samples, range(0, 100 * len(samples), 100), budget, num_ranks)
    assert len(plans) == num_ranks
    assert len({len(plan) for plan in plans}) == 1
    found = []
    for families in (families for plan in plans for families in plan if families):
        packed = pack(families)
        assert len(packed.tokens) <= budget or sum(len(family.samples) for family in families) == 1
        at = packed.predictors
        found += zip(packed.targets, packed.tokens[at], packed.positions[at], packed.places, strict=True)
    assert sorted(found) == sorted(expected)


def test_a_prompt_is_fed_once_unless_its_group_is_over_the_budget():
    def fed(budget):
        [plan] = plan_micro_batches(batch([(50, [11] * 4)]), [1] * 4, budget, 1)
        return [len(pack(families).tokens) for families in plan]

    assert (fed(90), fed(70)) == ([90], [70, 70])


def test_what_begins_several_responses_is_fed_once():
    samples = [sample(0, [1, 2], response) for response in ([3, 4, 5], [6, 7], [3, 4, 8], [3, 9, 9, 9])]
    [[families]] = plan_micro_batches(samples, [1] * 4, 100, 1)
    packed = pack(families)
    assert packed.tokens.tolist() == [1, 2, 3, 4, 9, 9, 6]
    assert [span.keys.tolist() for span in packed.spans] == [[0, 1], [0, 1, 2, 3], [0, 1, 2, 4, 5], [0, 1, 6]]
    assert packed.predictors.tolist() == [1, 2, 3, 1, 6, 1, 2, 3, 1, 2, 4, 5]


def test_ranks_get_even_shares():
    generator = np.random.default_rng(0)
    samples = batch([(generator.integers(20, 200), generator.integers(1, 400, size=8)) for _ in range(64)])
    plans = plan_micro_batches(samples, [1] * len(samples), 4096, 4)
    loads = [sum(len(pack(families).tokens) for families in plan) for plan in plans]
    assert max(loads) < 1.1 * min(loads)


def documented_varlen(query, key, value, query_bounds, key_bounds, longest_query, longest_key, **options):
    """What FlashAttention computes for these arguments. Its kernel needs a GPU."""
    assert options == {"window_size": (-1, 0), "enable_gqa": True, "scale": SCALE}
    assert query_bounds.dtype == key_bounds.dtype == torch.int32
    sizes = query_bounds.diff().tolist(), key_bounds.diff().tolist()
    assert (longest_query, longest_key) == tuple(map(max, sizes))
    parts = zip(query.split(sizes[0]), key.split(sizes[1]), value.split(sizes[1]), strict=True)
    return torch.cat([dense(q, k, v, torch.ones(len(q), len(k)).tril(len(k) - len(q)).bool()) for q, k, v in parts])


def dense(query, key, value, visible):
    key, value = (each.repeat_interleave(2, dim=1) for each in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * SCALE
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(-1), value)


@pytest.mark.parametrize("kernel", [attention.BlockKernel, attention.FlashKernel])
@given(groups=st.lists(st.tuples(st.integers(1, 9), st.lists(bits, min_size=1, max_size=6)), min_size=1, max_size=3))
def test_attention_and_its_gradient_are_those_of_each_sequence_alone(kernel, groups):
    families = [
        Family([sample(0, [2 + n] * size, each) for each in own], [1] * len(own))
        for n, (size, own) in enumerate(groups)
    ]
    packed = pack(families)
    assert len(packed.tokens) == sum(family.size for family in families)
    torch.manual_seed(0)
    tables = [torch.randn(5, 30, heads, 8, requires_grad=True) for heads in (4, 2, 2)]  # by token and position

    def alone(each):
        tokens = [*each.prompt_tokens, *each.response_tokens[:-1]]
        inputs = (table[tokens, range(len(tokens))] for table in tables)
        return dense(*inputs, torch.ones(len(tokens), len(tokens)).tril().bool())[len(each.prompt_tokens) - 1 :]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "varlen_attn", documented_varlen)
        patch.setattr(attention, "MAX_PADDED_QUERIES", 2)
        attend = kernel(packed.spans, SCALE, torch.device("cpu"))
        ours = attend(*(table[packed.tokens, packed.positions] for table in tables))[packed.predictors]
    expected = torch.cat([alone(each) for family in families for each in family.samples])
    torch.testing.assert_close(ours, expected)
    upstream = torch.randn_like(ours)
    torch.testing.assert_close(*(torch.autograd.grad(output, tables, upstream) for output in (ours, expected)))


@pytest.mark.parametrize("kernel", [attention.BlockKernel, attention.FlashKernel])
@given(shape=shapes, num_ranks=st.integers(2, 4))
def test_context_parallel_shares_attend_and_train_as_the_whole_pack_does(kernel, shape, num_ranks):
    samples = batch(shape)
    groups = [[each for each in samples if each.group == group] for group in range(len(shape))]
    whole = pack([Family(group, [1] * len(group)) for group in groups])
    shares = [share_of(padded(whole, 2 * num_ranks), rank, num_ranks) for rank in range(num_ranks)]
    torch.manual_seed(0)
    queries, keys, values = (torch.randn(1000, heads, 8) for heads in (4, 2, 2))

    def by_target(own, everyone):
        tokens = np.concatenate([each.tokens for each in everyone])
        output = kernel(own.spans, SCALE, torch.device("cpu"))(queries[own.tokens], keys[tokens], values[tokens])
        return {
            int(target): (output[at], own.positions[at]) for target, at in zip(own.targets, own.predictors, strict=True)
        }

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "varlen_attn", documented_varlen)
        found = {target: each for share in shares for target, each in by_target(share, shares).items()}
        torch.testing.assert_close(found, by_target(whole, [whole]))
    assert sum(len(share.targets) for share in shares) == len(whole.targets)
    assert len({len(share.tokens) for share in shares}) == 1


def test_torch_accepts_the_flash_kernels_call():
    query, key = (torch.empty(9, heads, 64, dtype=torch.bfloat16, device="meta") for heads in (4, 2))
    spans = pack([Family(batch([(4, [3, 1, 4])]), [1] * 3)]).spans
    assert attention.FlashKernel(spans, SCALE, torch.device("meta"))(query, key, key).shape == query.shape
