"""Each test shows a fault in Megatron that we work around. When one fails, delete it and its workaround."""

import runpy
import sys

import pytest
import torch
from megatron.core import extensions
from megatron.core.tensor_parallel import layers
from megatron.core.transformer import TransformerConfig, multi_latent_attention
from megatron.core.transformer.moe.moe_utils import group_limited_topk
from megatron.core.transformer.torch_norm import WrappedTorchNorm
from megatron.core.utils import local_multi_tensor_l2_norm


@pytest.fixture
def import_unpatched(monkeypatch):
    """Runs a module of Megatron's afresh as if TransformerEngine and Apex were not installed, and returns its names."""
    loaded = [name for name in sys.modules if name.startswith("transformer_engine.")]
    for name in ("transformer_engine", "fused_weight_gradient_mlp_cuda", *loaded):
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, "megatron.core.extensions.transformer_engine")
    monkeypatch.delattr(extensions, "transformer_engine")
    return lambda module: runpy.run_path(module.__file__, run_name=module.__name__)


def test_megatrons_norm_still_ignores_the_dtype():
    config = TransformerConfig(num_layers=1, num_attention_heads=1, params_dtype=torch.bfloat16)
    config.normalization = "RMSNorm"
    assert WrappedTorchNorm(config, hidden_size=4).weight.dtype == torch.float32


def test_megatrons_router_still_rates_a_group_otherwise():
    """DeepSeek's code rates a group by its best two experts, and so chooses the second."""
    scores = torch.tensor([[0.9, 0.1, 0.6, 0.6]])
    assert group_limited_topk(scores, 1, 1, 4, num_groups=2, group_topk=1)[1].item() == 0


def test_megatrons_latent_attention_still_needs_transformer_engine(import_unpatched):
    names = import_unpatched(multi_latent_attention)
    believes_in_a_mock = names["HAVE_TE"] and not isinstance(names["TELinear"], type)
    assert believes_in_a_mock or names["QuantizedTensor"] is None


def test_megatron_still_needs_apex_to_add_a_product_to_a_gradient(import_unpatched):
    assert import_unpatched(layers)["_grad_accum_fusion_available"] is False


def test_megatrons_norm_still_waits_for_each_gradient(megatron):
    with torch.profiler.profile() as profile:
        local_multi_tensor_l2_norm(0, None, [[torch.ones(3)] * 9], False)
    assert [event.name for event in profile.events()].count("aten::item") >= 9
