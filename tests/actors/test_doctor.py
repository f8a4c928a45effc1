import json

import pytest
import torch

from actors import device
from actors.doctor import training
from actors.trainer import attention
from tandem.errors import RunError
from tests import sglang
from tests.commands import ROOT, succeeded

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


def test_the_attention_check_finds_a_kernel_that_is_causal_from_the_wrong_corner(monkeypatch):
    def top_left(query, key, value, mask, **_):
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)

    monkeypatch.setattr(attention, "scaled_dot_product_attention", top_left)
    with pytest.raises(RunError, match="output off by"):
        training.attention(device.choose("cpu", "bfloat16"))


def test_without_a_gpu_it_says_so(user):
    result = user.tandem("doctor", "--gpu")
    assert (result.returncode, "--gpu needs a GPU" in result.stderr) == (2, True)
