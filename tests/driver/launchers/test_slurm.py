"""On a real Slurm cluster of two nodes."""

import json
import re
import time

import pytest

from tandem.run.journal import read_batch
from tests.commands import alive, finish, flags, steps_of, succeeded, wait_for
from tests.driver.launchers.conftest import NASTY, Visitor, secrets_in, two_nodes
from tests.end_to_end.conftest import SECRETS, make_task
from tests.end_to_end.drill import FINAL

pytestmark = pytest.mark.services

ON_TWO = ("--on", "slurm", "--cluster.nodes", 2)
SCRIPT = """
import json, os, socket, sys, time
import torch, torch.distributed as dist
import neighbour

dist.init_process_group("gloo")
total = torch.tensor([dist.get_rank() + 1])
dist.all_reduce(total)
seen = {"host": socket.gethostname(), "total": int(total), "arguments": sys.argv[1:], "word": neighbour.WORD}
with open(f"rank-{dist.get_rank()}.json", "w") as file:
    json.dump(seen | {"env": dict(os.environ)}, file)
if sys.argv[1:] == ["fail"]:
    sys.exit(3) if dist.get_rank() else time.sleep(600)
dist.destroy_process_group()  # Otherwise gloo's threads may abort the process as it exits.
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with two_nodes(tmp_path_factory.mktemp("slurm"), "slurm") as nodes:
        yield nodes


@pytest.fixture
def login(cluster, tmp_path):
    user = Visitor(tmp_path, cluster)
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "neighbour.py").write_text("WORD = 'as submitted'")
    yield user
    for job in user.run("squeue", "--noheader", "--format=%i").stdout.split():
        user.run("scancel", job)
    wait_for(lambda: not user.run("squeue", "--noheader").stdout)


def job_field(user, job, name):
    return re.search(rf"\b{name}=(\S+)", succeeded(user.run("scontrol", "show", "job", job)).stdout)[1]


def ranks(user, number):
    return [json.loads((user.folder / f"rank-{rank}.json").read_text()) for rank in range(number)]


def task_for(user, qwen, name="task"):
    return make_task(user.folder, qwen, name) | {"trainer.dp": 2, "env.OMP_NUM_THREADS": 1, "data.eval": "null"}


def test_a_run_on_two_nodes_is_requeued_and_mended_and_ends_as_an_unbroken_one_on_one(login, qwen):
    settings = task_for(login, qwen) | {"env.NASTY": NASTY}
    run, reward = settings["run.dir"], login.folder / "task/reward.py"
    good = reward.read_text().replace("Path(__file__).parent", f"Path({str(reward.parent)!r})")
    # From step 5 on it raises. Step 2 waits for as long as hold-2 is there.
    reward.write_text(good.replace("def even(sample):", "def even(sample):\n    assert sample.group < 8, 'a slip'"))
    (hold := reward.with_name("hold-2")).touch()
    output = login.folder / "output.txt"
    with output.open("w") as file:
        driver = login.start("tandem", "run", *flags(settings), *ON_TWO, output=file, PARTITION="main", MEM="20G")

    def until(condition):
        wait_for(lambda: condition() or driver.poll() is not None, 400)
        assert condition(), output.read_text()

    until(reward.with_name("reached-2").exists)
    reward.write_text("The job has its own copy.")
    job = login.status(run)["launch"]["id"]
    assert (job_field(login, job, "MinMemoryNode"), job_field(login, job, "TresPerNode")) == ("20G", "gres:gpu:2")
    hosts = [json.loads((run / f"live/trainer-{rank}.json").read_text())["host"] for rank in (0, 1)]
    assert hosts == ["n1", "n2"]
    [converted] = login.home.glob("converted/*_torch_dist")
    assert len(list(converted.glob("release/*.distcp"))) == 2
    assert "It runs on 2 nodes: 10.91.0.1, 10.91.0.2." in output.read_text()
    assert (
        "already" in login.tandem("run", *flags(settings | {"reward.name": "first_number"}), *ON_TWO, "--resume").stderr
    )

    succeeded(login.run("scancel", "--batch", "--signal=USR1", job))  # as Slurm does before the time limit
    until(lambda: job_field(login, job, "JobState") == "PENDING")
    assert (login.status(run)["state"], login.status(run)["checkpoint_step"]) == ("starting", 1)
    hold.unlink()
    succeeded(login.run("scontrol", "update", f"JobId={job}", "StartTime=now"))
    assert finish(driver).returncode == 1
    assert "a slip" in output.read_text()
    failed = login.status(run)
    assert (failed["state"], failed["step"], job_field(login, job, "Restarts")) == ("failed", 4, "1")

    reward.write_text(
        good.replace("def even(sample):", "def even(sample):\n    assert os.environ['NASTY'] == " + repr(NASTY))
    )
    (hold := reward.with_name("hold-11")).touch()
    with output.open("w") as file:
        driver = login.start("tandem", "run", *flags(settings), *ON_TWO, "--resume", output=file, MEM="20G")
    until(reward.with_name("reached-11").exists)
    mended = login.status(run)
    assert mended["launch"]["id"] == job
    assert [each["pid"] for each in mended["servers"]] == [each["pid"] for each in failed["servers"]] != []
    assert not [line for line in login.nodes.strays() if any(value in line for value in SECRETS.values())]
    hold.unlink()
    assert finish(driver).returncode == 0, output.read_text()
    assert (job_field(login, job, "JobState"), login.nodes.strays()) == ("COMPLETED", [])
    assert "step 6/6" in succeeded(login.tandem("logs", run)).stdout
    assert list(run.glob(f"logs/n2-tandem-run-*-{job}.log"))
    assert secrets_in(login.folder, login.nodes.folder) == []

    alone = task_for(login, qwen, "alone")
    try:
        succeeded(login.tandem("run", *flags(alone)))
    finally:
        login.tandem("down")
    assert (run / FINAL).read_bytes() == (alone["run.dir"] / FINAL).read_bytes()


def test_a_script_runs_across_the_nodes_as_it_was_submitted(login):
    site = ["--slurm.env", json.dumps({"NASTY": NASTY}), "--slurm.options=--hold", "--slurm.log_dir", "my logs 100%"]
    driver = login.start("tandem", "torchrun", *ON_TWO, *site, "--nproc-per-node", 2, "script.py", "--on", NASTY)
    job = wait_for(lambda: login.run("squeue", "--noheader", "--format=%i").stdout.strip())
    (login.folder / "neighbour.py").write_text("WORD = 'edited'")
    succeeded(login.run("scontrol", "release", job))
    succeeded(finish(driver))
    seen = ranks(login, 4)
    assert [each["host"] for each in seen] == ["n1", "n1", "n2", "n2"]
    assert {(each["total"], each["word"], each["env"]["NASTY"], *each["arguments"]) for each in seen} == {
        (10, "as submitted", NASTY, "--on", NASTY)
    }
    assert all(each["env"].items() >= SECRETS.items() for each in seen)
    assert len({each["env"]["TRITON_CACHE_DIR"] for each in seen}) == 2
    assert len(list(login.folder.glob(f"my logs 100%/n2-tandem-script-*-{job}.log"))) == 1


def test_a_node_that_never_joins_is_named(login):
    python = login.folder / "python"
    python.write_text('#!/bin/sh\n[ "$(hostname)" = n2 ] && exit 0\nexec python "$@"\n')
    python.chmod(0o755)
    result = login.tandem("torchrun", *ON_TWO, "--slurm.python", python, "--slurm.join_minutes", 0.05, "script.py")
    assert result.returncode == 1
    assert re.search(r"n2 \(node 1\) did not join n1:\d+ in 3 seconds", result.stderr)


def test_a_queued_run_has_a_status_and_can_be_stopped(login, qwen):
    settings = task_for(login, qwen)
    submitted = succeeded(login.tandem("run", *flags(settings), *ON_TWO, "--detach", PARTITION="closed"))
    status = login.status(settings["run.dir"])
    assert (status["state"], status["launch"]["state"][:7]) == ("starting", "pending")
    assert f"as Slurm job {status['launch']['id']}" in submitted.stderr
    assert "no log yet" in succeeded(login.tandem("logs", settings["run.dir"])).stdout
    assert "stopped" in succeeded(login.tandem("stop", settings["run.dir"])).stdout
    assert job_field(login, status["launch"]["id"], "JobState") == "CANCELLED"
    refused = login.tandem("run", *flags(settings), *ON_TWO, PARTITION="nowhere")
    assert (refused.returncode, "nvalid partition" in refused.stderr) == (2, True)
    assert secrets_in(login.folder) == []


def start_held(login, settings, *more):
    """Returns once the run is in its second step."""
    task = settings["run.dir"].parent
    (task / "reward.py").write_text(
        (task / "reward.py").read_text().replace("Path(__file__).parent", f"Path('{task}')")
    )
    (task / "hold-2").touch()
    succeeded(login.tandem("run", *flags(settings), *ON_TWO, *more, "--detach"))
    wait_for((task / "reached-2").exists, 400)
    return login.status(settings["run.dir"])["launch"]["id"]


SAYS_WHERE = """
import os, socket, subprocess
from openai import OpenAI

