import os
import random

import numpy as np
import pytest
import torch

from actors.doctor import fixtures, serving
from actors.doctor.pair import Pair
from actors.engine.caches import packed
from actors.engine.decoder import Decoder
from actors.engine.scheduler import Scheduler
from actors.servers.client import ServerClient
from actors.servers.process import ServerSpec
from tandem.system.environment import python_path
from tests import tiny
from tests.actors.engine.test_scheduler import drain, wanted
from tests.gpu.counting import allocated

pytestmark = pytest.mark.gpu

SHARP = {"initializer_range": 0.1}
"""With these weights, a wrong key shows in the log-probs."""


def gaps(folder, generations):
    reference = tiny.load(folder).requires_grad_(False)
    return [abs(tiny.logprobs(reference, each.prompt, each.tokens).numpy() - each.logprobs) for each in generations]


@pytest.mark.parametrize(
    ("family", "cache_tokens"), [("qwen3", 100_000), ("qwen3", 120), ("qwen3_moe", 150), ("deepseek_v3", 150)]
)
def test_logprobs_are_those_of_transformers_as_the_cache_grows_and_overflows(
    family, cache_tokens, bf16_models, half, monkeypatch
):
    monkeypatch.setattr(packed, "GROWTH", 4)
    folder, generator, generations = bf16_models(family, **SHARP), random.Random(0), []
    scheduler = Scheduler(decoder := Decoder(folder, half, cache_tokens))
    prefills, prefill = [], decoder.prefill
    monkeypatch.setattr(decoder, "prefill", lambda new, *rest: prefills.extend(new) or prefill(new, *rest))
    for _ in range(6):
        prompt = generator.choices(range(256), k=generator.randint(1, 20))
        generations += (new := wanted(prompt, range(3), stop=range(8), max_new_tokens=generator.randint(20, 40)))
        scheduler.add(new)
        for _ in range(generator.randint(0, 4)):
            scheduler.step()
    drain(scheduler)
    assert max(each.mean() for each in gaps(folder, generations)) < 0.06
    was_sent_back = any(prompt not in [each.prompt for each in generations] for prompt in prefills)
    assert was_sent_back == (cache_tokens < 1000)


def test_the_cache_holds_the_tokens_that_there_are_and_not_those_that_may_come(bf16_models, half):
    scheduler = Scheduler(Decoder(bf16_models("qwen3"), half, 20_000))
    scheduler.add(generations := wanted([5] * 10, range(32), max_new_tokens=4000))
    for _ in range(3):
        scheduler.step()
    assert [len(each.tokens) for each in generations] == [3] * 32  # At full length, 4 would fit.


def test_after_sleeping_the_graphs_use_the_new_weights(bf16_models, half):
    first, second = bf16_models("qwen3"), bf16_models("qwen3", **SHARP)
    scheduler = Scheduler(decoder := Decoder(first, half))
    scheduler.add(wanted([5, 6], range(3), max_new_tokens=5))
    drain(scheduler)
    before, size = allocated(), sum(each.nbytes for each in decoder.parameters.values())
    decoder.release(weights=True)
    assert before - allocated() >= size
    decoder.resume()
    for name, tensor in tiny.stored(second).items():
        decoder.parameters[name].copy_(tensor)
    scheduler.add(generations := wanted([5, 6], range(3), max_new_tokens=5))
    drain(scheduler)
    assert np.mean(gaps(second, generations)) < 0.05


def test_a_colocated_server_wakes_with_the_trainers_weights_by_every_way(bf16_models, half, megatron, tmp_path):
    trainer = fixtures.make_trainer(folder := bf16_models("qwen3_moe"), half, lr=1e-2)
    launch, env = (
        ServerSpec("embedded", folder, "cuda", "bfloat16", colocated=True),
        os.environ | python_path(os.environ),
    )
    with Pair(trainer, launch, env, tmp_path, 50_000) as pair:
        for mode in ("handles", "disk", "broadcast"):
            pair.ask(ServerClient.sleep)
            assert "checksums equal" in serving.sync(pair, mode, "gloo", limit=0.05)
    assert not torch.equal(dict(trainer.tensors())["model.norm.weight"].cpu(), tiny.stored(folder)["model.norm.weight"])
