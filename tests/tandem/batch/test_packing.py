from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import create_block_mask

from actors.trainer.model.attention import flex, tiled
from tandem.batch import tree
from tandem.batch.balance import Balancer
from tandem.batch.packing import context_parallel_part, pack, pack_all, padded
from tandem.batch.shard import Shard
from tests.shapes import shape_of
from tests.tiny import sample

SCALE = 0.3
MODEL = shape_of("qwen3-30B-A3B")

shapes = st.lists(
    st.tuples(st.integers(1, 20), st.lists(st.integers(1, 20), min_size=1, max_size=6)), min_size=1, max_size=6
)
bits = st.lists(st.integers(0, 1), min_size=1, max_size=12)
"""Responses that often begin alike."""


def micro_batches(samples, budget, **options):
    """Each with the groups in it."""
    everything = range(len(samples))
    packing = Balancer(samples, MODEL).plan_micro_batches(everything, budget, **options)
    return [(pack(Shard.of(samples or [sample()], everything), groups), groups) for groups in packing]


def batch(shape):
    """Every token has an id of its own."""
    ids = iter(range(10**6))
    prompts = [[next(ids) for _ in range(length)] for length, _ in shape]
    return [
        sample(group, prompts[group], [next(ids) for _ in range(length)])
        for group, (_, lengths) in enumerate(shape)
        for length in lengths
    ]


@given(
    shape=shapes, budget=st.integers(1, 120), at_least=st.integers(1, 4), with_tools=st.booleans(), even=st.booleans()
)
def test_each_of_the_models_tokens_is_trained_once_from_the_token_before_it(shape, budget, at_least, with_tools, even):
    samples = batch(shape)
    expected = []
    for number, each in enumerate(samples):
        whole, first = [*each.prompt_tokens, *each.response_tokens], len(each.prompt_tokens)
        own = [at for at in range(first, len(whole)) if whole[at] % 3 or not with_tools or at == first]
        samples[number] = replace(each, mask=np.isin(np.arange(first, len(whole)), own))
        expected += [(whole[at], whole[at - 1], at - 1, len(expected) + place) for place, at in enumerate(own)]

    plan = micro_batches(samples, budget, at_least=at_least, even=even)
    assert len(plan) >= at_least
    found = []
    for packed, groups in (each for each in plan if each[1]):
        prompt, lengths = shape[samples[groups[0].numbers[0]].group]
        assert len(packed.tokens) == sum(group.size for group in groups)
        assert len(packed.tokens) <= (budget if len(groups) > 1 else max(budget, 1.25 * prompt + max(lengths)))
        at = packed.predictors
        found += zip(packed.targets, packed.tokens[at], packed.positions[at], packed.column_indices, strict=True)
    assert sorted(found) == sorted(expected)


def fed(shape, budget):
    return [len(packed.tokens) for packed, _ in micro_batches(batch(shape), budget)]


def test_a_prompt_is_fed_once_unless_its_responses_overflow_the_budget():
    assert (fed([(20, [11] * 4)], 60), fed([(20, [11] * 4)], 40)) == ([60], [40, 40])


@pytest.mark.parametrize("budget", [1024, 4096, 12_288, 16_384])
def test_a_long_prompt_is_shared_whatever_the_budget(budget):
    assert fed([(12_000, [256] * 8)], budget) == [12_000 + 8 * 255]


def test_what_begins_several_responses_is_fed_once():
    samples = [sample(0, [1, 2], response) for response in ([3, 4, 5], [6, 7], [3, 4, 8], [3, 9, 9, 9])]
    [(packed, _)] = micro_batches(samples, 100)
    assert packed.tokens.tolist() == [1, 2, 3, 4, 9, 9, 6]
    assert packed.mask.ends.tolist() == [7, 7, 6, 4, 6, 6, 7]
    assert packed.predictors.tolist() == [1, 2, 3, 1, 6, 1, 2, 3, 1, 2, 4, 5]