def solve(talk):
    client = OpenAI(base_url=talk.base_url, api_key=talk.api_key)
    reply = client.chat.completions.create(model="any", messages=talk.messages, max_tokens=3).choices[0].message
    if talk.episode.place == (1, 1):
        os._exit(1)
    daemon = subprocess.Popen(["sleep", "600"], start_new_session=True)
    talk.metadata |= {"host": socket.gethostname(), "daemon": daemon.pid}
    return len(reply.content)
"""


@pytest.mark.slow
def test_agents_run_on_both_nodes_and_leave_nothing_behind(login, qwen):
    (login.folder / "agent.py").write_text(SAYS_WHERE)
    settings = task_for(login, qwen) | {"rollout.agent": "agent.py:solve", "reward.name": "from_agent", "run.steps": 2}
    succeeded(login.tandem("run", *flags(settings), *ON_TWO))
    samples = [each for step in (1, 2) for each in read_batch(settings["run.dir"] / "rollouts", step)]
    healthy = [each.metadata for each in samples if each.reward is not None]
    assert (len(samples) - len(healthy), {each["host"] for each in healthy}) == (1, {"n1", "n2"})
    wait_for(lambda: not any(alive(each["daemon"]) for each in healthy), 30)


@pytest.mark.slow
def test_scancel_leaves_no_process(login, qwen):
    job = start_held(login, settings := task_for(login, qwen))
    assert any("actors.engine" in line for line in login.nodes.strays())
    succeeded(login.run("scancel", job))
    wait_for(lambda: job_field(login, job, "JobState") == "CANCELLED", 60)
    wait_for(lambda: not login.nodes.strays(), 5)
    assert login.status(settings["run.dir"])["state"] == "stopped"


@pytest.mark.slow
def test_a_job_goes_on_after_the_loss_of_a_node_and_after_preemption(login, qwen):
    job, run = start_held(login, settings := task_for(login, qwen)), settings["run.dir"]
    nodes = [each for each in login.nodes.init.children(recursive=True) if "driver.launchers.node" in each.cmdline()]
    next(each for each in nodes if each.environ().get("SLURMD_NODENAME") == "n2" and each.name() != "srun").kill()
    for restarts in (1, 2):
        wait_for(lambda: job_field(login, job, "JobState") == "PENDING", 300)
        assert (job_field(login, job, "Restarts"), login.status(run)["state"]) == (str(restarts), "starting")
        succeeded(login.run("scontrol", "update", f"JobId={job}", "StartTime=now"))
        if restarts == 1:
            wait_for(lambda: login.status(run)["state"] == "running", 300)
            succeeded(login.run("scontrol", "requeue", job))  # as preemption does
    (run.parent / "hold-2").unlink()
    assert "step 6/6" in succeeded(login.tandem("logs", "-f", run)).stdout
    assert login.status(run)["state"] == "finished"


@pytest.mark.slow
def test_stop_can_keep_the_allocation_and_then_ends_it(login, qwen):
    job, run = start_held(login, settings := task_for(login, qwen)), settings["run.dir"]
    succeeded(login.tandem("stop", run, "--keep"))
    wait_for(lambda: "wait for the same command" in login.status(run)["launch"]["state"])
    assert (login.status(run)["checkpoint_step"], len(login.status(run)["servers"])) == (1, 1)
    other = login.tandem("run", *flags(settings), "--on", "slurm", "--slurm.gpus", 0)
    assert (other.returncode, "cluster.nodes 1" in other.stderr) == (2, True)
    succeeded(login.tandem("stop", run))
    assert (login.run("squeue", "--noheader", f"--jobs={job}").stdout, login.nodes.strays()) == ("", [])


@pytest.mark.slow
def test_the_real_time_limit_ends_a_job_that_is_not_requeued_with_a_checkpoint(login, qwen):
    settings, started = task_for(login, qwen) | {"run.steps": 100_000, "checkpoint.every": 0}, time.monotonic()
    site = ["--on", "slurm", "--slurm.gpus", 0, "--slurm.requeue", "false"]
    succeeded(login.tandem("run", *flags(settings), *site, TIME_LIMIT="3"))
    status = login.status(settings["run.dir"])
    assert status["checkpoint_step"] == len(steps_of(settings["run.dir"])) > 0
    assert (job_field(login, status["launch"]["id"], "JobState"), time.monotonic() - started < 185) == (
        "COMPLETED",
        True,
    )


@pytest.mark.slow
@pytest.mark.parametrize("prefix", ["", "srun --ntasks-per-node=1"])
def test_it_runs_inside_an_allocation_that_the_user_holds(prefix, login):
    command = f"{prefix} tandem doctor --on slurm --cluster.nodes 2 && echo still mine: $(squeue --noheader | wc -l)"
    result = succeeded(login.run("salloc", "--nodes=2", "bash", "-c", command))
    assert re.search(
        r"n1: .* interface cable1\nn2: .* interface cable2\n.* 2 ranks by gloo: right, [\d.]+ GB/s", result.stderr
    )
    assert "still mine: 1" in result.stdout


@pytest.mark.slow
def test_a_script_that_fails_on_one_node_ends_all(login):
    result = login.tandem("torchrun", *ON_TWO, "script.py", "fail")
    assert (result.returncode, "failed on n2" in result.stderr, login.nodes.strays()) == (1, True, [])


SWEEP = """
import json, sys
from driver import sweep

