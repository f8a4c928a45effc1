import json
import sys

import psutil
import pytest

from tandem.system.environment import python_path
from tests import tiny
from tests.commands import finish, flags, steps_of, succeeded, wait_for
from tests.end_to_end.conftest import make_task
from tests.gpu.conftest import SIZES

pytestmark = pytest.mark.gpu


def test_a_colocated_run_of_experts_in_bfloat16_learns_and_outlives_its_trainer(user):
    sizes = SIZES["qwen3_moe"] | {"max_position_embeddings": 256, "initializer_range": 0.02}
    settings = make_task(user.folder, tiny.save_model(user.folder / "model", "qwen3_moe", **sizes))
    settings |= {"rollout.engine": "embedded", "run.deterministic": False, "run.steps": 12, "optimizer.lr": 1e-2}
    settings |= {"rollout.samples": 16, "rollout.temperature": 1}
    run, hold = settings["run.dir"], settings["run.dir"].with_name("hold-6")
    hold.touch()
    driver = user.start(sys.executable, "-m", "driver.execute", *flags(settings), **python_path(user.env))
    wait_for(lambda: hold.with_name("reached-6").exists() or driver.poll() is not None, 400)
    if driver.poll() is None:
        psutil.Process(json.loads((run / "live/trainer-0.json").read_text())["pid"]).kill()
        hold.unlink()
    output = succeeded(finish(driver))

    assert "Running on 1 GPU" in output.stdout + output.stderr
    assert "in bfloat16, taking turns. Weights go by handles." in output.stdout + output.stderr
    assert (run / "logs/trainer-0.log").read_text().count("Attention: FlexAttention") == 2
    steps = list({each["step"]: each for each in steps_of(run)}.values())  # Step 3 was trained again.
    assert [each["step"] for each in steps] == list(range(1, 13))
    assert max(each["logprob_gap"] for each in steps) < 0.05
    assert steps[0]["reward"] < 0.65 and steps[-1]["reward"] > 0.8
    assert tiny.logprobs(tiny.load(run / "hf"), [5, 6], [7, 8]).isfinite().all()
