import json

import pytest

from actors.compute import device
from actors.doctor import fixtures, training
from actors.trainer.model.attention import tiled
from tandem.batch.packing import Mask
from tandem.models.config import read_architecture
from tandem.system.errors import RunError
from tests import sglang
from tests.commands import ROOT, succeeded
from tests.device import DEVICE

TOOL = ROOT / "tools/check_gpu.py"


def verdicts(output):
    return {line[8:40].strip(): line[:8].strip() for line in output.splitlines()[2:-1]}


@pytest.mark.slow
def test_the_checks_pass_on_a_cpu_without_ray(user):
    (user.folder / "ray.py").write_text("raise ImportError('not installed')")
    found = verdicts(succeeded(user.run("python", TOOL, "--device=cpu", PYTHONPATH=f"{user.folder}:{ROOT}")).stdout)
    assert [name for name, verdict in found.items() if verdict != "ok"] == ["embedded sync by NCCL", "sglang"]
    assert len(found) == 13


@pytest.mark.slow
def test_the_checks_pass_on_sglang(user):
    options = ["--sglang-python", sglang.python(), "--sglang-options", json.dumps(sglang.OPTIONS)]
    found = verdicts(succeeded(user.run("python", TOOL, "--device=cpu", *options)).stdout)
    assert [found[f"sglang sync by {mode}"] for mode in ("handles", "disk", "gloo")] == ["ok"] * 3


def test_the_attention_check_finds_a_kernel_that_lets_responses_see_each_other(qwen, monkeypatch):
    tiles = tiled._tiles
    monkeypatch.setattr(tiled, "_tiles", lambda mask, dtype: tiles(Mask.causal(len(mask.ends)), dtype))
    with pytest.raises(RunError, match="output off by"):
        training.attention(read_architecture(qwen), device.choose("cpu", "bfloat16"))


@pytest.mark.parametrize("family", fixtures.SPARSE)
def test_the_gradient_check_passes_experts_and_fails_when_a_routers_weights_are_halved(family, megatron, tmp_path):
    folder, half = fixtures.save_model(tmp_path, fixtures.SPARSE[family], family), device.choose(DEVICE, "bfloat16")
    trainer = fixtures.make_trainer(folder, half, lr=0)
    training.gradient(folder, half, trainer)
    trainer.policy.decoder.layers[-1].mlp.router.weight.data /= 2
    with pytest.raises(RunError, match=r"layers\.1\..* is off"):
        training.gradient(folder, half, trainer)


def test_without_a_gpu_it_says_so(user):
    result = user.tandem("doctor", "--gpu")
    assert (result.returncode, "--gpu needs a GPU" in result.stderr) == (2, True)
