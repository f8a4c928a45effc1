import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from tandem.algorithms.presets import Algorithm
from tandem.batch.packing import PrefixGroup, pack
from tandem.batch.shards import BatchSharder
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
    shares = BatchSharder(Algorithm(), 1, skip, shape_of("smollm2-135M"), Parallelism(dp=num_replicas)).deal(batch)
    wanted = [n for n, each in enumerate(batch) if not skip or len({reward for _, reward in groups[each.group]}) > 1]
    assert sorted(n for share in shares for n in share.own) == (wanted or list(range(len(groups[0]))))
    for share in shares:
        assert share.tokens.nbytes == sum(batch[number].response_tokens.nbytes for number in share.own)
        for number, got in zip(share.own, share.samples(), strict=True):
            for field in ("prompt_tokens", "response_tokens", "logprobs"):
                assert getattr(got, field).tolist() == getattr(batch[number], field).tolist()


@pytest.mark.parametrize("name", ["qwen", "llama", "deepseek"])
def test_the_flops_of_a_pack_are_those_that_torch_counts_in_transformers(name, models):
    model, tokens, shape = tiny.load(models(name)), list(range(3, 24)), read_architecture(models(name))
    model.set_attn_implementation("eager")
    model.config._experts_implementation = "eager"
    with FlopCounterMode(display=False) as counter:
        tiny.logprobs(model, tokens[:1], tokens[1:-1])
    masked = 2 * shape.num_layers * shape.num_heads * (shape.head_size + shape.value_size) * (20 * 19 // 2)
    ours = pack([PrefixGroup([tiny.sample(0, tokens[:1], tokens[1:])], [0])]).flops(shape)
    assert ours == pytest.approx(counter.get_total_flops() - masked, rel=1e-3)  # RoPE's angles are a product too.
