import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from actors.trainer import attention
from actors.trainer.packing import Family, pack, padded, plan_micro_batches, share_of, spans_of
from tests.tiny import sample

SCALE = 0.3

shapes = st.lists(
    st.tuples(st.integers(1, 20), st.lists(st.integers(1, 20), min_size=1, max_size=6)), min_size=1, max_size=6
)


def batch(shape):
    """Every token has an id of its own."""
    ids = iter(range(10**6))
    prompts = [[next(ids) for _ in range(length)] for length, _ in shape]
    return [
        sample(group, prompts[group], [next(ids) for _ in range(length)])
        for group, (_, lengths) in enumerate(shape)
        for length in lengths
    ]


@given(shape=shapes, budget=st.integers(1, 120), num_ranks=st.integers(1, 4))
def test_every_response_token_is_trained_once_from_the_token_before_it(shape, budget, num_ranks):
    samples = batch(shape)
    expected = []
    for weight, each in enumerate(samples):
        whole = [*each.prompt_tokens, *each.response_tokens]
        expected += [(whole[at], whole[at - 1], at - 1, weight) for at in range(len(each.prompt_tokens), len(whole))]

    plans = plan_micro_batches(samples, range(len(samples)), budget, num_ranks)
    assert len(plans) == num_ranks
    assert len({len(plan) for plan in plans}) == 1
    found = []
    for families in (families for plan in plans for families in plan if families):
        packed = pack(families)
        assert len(packed.tokens) <= budget or sum(len(family.samples) for family in families) == 1
        at = packed.predictors
        found += zip(packed.targets, packed.tokens[at], packed.positions[at], packed.weights, strict=True)
    assert sorted(found) == sorted(expected)


def test_a_prompt_is_fed_once_unless_its_group_is_over_the_budget():
    def fed(budget):
        [plan] = plan_micro_batches(batch([(50, [11] * 4)]), [1] * 4, budget, 1)
        return [len(pack(families).tokens) for families in plan]

    assert (fed(90), fed(70)) == ([90], [70, 70])


def test_responses_that_differ_only_in_their_last_token_are_fed_once():
    samples = [sample(0, [1, 2], response) for response in ([3, 4, 5], [6, 7], [3, 4, 8])]
    [[families]] = plan_micro_batches(samples, [1] * 3, 100, 1)
    packed = pack(families)
    assert packed.tokens.tolist() == [1, 2, 3, 4, 6]
    assert [span.keys.tolist() for span in packed.spans] == [[0, 1], [0, 1, 2, 3], [0, 1, 4]]
    assert packed.predictors.tolist() == [1, 2, 3, 1, 4, 1, 2, 3]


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
@given(shape=shapes)
def test_attention_and_its_gradient_match_a_dense_mask(kernel, shape):
    lengths = [[prompt, *(length - 1 for length in responses)] for prompt, responses in shape]
    owners = [(family, part) for family, own in enumerate(lengths) for part, n in enumerate(own) for _ in range(n)]
    family, part = torch.tensor(owners).T
    visible = ((family[:, None] == family) & ((part[:, None] == part) | (part == 0))).tril()
    torch.manual_seed(0)
    inputs = [torch.randn(len(owners), heads, 8, requires_grad=True) for heads in (4, 2, 2)]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "varlen_attn", documented_varlen)
        ours, expected = kernel(spans_of(lengths), SCALE, torch.device("cpu"))(*inputs), dense(*inputs, visible)
    torch.testing.assert_close(ours, expected)
    upstream = torch.randn_like(ours)
    torch.testing.assert_close(*(torch.autograd.grad(output, inputs, upstream) for output in (ours, expected)))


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
    assert (
        attention.FlashKernel(spans_of([[4, 2, 0, 3]]), SCALE, torch.device("meta"))(query, key, key).shape
        == query.shape
    )