def log_normal_batch(seed, num_groups, median, longest):
    """Prompts differ in how long their responses are, as real ones do."""
    generator = np.random.default_rng(seed)
    medians = generator.lognormal(np.log(median), 0.5, num_groups)
    lengths = generator.lognormal(np.log(medians)[:, None], 0.4, (num_groups, 8)).clip(2, longest).astype(int)
    return [
        sample(group, [group] * 150, np.full(length, number))
        for group, own in enumerate(lengths)
        for number, length in enumerate(own)
    ]


def flops_by_micro_batch(samples, budget, **options):
    return [packed.flops(MODEL) if groups else 0 for packed, groups in micro_batches(samples, budget, **options)]


def by_replica(samples, **options):
    replicas = Balancer(samples, MODEL).assign_replicas(range(len(samples)), 16, **options)
    return [[samples[number] for number in each] for each in replicas]


@pytest.mark.parametrize("num_groups", [2, 16, 32, 64])
@pytest.mark.parametrize(("median", "longest"), [(500, 4096), (6000, 16_384), (10_000, 32_768)])
def test_the_slowest_of_16_replicas_is_within_5_percent_of_the_mean_or_has_one_sample(num_groups, median, longest):
    for seed in range(3):
        replicas = by_replica(log_normal_batch(seed, num_groups, median, longest))
        loads = np.array([sum(flops_by_micro_batch(own, longest + 1024)) for own in replicas])
        assert loads.max() <= 1.05 * loads.mean() or len(replicas[loads.argmax()]) == 1


@pytest.mark.parametrize(("budget", "limit"), [(17_408, 1.12), (32_768, 1.04)])
def test_replicas_that_share_experts_wait_little_for_each_other(budget, limit):
    replicas = by_replica(log_normal_batch(0, 32, 6000, 16_384), lockstep=True)
    most = max(len(flops_by_micro_batch(own, budget)) for own in replicas)
    work = np.array([flops_by_micro_batch(own, budget, at_least=most, even=True) for own in replicas])
    assert work.max(axis=0).sum() <= limit * work.sum(axis=1).mean()


def test_a_group_stays_on_one_replica_where_that_costs_no_time():
    replicas = Balancer(batch([(3000, [16] * 8)] * 4), MODEL).assign_replicas(range(32), 4)
    assert sorted(replicas) == np.arange(32).reshape(4, 8).tolist()


def dense(query, key, value, visible):
    key, value = (each.repeat_interleave(2, dim=1) for each in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * SCALE
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(-1), value)


def forking(groups):
    return [sample(n, [2 + n] * size, each) for n, (size, own) in enumerate(groups) for each in own]


forks = st.lists(st.tuples(st.integers(1, 9), st.lists(bits, min_size=1, max_size=6)), min_size=1, max_size=3)


windows = st.sampled_from([None, 1, 3, 6])


@given(groups=forks, max_masked=st.sampled_from([0, 5, 128]), num_ranks=st.integers(1, 3), window=windows)
def test_attention_and_its_gradient_are_those_of_each_sequence_alone(groups, max_masked, num_ranks, window):
    samples = forking(groups)
    packed = padded(pack_all(samples), 2 * num_ranks if num_ranks > 1 else 1)
    torch.manual_seed(0)
    sizes = (4, 8), (2, 8), (2, 6)
    tables = [torch.randn(5, 30, *each, requires_grad=True) for each in sizes]  # by token and position

    def alone(each):
        tokens = [*each.prompt_tokens, *each.response_tokens[:-1]]
        inputs = (table[tokens, range(len(tokens))] for table in tables)
        return dense(*inputs, torch.ones(len(tokens), len(tokens)).tril().triu(1 - (window or 99)).bool())[
            len(each.prompt_tokens) - 1 :
        ]

    def on_rank(share):
        keys, values = (table[packed.tokens, packed.positions] for table in tables[1:])
        attend = tiled.TiledKernel(share.mask, SCALE, torch.float32, window)
        return attend(tables[0][share.tokens, share.positions], keys, values, None)[share.predictors]

    shares = [context_parallel_part(packed, rank, num_ranks) for rank in range(num_ranks)]
    assert len({len(share.tokens) for share in shares}) == 1
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiled, "MAX_MASKED", max_masked)
        patch.setattr(tiled, "WINDOW_QUERIES", 1 + max_masked)
        ours = torch.cat(list(map(on_rank, shares)))[
            np.concatenate([share.column_indices for share in shares]).argsort()
        ]
    expected = torch.cat([alone(each) for each in samples])
    torch.testing.assert_close(ours, expected)
    upstream = torch.randn_like(ours)
    torch.testing.assert_close(*(torch.autograd.grad(output, tables, upstream) for output in (ours, expected)))


