"""A run that was begun on the released commit 220d296 resumes here. begun_on_220d296/make.py says how it was made."""

import copy
import json
import os
import re
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from tests import tiny
from tests.commands import alive, read_lines, steps_of, succeeded, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.drill]

OLD = Path(__file__).with_name("begun_on_220d296")
SAMPLED = ["group", "response_tokens", "logprobs", "mask", "reward", "weight_version"]
LEAVE_REAPER = """
import hashlib, os, ray, released
ray.init(namespace="tandem")
name = hashlib.sha256(os.fsencode(os.path.abspath("../run"))).hexdigest()[:16] + "-warden"
env = {"env_vars": {"PYTHONPATH": os.getcwd()}}
reaper = ray.remote(released.Reaper).options(name=name, lifetime="detached", num_cpus=0, runtime_env=env).remote()
print(ray.get(reaper.follow.remote(None)))
"""


@pytest.fixture(scope="module")
def owner(regular, first_runs):
    """The run's owner, in a copy of the folder that 220d296 left behind."""
    user = copy.copy(regular)
    user.folder = shutil.copytree(OLD, regular.folder / "upgrade")
    for file in (user.folder / "run/run.json", user.folder / "run/config.yaml"):
        file.write_text(file.read_text().replace("/srv/task", str(user.folder)))
    for heartbeat in user.folder.glob("run/live/*"):
        os.utime(heartbeat, (0, 0))  # A fresh checkout would make the dead processes look alive.
    return user


@pytest.fixture(scope="module")
def resumed(owner):
    """Runs the command that began the run, with no `--resume`. Returns the status before it, and its output."""
    before, reaper = status_of(owner), leave_reaper(owner)
    result = succeeded(owner.tandem("run", "settings.yaml"))
    wait_for(lambda: not alive(reaper), 30)
    return before, result.stdout + result.stderr


@pytest.fixture
def run(owner, resumed):
    return owner.folder / "run"


def leave_reaper(user):
    """Starts an actor named like 220d296's idle reaper, from a module that no job can import. Returns its pid."""
    (folder := user.folder / "released").mkdir()
    (folder / "released.py").write_text("import os\nclass Reaper:\n    def follow(self, run): return os.getpid()")
    succeeded(user.run("python", "-c", "from driver.cluster import head; head.ensure()"))
    script = 'eval "$(tandem env)" && cd released && exec python -c "$1"'
    return int(succeeded(user.run("bash", "-c", script, "-", LEAVE_REAPER)).stdout.split()[-1])


def status_of(user):
    status = json.loads(succeeded(user.tandem("status", "run", "--json")).stdout)
    return [status[key] for key in ("state", "attempt", "step", "checkpoint_step", "journal_step")]


def test_journalled_steps_are_retrained_with_the_loss_and_gradient_that_they_had(resumed, run):
    assert "Resuming after step 3, with 2 steps to retrain" in resumed[1]
    old, new = steps_of(OLD / "run"), steps_of(run)[5:]
    assert [(line["attempt"], line["step"]) for line in new] == [(2, 4), (2, 5), (2, 6), (2, 7)]
    for was, now in zip(old[3:], new[:2], strict=True):  # Step 5 also depends on the checkpoint's Adam state.
        for key in ("loss", "grad_norm", "kl", "reward", "response_tokens", "trained_samples"):
            assert now[key] == pytest.approx(was[key], rel=1e-4), key
    assert [sorted(old[-1].keys() - line.keys()) for line in new[2:]] == [[], []]  # No metric is gone.


def test_nothing_that_was_saved_is_generated_again(run):
    labels = sorted(map(int, (run.parent / "agent.log").read_text().split()))
    assert labels == [11] * 4 + [12] * 4 + [13] * 4 + [14, 15]  # The last two are the final evaluation.
    for step in range(1, 6):
        name = f"rollouts/step_{step:07d}.parquet"
        assert (run / name).read_bytes() == (OLD / "run" / name).read_bytes()
    saved = pq.read_table(OLD / "run/rollouts/_groups/step_0000006_group_10.parquet", columns=SAMPLED)
    assert pq.read_table(run / "rollouts/step_0000006.parquet", columns=SAMPLED).to_pylist()[:4] == saved.to_pylist()


def test_the_old_agent_and_rewards_make_the_later_steps(run):
    journal = pq.read_table(run / "rollouts").to_pylist()  # Old and new files are read as one table.
    assert [each["row"] for each in journal] == sorted(list(range(14)) * 4)
    for each in journal[44:]:
        roles = [message["role"] for message in json.loads(each["messages"])]
        assert roles == ["user", "assistant", "tool", "assistant", "user", "assistant"]
        assert 3 <= sum(each["mask"]) <= 12 < len(each["mask"])
        right = [token % 2 == each["row"] % 2 for token in each["response_tokens"]]
        assert each["reward"] == pytest.approx(sum(right) / len(right) + 0.1 * json.loads(each["parts"])["likeliest"])
    parts = {"asked": 1, "turns": 3, "messages": 6, "last_turn": 1, "ended": 1, "prompt_tokens": 25, "likeliest": 0.25}
    for line in steps_of(run)[-2:]:
        assert {name: line[f"reward/{name}"] for name in parts} == parts
        assert (line["reward_failures"], line["logprob_gap"] < 1e-4 < line["grad_norm"]) == (0, True)
    assert tiny.stored(run / "hf").keys() == tiny.stored(OLD / "model").keys()


def test_the_metrics_the_status_and_the_report_cover_both_versions(owner, resumed, run):
    assert (resumed[0], status_of(owner)) == (["failed", 1, 5, 3, 5], ["finished", 2, 7, 7, 7])
    assert (run / "metrics.jsonl").read_text().startswith((OLD / "run/metrics.jsonl").read_text())
    assert [line["step"] for line in read_lines(run / "metrics.jsonl") if "eval/reward" in line] == [0, 7]

    [report] = json.loads(re.search(r'>(\{"written".*?)</script>', (run / "report.html").read_text())[1])["runs"]
    assert [attempt["steps"] for attempt in report["attempts"]] == [[1, 5], [4, 7]]
    assert [step for step, _ in report["curves"]["reward"]] == list(range(1, 8))
    assert [batch["title"] for batch in report["batches"] if batch["trained"]] == [f"step {n}" for n in range(1, 8)]
