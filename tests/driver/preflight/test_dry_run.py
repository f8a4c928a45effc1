import json

import pytest

from driver.commands.listings import list_settings
from driver.settings.load import parse
from tandem.planner.planning import plan_layout
from tandem.system.hardware import Node
from tests import fakes
from tests.commands import ROOT, succeeded
from tests.shapes import shape_of


def test_a_dry_run_starts_nothing_and_prints_only_json(user, qwen):
    (user.folder / "loud.py").write_text("print('hello')\ndef f(sample): return 1")
    report = user.dry_run("--model", qwen, "--reward.name", "loud.py:f", "--optimizer.lr", "2e-6", NCCL_DEBUG="INFO")
    assert (report["config"]["optimizer"]["lr"], report["files"]) == (2e-6, {})
    assert report["env"].items() >= {"NCCL_DEBUG": "INFO", "NCCL_NVLS_ENABLE": "0", "MASTER_ADDR": "127.0.0.1"}.items()
    assert report["entrypoint"][1] == str(ROOT / "train.py")
    assert [path.name for path in user.folder.iterdir()] == ["loud.py"]


@pytest.mark.parametrize(("link", "nvls", "said"), [("NV18", "1", ", NVLink"), ("SYS", "0", "no NVLink")])
def test_gpus_and_nvlink_come_from_nvidia_smi(link, nvls, said, user, qwen):
    path = f"{fakes.nvidia_smi(user.folder / 'bin', 'NVIDIA H100 80GB HBM3', 2, link)}:{user.env['PATH']}"
    env = {"PATH": path, "CUDA_VISIBLE_DEVICES": None}
    result = user.tandem("run", "--model", qwen, "--dry-run", "--json", **env)
    assert (result.returncode, "A real run would stop here" in result.stderr) == (2, True)  # This torch has no CUDA.
    report = json.loads(result.stdout)
    assert (report["env"]["NCCL_NVLS_ENABLE"], report["layout"]["device"]) == (nvls, "cuda")
    found = succeeded(user.tandem("doctor", **env)).stdout
    assert "2 x NVIDIA H100 80GB HBM3, Hopper" in found
    assert said in found


def test_no_gpu_means_the_cpu_and_it_says_so(user, qwen):
    assert "running on the CPU" in succeeded(user.tandem("run", "--model", qwen, "--dry-run")).stderr
    assert "no GPU" in succeeded(user.run("python", "-m", "driver", "doctor")).stdout


def test_named_hardware_is_taken_on_trust(user, qwen):
    report = user.dry_run("--model", qwen, "--cluster.hardware", "GB300", "--cluster.nodes", 3)
    assert (report["layout"]["num_ranks"], report["layout"]["server_sizes"]) == (6, [1] * 6)
    assert report["env"]["NCCL_NVLS_ENABLE"] == "1"


def test_the_token_budget_in_the_settings_is_the_one_that_a_run_on_those_gpus_takes(user):
    flags = ["--model=qwen3-8B", "--random_weights", "--rollout.max_tokens=16000"]
    named = user.dry_run(*flags, "--cluster.hardware=H100")
    config = parse(flags).config
    found = plan_layout(config, [Node("n", 64, 8, "NVIDIA H100 80GB HBM3", True, 81559 << 20)], shape_of("qwen3-8B"))
    assert named["config"]["trainer"]["token_budget"] == found.layout.token_budget >= 16_000


def test_the_driver_imports_no_torch_even_through_a_library(user, qwen):
    code = "import sys, driver.execute as e; e.execute(sys.argv[1:], dry_run=True); sys.exit('torch' in sys.modules)"
    succeeded(user.run("python", "-c", code, "--model", qwen))


def test_the_settings_page_is_current(capsys):
    list_settings()
    assert (ROOT / "docs/settings.md").read_text() == capsys.readouterr().out, "run: tandem settings > docs/settings.md"
