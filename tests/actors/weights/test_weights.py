import math
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from actors.weights.buckets import buckets_of, make_buckets
from actors.weights.files import write_model
from actors.weights.mapping import Box, HeldTensor, as_matrix, copy_overlap, join, split
from tandem.chat.tokenizer import Tokenizer
from tandem.models.config import architecture_of, read_architecture
from tandem.models.rule import Rule
from tandem.models.table import padded_vocabulary, rules, tensor_shapes
from tests import tiny
from tests.training import make_trainer

small = st.integers(1, 3)


@st.composite
def models_and_tp(draw):
    tp, kv_heads, queries, head, ffn = (draw(small) for _ in range(5))
    config = {"model_type": "qwen2", "num_hidden_layers": 1, "hidden_size": 6, "intermediate_size": tp * ffn}
    config |= {
        "num_attention_heads": tp * kv_heads * queries,
        "num_key_value_heads": tp * kv_heads,
        "head_dim": 2 * head,
    }
    config |= {"vocab_size": 7, "max_position_embeddings": 8, "tie_word_embeddings": draw(st.booleans())}
    return architecture_of(config, "config.json"), tp


def shard_by_hand(model, rule, parts, shard, tp):
    """As Megatron's layers use their weights."""
    if rule.split == "vocabulary":
        return torch.nn.functional.pad(parts[0], (0, 0, 0, padded_vocabulary(model, tp) - 7)).chunk(tp)[shard]
    if rule.split == "heads":
        heads = range(shard * model.num_kv_heads // tp, (shard + 1) * model.num_kv_heads // tp)
        return torch.cat([part.chunk(model.num_kv_heads)[head] for head in heads for part in parts])
    return torch.cat([part.chunk(tp, dim=int(rule.split == "columns"))[shard] for part in parts]).contiguous()


@given(case=models_and_tp(), cut=st.floats(0, 1))
def test_shards_and_any_slices_of_them_add_up_to_the_tensors_in_the_order_in_which_they_are_sent(case, cut):
    (model, tp), back = case, {}
    tensors = {name: torch.randn(shape) for name, shape in tensor_shapes(model).items()}
    for rule in rules(model):
        parts, size = [tensors[name] for name in rule.parts], tp if rule.split else 1
        shards, whole = [shard_by_hand(model, rule, parts, n, size) for n in range(size)], torch.zeros(rule.shape)
        boxes, gathered = [], {name: torch.zeros(shape) for name, shape in rule.parts.items()}
        for number, shard in enumerate(shards):
            held, at = HeldTensor(rule, shard, number, size), int(cut * shard.numel())
            boxes += [*held.boxes(shard.view(-1)[:at]), *held.boxes(shard.view(-1)[at:], at)]
            for name, box in held.parts(shard):
                copy_overlap(box, Box.whole(gathered[name]))
        assert sum(copy_overlap(box, Box.whole(whole)) for box in boxes) == rule.size
        assert whole.equal(join(rule, parts)) and all(map(torch.equal, gathered.values(), parts))
        back |= split(rule, whole)
    assert list(back) == list(tensors)
    torch.testing.assert_close(back, tensors, rtol=0, atol=0)


@given(
    sizes=st.lists(small, min_size=1, max_size=4),
    blocks=small,
    sharing=small,
    kind=st.sampled_from(["heads", "gated"]),
    more=st.sampled_from([(), (2,), (1, 3)]),
)
def test_ranks_that_divide_one_block_or_a_parts_sections_hold_each_entry_once(sizes, blocks, sharing, kind, more):
    tp = blocks * sharing
    parts = {str(at): torch.randn(size * tp, *more) for at, size in enumerate(sizes)}
    how = {"num_blocks": blocks} if kind == "heads" else {"first_sections": (tp,) * sizes[0]}
    rule = Rule("", {name: tuple(each.shape) for name, each in parts.items()}, kind, **how)
    whole, gathered = join(rule, list(parts.values())), {name: torch.zeros_like(x) for name, x in parts.items()}
    for number in range(tp):
        (held := HeldTensor(rule, torch.zeros(len(whole) // tp, *more), number, tp)).fill(whole)
        if kind == "gated":
            sections = [*parts["0"].split(tp), *list(parts.values())[1:]]
            assert held.parameter.equal(torch.cat([each.chunk(tp)[number] for each in sections]))
        for name, box in held.parts(held.tensor):
            as_matrix(gathered[name]).narrow(0, min(box.corner[0], len(parts[name])), len(box.tensor)).add_(box.tensor)
    torch.testing.assert_close(gathered, parts, rtol=0, atol=0)


@given(number=st.integers(1, 4), cuts=st.tuples(st.floats(0, 1), st.floats(0, 1)))
def test_any_slice_of_stacked_experts_falls_into_each_experts_boxes_once(number, cuts):
    rule, stack = Rule("", {"gate": (2, 3), "up": (2, 3)}, expert=0, layer=0), torch.randn(number, 4, 3)
    start, end = sorted(int(cut * stack.numel()) for cut in cuts)
    found, expected = torch.zeros_like(stack), torch.zeros_like(stack)
    expected.view(-1)[start:end] = stack.view(-1)[start:end]
    helds = [HeldTensor(rule, stack, index=index) for index in range(number)]
    boxes = [(box, held.index) for held in helds for box in held.boxes(stack.view(-1)[start:end], start)]
    assert sum(copy_overlap(box, Box.whole(found[index])) for box, index in boxes) == end - start
    assert found.equal(expected)


def test_what_sglang_fuses_within_one_request_shares_a_bucket(models):
    buckets = buckets_of(read_architecture(models("deepseek")), "float32", 1)
    assert {tuple(name.split(".")[-2] for name in each) for each in buckets if len(each) > 1} == {
        ("q_a_proj", "kv_a_proj_with_mqa")
    }


@given(sizes=st.lists(st.integers(1, 50), min_size=1), limit=st.integers(1, 60))
def test_buckets_are_bounded_and_in_order(sizes, limit):
    shapes = {str(n): (size, 1) for n, size in enumerate(sizes)}
    buckets = make_buckets(shapes, limit)
    assert [item for bucket in buckets for item in bucket.items()] == list(shapes.items())
    assert all(len(bucket) == 1 or sum(map(math.prod, bucket.values())) <= limit for bucket in buckets)
    totals = [sum(map(math.prod, bucket.values())) for bucket in buckets]
    assert all(one + following > limit for one, following in pairwise(totals))  # Or a bucket for each would pass.


@pytest.mark.parametrize("shard_elements", [10**9, 30_000])
def test_transformers_loads_what_we_write(shard_elements, megatron, qwen, tmp_path):
    model = read_architecture(qwen)
    write_model(
        tmp_path / "hf", qwen, model, make_trainer(qwen).tensors(), make_buckets(tensor_shapes(model), shard_elements)
    )
    torch.testing.assert_close(tiny.load(tmp_path / "hf").state_dict(), tiny.load(qwen).state_dict(), rtol=0, atol=0)
    assert (len(list(tmp_path.glob("hf/*.safetensors"))) > 1) == (shard_elements < 10**9)
    messages = [{"role": "user", "content": "hi"}]
    assert Tokenizer(tmp_path / "hf").render(messages, add_generation_prompt=True) == Tokenizer(qwen).render(
        messages, add_generation_prompt=True
    )


@given(rows=st.integers(0, 9), inner=st.integers(0, 9), columns=st.integers(0, 9), layout=st.integers(0, 15))
def test_the_cpu_product_matches_float64_for_any_layout(cpu, rows, inner, columns, layout):
    def matrix(height, width, form):
        forms = (torch.randn(height, width), torch.randn(width, height).T, torch.randn(height, 2 * width)[:, ::2])
        return (*forms, torch.randn(1, width).expand(height, -1))[form]

    left, right = matrix(rows, inner, layout % 4), matrix(inner, columns, layout // 4)
    torch.testing.assert_close(left @ right, (left.double() @ right.double()).float())
