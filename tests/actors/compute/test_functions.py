"""The backward passes by hand, against autograd's."""

import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.nn.functional import rms_norm, silu
from transformers.models.llama.modeling_llama import rotate_half

from actors.compute import cpu_matmul
from actors.compute.functions import CpuRMSNorm, Rotation, SwiGLU
from actors.trainer.model import logprobs
from tandem.system.environment import python_path

ANGLES = torch.arange(20.0).view(5, 1, 4).repeat(1, 1, 2)
CASES = {
    "rotation": (
        lambda x, _: Rotation.apply(x, ANGLES.cos(), ANGLES.sin()),
        lambda x, _: x * ANGLES.cos() + rotate_half(x) * ANGLES.sin(),
    ),
    "swiglu": (lambda x, _: SwiGLU.apply(x, None), lambda x, _: silu(x[..., :4]) * x[..., 4:]),
    "weighted swiglu": (
        lambda x, weight: SwiGLU.apply(x[:, 0], weight[:5, None]),
        lambda x, weight: silu(x[:, 0, :4]) * x[:, 0, 4:] * weight[:5, None],
    ),
    "norm": (lambda x, weight: CpuRMSNorm.apply(x, weight, 0.1), lambda x, weight: rms_norm(x, [8], weight, 0.1)),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name):
    found = []
    for function in CASES[name]:
        torch.manual_seed(0)
        wide, weight = torch.randn(5, 3, 12, requires_grad=True), torch.randn(8, requires_grad=True)
        output = function(wide[..., 2:10], weight)
        output.backward(torch.randn(output.shape))
        found.append((output, wide.grad, weight.grad))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("with_entropy", [False, True])
def test_logprobs_and_entropies_in_chunks_of_a_padded_vocabulary(with_entropy, megatron, cpu, monkeypatch):
    monkeypatch.setattr(logprobs, "LOGITS_PER_CHUNK", 2 * 12)
    torch.manual_seed(0)
    hidden, weight = torch.randn(7, 8, requires_grad=True), torch.randn(12, 8, requires_grad=True)
    rows, targets = np.array([4, 0, 0, 0, 2, 6, 5]), np.array([7, 1, 1, 3, 0, 8, 8])
    weight.main_grad = torch.zeros(12, 8)
    ours = logprobs.OutputHead(weight, 9, True, cpu)(hidden, 0.7, with_entropy, rows, targets)
    whole = (hidden @ weight[:9].T / 0.7).log_softmax(1)[rows]
    expected = torch.stack([whole[range(7), targets], -(whole.exp() * whole).sum(1)])[: 1 + with_entropy]
    upstream = torch.randn_like(expected)
    found = ours, *torch.autograd.grad(ours, hidden, upstream), weight.main_grad
    torch.testing.assert_close(found, (expected, *torch.autograd.grad(expected, [hidden, weight], upstream)))


def test_in_bfloat16_a_nearly_certain_token_keeps_its_small_gradient(megatron, cpu):
    hidden, weight = torch.ones(1, 1).bfloat16(), torch.tensor([[8.0], [0.0]]).bfloat16().requires_grad_()
    weight.main_grad = torch.zeros(2, 1)
    logprobs.OutputHead(weight, 2, True, cpu)(hidden, 1, False, np.array([0]), np.array([0])).sum().backward()
    rest = 1 / (1 + math.exp(8))
    assert weight.main_grad[:, 0].tolist() == pytest.approx([rest, -rest], rel=0.01)


@pytest.mark.parametrize("onednn", [False, True])
@pytest.mark.parametrize("num_rows", [0, 1, 7, 100])
@pytest.mark.parametrize("width", [9, 192])
def test_each_makers_products(onednn, num_rows, width, cpu, monkeypatch):
    monkeypatch.setattr(cpu_matmul, "prefers_onednn", lambda: onednn)
    inputs, weight, total = torch.randn(num_rows, 24), torch.randn(width, 24), torch.ones(num_rows, width)
    expected = (inputs.double() @ weight.double().T).float()
    cpu_matmul.add_product(total, inputs, weight.T)
    products = [inputs @ weight.T, total - 1, inputs.T.contiguous().T @ weight.T.contiguous()]
    for each in products + ([cpu_matmul.linear(inputs, weight)] if num_rows else []):
        torch.testing.assert_close(each, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_a_trainer_keeps_only_its_latest_kernels():
    script = """
import torch
from actors.compute import cpu_matmul
cpu_matmul.keep_few_kernels()
for num_rows in [*range(2, 102), 101, 2]:
    cpu_matmul._onednn(torch.ones(num_rows, 8), torch.ones(8, 8))
"""
    env = {"ONEDNN_VERBOSE": "profile_create", **python_path({})}
    log = subprocess.check_output([sys.executable, "-c", script], env=env, text=True)
    built = [line for line in log.splitlines() if "cache_miss" in line and "reorder" not in line]
    assert len(built) == 101  # One for each shape, and the oldest again.
