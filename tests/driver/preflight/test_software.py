import json
import subprocess

import pytest

from driver.preflight import software
from driver.settings.load import parse
from tandem.planner.planning import plan_layout
from tandem.system.errors import InputError
from tandem.system.hardware import Node
from tests.commands import ROOT
from tests.shapes import shape_of


@pytest.mark.parametrize(
    ("theirs", "flags", "refused"),
    [("2.30.7", [], True), ("2.28.9", [], False), ("2.30.7", ["--rollout.sync=disk"], False)],
)
def test_a_broadcast_between_two_versions_of_nccl_is_refused(theirs, flags, refused, monkeypatch):
    config = parse(["--model=qwen", "--rollout.python=/other/python", *flags]).config
    layout = plan_layout(config, [Node("n", 64, 8, "NVIDIA H100")], shape_of("qwen")).layout
    servers = dict.fromkeys(software.SGLANG_ON_GPUS, "1") | {"sglang": software.SGLANG, "nvidia-nccl-cu13": theirs}
    monkeypatch.setattr(software, "packages", lambda python=None: servers if python else {"nvidia-nccl-cu12": "2.28.9"})
    problems, _ = software.review(layout, config.rollout)
    assert ["NCCL 2.28.9 and /other/python has 2.30.7" in each for each in problems] == [True] * refused


def test_a_tokenizer_that_needs_the_models_own_code_needs_the_users_word(tmp_path):
    (tmp_path / "tokenizer_config.json").write_text(
        json.dumps({"auto_map": {"AutoTokenizer": ["own.Tokenizer", None]}})
    )
    with pytest.raises(InputError, match=r"--rollout\.sglang\.trust_remote_code true"):
        software.check_remote_code(tmp_path, {})
    software.check_remote_code(tmp_path, {"trust_remote_code": True})


@pytest.mark.parametrize("has_sglang", [False, True])
def test_make_never_installs_the_cpus_pins_into_a_venv_for_gpus(has_sglang, tmp_path):
    (tmp_path / "lib/python3.12/site-packages" / ("sglang-1.0.1.dist-info" * has_sglang)).mkdir(parents=True)
    commands = subprocess.check_output(["make", "--dry-run", "run", f"VENV={tmp_path}"], cwd=ROOT, text=True)
    assert ("constraints.txt" in commands, "dev,sglang" in commands) == (not has_sglang, has_sglang)
