import dataclasses
import math

import pytest
import torch

from actors.compute import device
from actors.doctor import fixtures, training
from actors.trainer.model.attention import kernels
from tandem.batch.packing import pack_all, padded
from tandem.models.config import read_architecture
from tandem.planner.memory import fullest_rank
from tandem.planner.parallelism import Parallelism
from tandem.system.errors import RunError
from tests.gpu.counting import allocated, group, num_compilations, without_waiting
from tests.training import make_trainer, save, weights

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("megatron")]

FAMILIES = ["qwen3", "qwen3_moe", "deepseek_v3"]
BF16 = {"dtype": "bfloat16", "budget": 8192}


@pytest.mark.parametrize(("family", "dtype"), [*((each, "bfloat16") for each in FAMILIES), ("qwen3_moe", "float32")])
def test_each_tensors_gradient_is_that_of_transformers(family, dtype, bf16_models):
    assert "at worst" in training.gradient(bf16_models(family), device.choose("cuda", dtype))


def test_the_doctor_fails_when_a_routers_weights_are_halved(bf16_models, half):
    trainer = fixtures.make_trainer(bf16_models("qwen3_moe"), half, lr=0)
    trainer.policy.decoder.layers[0].mlp.router.weight.data /= 2
    with pytest.raises(RunError, match="is off transformers' float32 gradient"):
        training.gradient(bf16_models("qwen3_moe"), half, trainer)


@pytest.mark.parametrize("name", [*kernels.CAUSAL, kernels.FLEX])
def test_whichever_kernel_is_timed_the_fastest_is_taken_and_named_and_is_right(name, bf16_models, half, monkeypatch):
    model = read_architecture(bf16_models("qwen3", max_position_embeddings=kernels.LONG))
    assert kernels.Kernels(model, half).description.count(" ms") == 3
    taken, make = [], kernels._on_gpu
    monkeypatch.setattr(kernels, "_timed", lambda *_: dict.fromkeys([*kernels.CAUSAL, kernels.FLEX], 2) | {name: 1})
    monkeypatch.setattr(kernels, "_on_gpu", lambda name, *rest: taken.append(name) or make(name, *rest))
    assert f"{name} for one long sequence" in training.attention(model, half)
    assert taken == [kernels.FLEX, name]


def test_a_kernel_that_refuses_the_heads_is_left_out(bf16_models, half):
    model = dataclasses.replace(read_architecture(bf16_models("deepseek_v3")), context_length=kernels.LONG)
    assert "FlashAttention-2 unusable" in kernels.Kernels(model, half).description


@pytest.mark.parametrize("family", FAMILIES)
def test_the_host_never_waits_within_a_micro_batch(family, bf16_models):
    trainer, samples = make_trainer(bf16_models(family), **BF16), group(20, 4, 30)
    trainer.train(samples, 1)
    packed = padded(pack_all(samples), 256)
    with without_waiting():
        (scores := trainer.policy(packed, 1.0)).sum().backward()
    assert scores.mean().item() == pytest.approx(-math.log(fixtures.TINY["vocab_size"]), abs=0.1)


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_a_new_batch_shape_compiles_nothing(family, bf16_models):
    trainer = make_trainer(bf16_models(family), **BF16)
    trainer.train(group(20, 4, 30), 1)
    before = num_compilations()
    for shape in [(1, 2, 2), (100, 8, 77), (300, 2, 500)]:
        trainer.train(group(*shape), 1)
    assert num_compilations() == before > 0


@pytest.mark.parametrize(
    ("family", "shape", "recompute"),
    [
        ("qwen3", (3000, 64, 17), False),
        ("qwen3", (24, 4, 251), True),
        ("qwen3_moe", (24, 4, 251), False),
        ("deepseek_v3", (24, 4, 251), False),
    ],
)
def test_activations_are_within_the_plan(family, shape, recompute, bf16_models):
    parallel, folder = Parallelism(recompute=recompute), bf16_models(family, num_hidden_layers=8)
    trainer = make_trainer(folder, parallel, **BF16)
    trainer.train(group(4, 2, 4), 1)
    before = allocated()
    torch.cuda.reset_peak_memory_stats()
    tokens = trainer.train(group(*shape), 1)["computed_tokens"]
    assert tokens <= shape[0] + shape[1] * (shape[2] - 1)
    planned = fullest_rank(read_architecture(folder), parallel, "bfloat16", tokens).activations
    assert 0.6 * planned < torch.cuda.max_memory_allocated() - before <= planned


def test_a_sleeping_trainer_keeps_only_its_weights_and_its_checkpoint_goes_on(bf16_models, tmp_path):
    batch, options = group(20, 4, 30), BF16 | {"algorithm": {"kl": 0.1, "entropy": 0.01}, "temperature": 0.9}
    trainer, resumed = (make_trainer(bf16_models("qwen3_moe"), **options) for _ in range(2))
    trainer.train(batch, 1)
    before = allocated()
    trainer.offload.sleep()
    assert before - allocated() >= 16 * sum(each.numel() for each in trainer.policy.parameters())
    save(trainer, tmp_path / "saved")
    assert resumed.load(tmp_path / "saved")
    torch.testing.assert_close(weights(resumed), weights(trainer), rtol=0, atol=0)
    woken, expected = (each.train(batch, 2) for each in (trainer, resumed))
    assert woken == pytest.approx(expected, rel=0.01)
    torch.testing.assert_close(weights(trainer), weights(resumed), rtol=0, atol=1e-3)
