"""The newer families in bfloat16. The trainer's own tests take them through the GPU's branches in float32."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from actors.engine.decoder import Decoder
from actors.engine.scheduler import Scheduler
from actors.trainer.model.attention import recurrence
from tandem.batch.packing import pack_all, padded
from tandem.models.config import read_architecture
from tandem.planner.memory import fullest_rank
from tandem.planner.parallelism import Parallelism
from tests import tiny
from tests.actors.engine.test_scheduler import drain, wanted
from tests.device import PRETENDING
from tests.gpu.counting import allocated, group, without_waiting
from tests.pretend_gpu.kernels import chunk_gated_delta_rule
from tests.training import gradients, make_batch, make_trainer

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("megatron")]

SMOOTH = {"initializer_range": 0.05, "vocab_size": 320}
BF16 = {"dtype": "bfloat16", "budget": 8192, "clip_grad": 1e9}


@pytest.fixture
def saved(tmp_path):
    settings = tiny.MODELS | tiny.WITHOUT_FAMILY
    return lambda name, **more: tiny.save_model(tmp_path, dtype=torch.bfloat16, **settings[name] | SMOOTH | more)


@pytest.fixture
def with_fla(monkeypatch):
    """The pretend GPU gets a stand-in for flash-linear-attention. A real one uses that package, if it has it."""
    if PRETENDING:
        stand_in = SimpleNamespace(chunk_gated_delta_rule=chunk_gated_delta_rule)
        monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", stand_in)
        monkeypatch.setattr(recurrence, "uses_fla", lambda _: True)


def check_gradient(folder):
    batch = make_batch(reference := tiny.load(folder))
    tiny.grpo_loss(reference, batch).backward()
    trainer = make_trainer(folder, **BF16)
    assert trainer.train(batch, 1)["logprob_gap"] < 0.02
    ours, expected = gradients(trainer), tiny.gradients(reference)
    off = torch.stack([(ours[name] - each).norm() for name, each in expected.items()])
    assert off.norm() < 0.1 * torch.stack([each.norm() for each in expected.values()]).norm()
    if not trainer.policy.architecture.is_generic:
        with without_waiting():
            trainer.policy(padded(pack_all(batch), 256), 1.0).sum().backward()


@pytest.mark.parametrize("name", [*tiny.NEWER, "phi3"])
def test_a_family_trains_and_samples_as_transformers_does(name, saved, half):
    check_gradient(folder := saved(name))
    (scheduler := Scheduler(Decoder(folder, half, 10_000))).add(
        replies := wanted(range(12), range(3), max_new_tokens=6)
    )
    drain(scheduler)
    reference = tiny.load(folder).requires_grad_(False)
    assert np.mean([abs(tiny.logprobs(reference, x.prompt, x.tokens).numpy() - x.logprobs) for x in replies]) < 0.02


@pytest.mark.usefixtures("with_fla")
def test_flash_linear_attention_carries_a_prompts_state(saved):
    check_gradient(saved("qwen3_5"))


@pytest.mark.usefixtures("with_fla")
@pytest.mark.parametrize("name", ["gemma3_text", "olmo3", "glm4", "gpt_oss", "qwen3_5", "phi3"])
def test_activations_are_within_the_plan(name, saved):
    kinds = (tiny.MODELS | tiny.WITHOUT_FAMILY)[name].get("layer_types")
    folder = saved(
        name, num_hidden_layers=8, max_position_embeddings=1024, **{"layer_types": kinds * 4} if kinds else {}
    )
    (trainer := make_trainer(folder, **BF16)).train(group(4, 2, 4), 1)
    before = allocated()
    torch.cuda.reset_peak_memory_stats()
    tokens = trainer.train(group(24, 4, 251), 1)["computed_tokens"]
    planned = fullest_rank(read_architecture(folder), Parallelism(), "bfloat16", tokens).activations
    assert 0.5 < (torch.cuda.max_memory_allocated() - before) / planned <= 1
