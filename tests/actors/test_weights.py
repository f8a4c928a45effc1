import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from actors.trainer import checkpoint
from actors.weights.files import write_model
from actors.weights.link import make_buckets
from actors.weights.mapping import export_tensors, rules
from tandem.models.architecture import Architecture
from tandem.models.config import read_architecture
from tandem.models.table import tensor_shapes
from tandem.models.tokenizer import Tokenizer
from tests import tiny
from tests.actors.test_trainer import make_trainer, weights
from tests.commands import ROOT, succeeded

small = st.integers(1, 4)


@given(layers=small, kv_heads=small, queries=small, head=small, bias=st.booleans(), tied=st.booleans())
def test_the_map_loses_nothing_and_keeps_the_order_in_which_weights_are_sent(
    layers, kv_heads, queries, head, bias, tied
):
    model = Architecture("llama", layers, 6, 5, kv_heads * queries, kv_heads, head, 7, 8, 1e-6, 1e4, None, bias, tied)
    tensors = {name: torch.randn(shape) for name, shape in tensor_shapes(model).items()}
    parameters = {rule.parameter: rule.join([tensors[name] for name in rule.parts]) for rule in rules(model)}
    back = dict(export_tensors(model, parameters))
    assert list(back) == list(tensors)
    torch.testing.assert_close(back, tensors, rtol=0, atol=0)


@given(sizes=st.lists(st.integers(1, 50), min_size=1), limit=st.integers(1, 60))
def test_buckets_are_bounded_and_in_order(sizes, limit):
    shapes = {str(n): (size, 1) for n, size in enumerate(sizes)}
    buckets = make_buckets(shapes, limit)
    assert [item for bucket in buckets for item in bucket.items()] == list(shapes.items())
    assert all(len(bucket) == 1 or sum(map(math.prod, bucket.values())) <= limit for bucket in buckets)


@pytest.mark.parametrize("shard_elements", [10**9, 30_000])
def test_transformers_loads_what_we_write(shard_elements, megatron, qwen, tmp_path):
    model = read_architecture(qwen)
    write_model(
        tmp_path / "hf", qwen, model, make_trainer(qwen).tensors(), make_buckets(tensor_shapes(model), shard_elements)
    )
    torch.testing.assert_close(tiny.load(tmp_path / "hf").state_dict(), tiny.load(qwen).state_dict(), rtol=0, atol=0)
    assert (len(list(tmp_path.glob("hf/*.safetensors"))) > 1) == (shard_elements < 10**9)
    messages = [{"role": "user", "content": "hi"}]
    assert Tokenizer(tmp_path / "hf").render(messages) == Tokenizer(qwen).render(messages)


def test_two_ranks_convert_a_sharded_bfloat16_model_bit_for_bit(megatron, user, other_qwen):
    source = tiny.save_model(user.folder / "source", dtype=torch.bfloat16, shard_size="50KB")
    torchrun = ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    tool = [ROOT / "tools/convert_hf_to_torch_dist.py", "--hf-checkpoint", source, "--save", "out"]
    succeeded(user.run(*torchrun, *tool, "--hidden-size", "64", GLOO_SOCKET_IFNAME="lo", RES_OPTIONS="attempts:0"))
    assert (user.folder / "out/latest_checkpointed_iteration.txt").read_text() == "release"
    trainer = make_trainer(other_qwen)
    checkpoint.load(user.folder / "out/release", trainer.policy, trainer.optimizer, with_optimizer=True)
    torch.testing.assert_close(weights(trainer), dict(tiny.load(source).named_parameters()), rtol=0, atol=0)


@given(rows=st.integers(0, 9), inner=st.integers(0, 9), columns=st.integers(0, 9), layout=st.integers(0, 15))
def test_the_cpu_product_matches_float64_for_any_layout(cpu, rows, inner, columns, layout):
    def matrix(height, width, form):
        forms = (torch.randn(height, width), torch.randn(width, height).T, torch.randn(height, 2 * width)[:, ::2])
        return (*forms, torch.randn(1, width).expand(height, -1))[form]

    left, right = matrix(rows, inner, layout % 4), matrix(inner, columns, layout // 4)
    torch.testing.assert_close(left @ right, (left.double() @ right.double()).float())
