"""The processes that copy a run to TensorBoard and MLflow, on a folder that the test writes."""

import json
import subprocess
import sys
import time

from driver.settings.load import parse
from tandem.run import metrics
from tests.commands import shell_env
from tests.trackers import in_mlflow, in_tensorboard

ODD = "reward/a<b>//../c"


def job(tracker, folder, steps, *flags, rewards=None, code=0):
    """One job: it evaluates the step before its first, and trains these."""
    config = parse(["--model=qwen", f"--run.dir={folder}", *flags]).config
    command = [sys.executable, "-m", f"actors.monitor.{tracker}_mirror"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, text=True, env=shell_env()) as mirror:
        print(json.dumps({"id": "abc", "config": config.model_dump_json()}), file=mirror.stdin, flush=True)
        lines = [{"step": steps[0] - 1, "eval/accuracy": 0.5}]
        lines += [{"step": n, "step_seconds": 1, "reward": (rewards or {}).get(n, n), ODD: float("nan")} for n in steps]
        for line in lines:
            metrics.append(folder / "metrics.jsonl", line | {"time": time.time()})
        print(code, file=mirror.stdin)
    assert mirror.returncode == 0


def test_tensorboard_has_each_steps_last_value_once(tmp_path):
    job("tensorboard", tmp_path, [1, 2, 3, 4])
    job("tensorboard", tmp_path, [1, 2, 3], rewards={2: 20})
    assert in_tensorboard(tmp_path, "reward") == [(1, 1), (2, 20), (3, 3)]
    assert in_tensorboard(tmp_path, "eval/accuracy") == [(0, 0.5)]


def test_mlflow_resumes_one_run_and_takes_a_changed_setting(tmp_path):
    flag = f"--mlflow={(uri := f'sqlite:///{tmp_path}/mlflow.db')}"
    job("mlflow", tmp_path, [1, 2, 3], flag, code=1)
    job("mlflow", tmp_path, [1, 2, 3, 4], flag, "--run.steps=4")
    run, rewards = in_mlflow(uri, "reward")
    assert (rewards, in_mlflow(uri, "eval/accuracy")[1]) == ([(n, n) for n in range(1, 5)], [(0, 0.5)])
    assert (run.info.status, run.data.params["run.steps"], run.data.tags["run.steps"]) == ("FINISHED", "24", "4")
    assert "reward/a_b_/_/_./c" in run.data.metrics