@given(groups=forks, num_ranks=st.integers(1, 3))
def test_flex_attentions_lists_of_blocks_are_those_that_torch_finds_in_the_mask(groups, num_ranks):
    mask = context_parallel_part(padded(pack_all(forking(groups)), 8 * num_ranks), num_ranks - 1, num_ranks).mask
    queries, ends = torch.from_numpy(np.concatenate(mask.queries)), torch.from_numpy(mask.ends)
    theirs = create_block_mask(
        lambda _, __, row, key: (key <= queries[row]) & (queries[row] < ends[key]),
        *(None, None, len(queries), len(ends)),
        device="cpu",
        BLOCK_SIZE=4,
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(flex, "BLOCK", 4)
        ours = iter(flex._block_lists(queries.numpy(), mask, None))
    for name in ("kv", "full_kv", "q", "full_q"):
        lists = (getattr(theirs, f"{name}_{part}")[0, 0].numpy() for part in ("num_blocks", "indices"))
        found, wanted = (
            [set(row[:number]) for number, row in zip(*each, strict=True)] for each in (islice(ours, 2), lists)
        )
        assert found == wanted, name


@given(groups=forks, window=windows.filter(bool))
def test_with_a_window_full_blocks_are_wholly_visible_and_unlisted_ones_wholly_hidden(groups, window):
    mask = padded(pack_all(forking(groups)), 4).mask
    at, size = np.arange(len(mask.ends)), len(mask.ends) // 4
    visible = (at <= at[:, None]) & (at[:, None] < mask.ends) & (mask.positions[:, None] - mask.positions < window)
    counts = visible.reshape(size, 4, size, 4).sum(axis=(1, 3))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(flex, "BLOCK", 4)
        num_partial, partial, num_full, full, *_ = flex._block_lists(at, mask, window)
    for row in range(size):
        assert (counts[row, full[row, : num_full[row]]] == 16).all()
        assert {*np.flatnonzero(counts[row])} <= {*full[row, : num_full[row]], *partial[row, : num_partial[row]]}


@given(groups=forks, longest=st.sampled_from([2, 5, 100]))
def test_a_recurrence_and_a_convolution_over_the_tree_see_each_sequence_alone(groups, longest):
    packed, states, seen = pack_all(samples := forking(groups)), {}, {}
    for each in tree.segments(packed.positions, longest):
        for at, (start, row) in enumerate(zip(each.starts, each.tokens, strict=True)):
            state = states[each.parents[at]] if each.parents else ()
            for index in row[row >= 0]:
                assert index not in seen
                seen[index] = state = (*state, packed.tokens[index])
            states |= {start: state} if each.have_children else {}
    wholes = [(len(each.prompt_tokens), (*each.prompt_tokens, *each.response_tokens)) for each in samples]
    assert [seen[at] for at in packed.predictors] == [x[:end] for size, x in wholes for end in range(size, len(x))]
    laid_out, starts = tree.with_history(packed.positions, 3)
    history = np.append(packed.tokens, -1)[laid_out]
    assert [tuple(history[at : at + 4]) for at in starts] == [(-1, -1, -1, *seen[at])[-4:] for at in sorted(seen)]