def reward(sample):
    import scores
    return scores.of(sample)

settings = json.loads(sys.argv[1]) | {"reward.name": reward, "env.PYTHONPATH": "my-lib", "slurm.partition": "main"}
runs = sweep(settings, {"run.seed": [0, 1]}, on="slurm")
again = sweep(settings, {"run.seed": [0, 1]}, on="slurm")
print(json.dumps([[run.status().launch["id"], run.status().state, len(run.metrics())] for run in runs + again]))
"""


@pytest.mark.slow
def test_a_sweep_has_a_job_for_each_run_with_a_scripts_reward_and_a_staged_library(login, qwen):
    (login.folder / "my-lib").mkdir()
    scores = "def of(sample): return {'reward': sample.row, 'staged': '/staged/' in __file__}"
    (login.folder / "my-lib/scores.py").write_text(scores)
    settings = make_task(login.folder, qwen) | {"run.steps": 2, "data.eval": None, "cluster.gpus_per_node": 0}
    output = succeeded(login.run("python", "-c", SWEEP, json.dumps(settings, default=str))).stdout
    first, second, *again = json.loads(output.splitlines()[-1])
    assert (first[1:], second[1:], first[0] != second[0]) == (["finished", 2], ["finished", 2], True)
    assert again == [first, second]
    assert steps_of(settings["run.dir"] / "seed-1")[0]["reward/staged"] == 1
    assert "2 of 2" in output
