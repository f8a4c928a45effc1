import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from tandem.algorithms.presets import PRESETS, Algorithm
from tandem.batch.packing import pack, pack_all
from tandem.batch.sharder import BatchSharder
from tandem.models.architecture import Architecture
from tandem.models.config import read_architecture
from tandem.planner.parallelism import Parallelism
from tests import tiny
from tests.shapes import shape_of

RESPONSE = st.tuples(st.lists(st.integers(0, 3), min_size=1, max_size=30), st.sampled_from([0, 1]))


@given(st.lists(st.lists(RESPONSE, min_size=2, max_size=4), min_size=1, max_size=6), st.integers(1, 5), st.booleans())
def test_each_sample_that_teaches_goes_whole_to_one_replica_and_to_no_other(groups, num_replicas, skip):
    batch = [
        tiny.sample(group, [group] * 5, tokens, reward, logprobs=-np.array(tokens, np.float32))
        for group, own in enumerate(groups)
        for tokens, reward in own
    ]
    sharder = BatchSharder(Algorithm(), shape_of("smollm2-135M"), Parallelism(dp=num_replicas), 40, 1, skip)
    shards = sharder.shard(batch)
    wanted = [n for n, each in enumerate(batch) if not skip or len({reward for _, reward in groups[each.group]}) > 1]
    assert sorted(n for shard in shards for n in shard.numbers) == (wanted or list(range(len(groups[0]))))
    for shard in shards:
        own = [batch[number] for number in shard.numbers]
        assert [each.tolist() for each in shard.prompts] == [each.prompt_tokens.tolist() for each in own]
        assert shard.tokens.tolist() == [token for each in own for token in each.response_tokens]
        packed = [pack(shard, each) for each in shard.updates[0].packing]
        assert sorted(at for each in packed for at in each.column_indices) == list(range(len(shard.tokens)))
        for each in packed:
            assert shard.columns["logprobs"][each.column_indices].tolist() == (-each.targets).tolist()


@pytest.mark.parametrize(("shares", "fed"), [(True, 5 + 2 * 2), (False, 2 * (5 + 2))])
def test_a_prompt_is_repeated_if_a_layer_cannot_share_it(shares, fed, monkeypatch):
    monkeypatch.setattr(Architecture, "shares_prefix", shares)
    batch = [tiny.sample(0, [9] * 5, [reward] * 3, reward) for reward in (0, 1)]
    [shard] = BatchSharder(Algorithm(), shape_of("smollm2-135M"), Parallelism(), 100).shard(batch)
    [groups] = shard.updates[0].packing
    assert len(pack(shard, groups).tokens) == shard.updates[0].num_tokens == fed


@pytest.mark.parametrize("name", ["qwen", "llama", "deepseek"])
def test_the_flops_of_a_pack_are_those_that_torch_counts_in_transformers(name, models):
    model, tokens, shape = tiny.load(models(name)), list(range(3, 24)), read_architecture(models(name))
    model.set_attn_implementation("eager")
    model.config._experts_implementation = "eager"
    with FlopCounterMode(display=False) as counter:
        tiny.logprobs(model, tokens[:1], tokens[1:-1])
    masked = 2 * shape.num_layers * shape.num_heads * (shape.head_size + shape.value_size) * (20 * 19 // 2)
    ours = pack_all([tiny.sample(0, tokens[:1], tokens[1:])]).flops(shape)
    assert ours == pytest.approx(counter.get_total_flops() - masked, rel=1e-3)  # RoPE's angles are a product too.


@given(st.lists(st.tuples(RESPONSE, RESPONSE), min_size=1, max_size=7), st.integers(1, 4), st.booleans(), st.booleans())
def test_a_pair_stays_in_one_micro_batch_in_any_layout(pairs, num_replicas, pipelined, shares):
    batch = [
        tiny.sample(group, [group] * 5, tokens, reward)
        for group, pair in enumerate(pairs)
        for (tokens, _), reward in zip(pair, (1, -1), strict=True)
    ]
    algorithm = Algorithm("dpo", **PRESETS["dpo"], router_loss=0.0 if shares else 0.1)
    parallel = Parallelism(dp=num_replicas, ep=num_replicas, pp=1 + pipelined)
    shards = BatchSharder(algorithm, shape_of("qwen3-30B-A3B"), parallel, 12).shard(batch)
    packed = [sorted(n for each in groups for n in each.numbers) for s in shards for groups in s.updates[0].packing]
    assert sorted(n for each in packed for n in each) == list(range(len(batch)))
    assert all(each[1::2] == [n + 1 for n in each[::2]] and not any(n % 2 for n in each[::2]) for each in packed)
    assert sum((each.weights * each.lengths).sum() for each in shards) == pytest.approx(1)
