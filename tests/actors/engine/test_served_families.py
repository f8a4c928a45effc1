"""Each kind of model on a server: it computes what transformers does, also after each way to sync."""

import pytest

from tests import servers, tiny
from tests.actors.servers.test_contract import problem_of

SLOW = [pytest.mark.services, pytest.mark.slow]


@pytest.mark.parametrize(
    ("engine", "name"),
    [
        ("embedded", "deepseek"),
        *(pytest.param("embedded", name, marks=pytest.mark.slow) for name in ("qwen3", "patchy_moe", "moonlight")),
        pytest.param("sglang", "qwen3_moe", marks=pytest.mark.services),
        pytest.param("sglang", "qwen3", marks=SLOW),
    ],
)
def test_a_server_takes_the_weights_of_every_family(engine, name, tmp_path):
    first, second = (tiny.save_model(tmp_path / str(seed), seed=seed, **tiny.MODELS[name]) for seed in range(2))
    with servers.running(engine, first, tmp_path) as server:
        assert server.gap(first)[0] < 1e-4
        for mode, folder in (("broadcast", second), ("handles", first), ("disk", second)):
            sender = server.push(folder, mode, mode)
            assert (server.gap(folder)[0] < 1e-4, problem_of(server, sender, folder)) == (True, None), mode


@pytest.mark.services
@pytest.mark.slow
def test_sglang_holds_the_latent_attention_that_we_send(tmp_path):
    """On a CPU it can load such a model, but not run it."""
    first, second = (tiny.save_model(tmp_path / str(seed), seed=seed, **tiny.MODELS["deepseek"]) for seed in range(2))
    with servers.running("sglang", first, tmp_path, probe="model_info", skip_server_warmup=True) as server:
        for mode, folder in (("broadcast", second), ("handles", first), ("disk", second)):
            assert problem_of(server, server.push(folder, mode, mode), folder) is None, mode
