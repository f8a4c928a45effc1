"""A head that the driver didn't start, and heads that come and go."""

import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import ExitStack, suppress

import psutil
import pytest
import yaml

from tests import fakes
from tests.commands import BIN, ROOT, User, alive, finish, flags, steps_of, succeeded, wait_for
from tests.end_to_end.conftest import make_task
from tests.end_to_end.test_launch import variables_in


@pytest.fixture(scope="module")
def visitor(tmp_path_factory):
    """A user with an empty home, and the token of someone else's quiet head that declares 2 GPUs and 1 CPU."""
    owner, temp_dir = tmp_path_factory.mktemp("owner"), tempfile.mkdtemp(dir="/tmp")
    (owner / "ray_bootstrap_config.yaml").write_text("{}")
    (owner / "token").write_text(secrets.token_hex(16))
    with ExitStack() as held:
        ports = [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(4)]
    access = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN_PATH": owner / "token", "RAY_USAGE_STATS_ENABLED": 0}
    user = User(tmp_path_factory.mktemp("visitor"), **access, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0)
    quiet = {"HOME": str(owner), "RAY_TMPDIR": temp_dir, "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/"}
    options = {"node-ip-address": "127.0.0.1", "dashboard-host": "127.0.0.1", "resources": '{"TPU": 0}'}
    names = ("port", "dashboard-port", "dashboard-agent-listen-port", "ray-client-server-port")
    options |= dict(zip(names, ports, strict=True)) | {"num-gpus": 2, "num-cpus": 1}
    env = user.env | quiet | {"RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "0"}
    del env["CUDA_VISIBLE_DEVICES"]
    with (owner / "log").open("wb") as log:
        command = ["ray", "start", "--head", "--block", "--disable-usage-stats", *flags(options)]
        head = psutil.Popen(command, env=env, cwd=owner, stdout=log, stderr=subprocess.STDOUT, start_new_session=True)
    try:
        wait_for(lambda: socket.socket().connect_ex(("127.0.0.1", ports[2])) == 0)
        user.address, user.dashboard = f"127.0.0.1:{ports[0]}", f"http://127.0.0.1:{ports[1]}"
        yield user
    finally:
        for process in [head, *head.children(recursive=True)]:
            with suppress(psutil.Error):
                process.kill()
        head.wait()
        shutil.rmtree(temp_dir, ignore_errors=True)


def submit(visitor, settings, *options):
    job = ["python", ROOT / "train.py", *flags(settings | {"cluster.gpus_per_node": 0})]
    return visitor.run("ray", "job", "submit", "--address", visitor.dashboard, *options, "--", *job)


@pytest.mark.slow
def test_a_plain_submit_checks_converts_and_gives_actors_the_drivers_environment(visitor, first_runs, regular, qwen):
    settings = make_task(visitor.folder, qwen, "plain")
    assert not visitor.home.exists()
    assert "Converting the model" in succeeded(submit(visitor, settings)).stdout

    driven, final = first_runs.two_ranks.dir, "hf/model.safetensors"
    assert (settings["run.dir"] / final).read_bytes() == (first_runs.one_rank.dir / final).read_bytes()
    for name in ("trainer-0", "server-0", "session"):
        expected = variables_in(driven / f"logs/{name}.log")
        del expected["HOME"]  # Only a head of ours needs it given back.
        assert variables_in(settings["run.dir"] / f"logs/{name}.log") == expected


@pytest.mark.slow
def test_the_ci_example_trains_the_checkout_and_fails_with_its_job(visitor, qwen):
    script = yaml.safe_load((ROOT / "examples/train-from-ci.yml").read_text())["jobs"]["train"]["steps"][-1]["run"]
    settings = make_task(visitor.folder, qwen, "ci") | {"run.steps": 1, "cluster.gpus_per_node": 0}
    checkout = shutil.copytree(ROOT, visitor.folder / "checkout", ignore=shutil.ignore_patterns(".*", "runs"))
    (checkout / "ci.yaml").write_text(json.dumps(settings, default=str))
    env = {"RAY_ADDRESS": visitor.dashboard, "RUN_DIR": settings["run.dir"]}
    for experiment, code in (("none.yaml", 1), ("ci.yaml", 0)):
        result = visitor.run("bash", "-ec", f"cd checkout\n{script}", EXPERIMENT=experiment, **env)
        assert result.returncode == code, result.stdout
    assert "working_dir_files" in variables_in(settings["run.dir"] / "logs/trainer-0.log")["PYTHONPATH"]


@pytest.mark.slow
def test_a_run_dir_in_rays_working_directory_is_refused(visitor, qwen, tmp_path):
    (tmp_path / "notes.txt").touch()
    result = submit(visitor, {"model": qwen}, "--working-dir", tmp_path)
    assert result.returncode != 0
    assert "inside Ray's temporary working directory" in result.stdout


@pytest.mark.slow
def test_the_size_of_that_cluster_is_checked_before_anything_is_submitted(visitor, qwen):
    command = ("run", "--model", qwen, "--cluster.address", visitor.dashboard, "--rollout.engine=embedded")
    for extra, message in ((["--cluster.gpus_per_node=4"], "needs 4 GPUs"), ([], "needs 2 CPUs")):
        result = visitor.tandem(*command, *extra)
        assert (result.returncode, message in result.stderr, "Submitted" in result.stderr) == (2, True, False)
    waiting = visitor.tandem(
        *command,
        "--cluster.autoscale=true",
        "--cluster.wait_minutes=0.02",
        "--trainer.dp=4",
        "--cluster.gpus_per_node=5",
    )
    assert (waiting.returncode, "There is no room for 5 CPU and 5 GPU" in waiting.stderr) == (1, True)


@pytest.mark.slow
def test_the_driver_uses_that_cluster_and_starts_no_head(visitor, llama):
    settings = make_task(visitor.folder, llama, "driven") | {"cluster.gpus_per_node": 0, "run.steps": 2}
    settings["cluster.python"] = BIN / "python"
    succeeded(visitor.tandem("run", *flags(settings), RAY_ADDRESS=visitor.address))
    assert [line["logprob_gap"] < 1e-4 for line in steps_of(settings["run.dir"])] == [True, True]
    assert not (visitor.home / "heads").exists()
    assert "127.0.0.1: 1 CPU, 2 x" in succeeded(visitor.tandem("doctor", RAY_ADDRESS=visitor.dashboard)).stdout


RESERVE = """
import sys, time
from pathlib import Path
from types import SimpleNamespace as Some
import ray
from actors.cluster.placement import groups_named, remove_group
from actors.cluster.reservation import reserve
from tandem.config.schema import ClusterConfig

ray.init(sys.argv[1], namespace="test")
layout = Some(device="cuda", resources=lambda size: {"GPU": size}, trainer_bundles=[1], server_bundles=[1])
vars(layout).update(colocated=False, started_servers={0: 1}, parts=lambda size: [size])
config = Some(cluster=ClusterConfig(wait_minutes=1))
plan = Some(layout=layout, folder=Some(key=sys.argv[2]), config=config, one_node=True)
create = ray.util.placement_group

def in_step_with_the_other(*arguments, **options):
    group = create(*arguments, **options)
    Path(f"{sys.argv[2]}.half").touch()
    while len(list(Path().glob("*.half"))) < 2:
        time.sleep(0.05)
    return group

ray.util.placement_group = in_step_with_the_other
reserve(plan, lambda: None)
for name in groups_named(sys.argv[2]):
    remove_group(name)
"""


@pytest.mark.slow
def test_two_runs_that_each_hold_half_of_the_gpus_both_get_their_turn(visitor):
    for process in [visitor.start("python", "-c", RESERVE, visitor.address, name) for name in "ab"]:
        succeeded(finish(process))


def ensure_head(user):
    succeeded(user.run("python", "-c", "from driver.cluster import head; head.ensure()"))
    return user.head()


@pytest.mark.slow
def test_a_killed_head_is_replaced_and_down_ends_only_this_homes_processes(user, first_runs, regular, qwen):
    old, old_processes = ensure_head(user), user.processes()
    assert ensure_head(user) == old
    with_gpus = {
        "PATH": f"{fakes.nvidia_smi(user.folder / 'bin', 'H100', 2)}:{user.env['PATH']}",
        "CUDA_VISIBLE_DEVICES": 1,
    }
    assert (
        "this shell has 1"
        in user.tandem(
            "run",
            "--model",
            qwen,
            "--cluster.gpus_per_node=0",
            "--checkpoint.load",
            first_runs.one_rank.dir,
            **with_gpus,
        ).stderr
    )
    os.kill(old["pid"], signal.SIGKILL)

    settings = make_task(user.folder, qwen) | {"checkpoint.load": first_runs.one_rank.dir}
    (user.folder / "task/hold-0").touch()
    succeeded(user.tandem("run", "--detach", *flags(settings)))
    assert user.head()["pid"] != old["pid"]
    wait_for((user.folder / "task/reached-0").exists)
    processes, others = user.processes(), regular.head()
    assert any("actors.engine" in process.cmdline() for process in processes if alive(process.pid))

    succeeded(user.tandem("down"))
    assert [process for process in processes + old_processes if alive(process.pid)] == []
    assert regular.head() == others
    succeeded(regular.ray("status"))


def test_a_recorded_pid_that_is_now_someone_elses_is_left_alone(user):
    bystander = psutil.Popen(["sleep", "600"])
    record = {"pid": bystander.pid, "started": 1.0, "host": "127.0.0.1", "port": 1, "dashboard_port": 1}
    (folder := user.home / "heads" / socket.gethostname()).mkdir(parents=True)
    (folder / "head.json").write_text(json.dumps(record | {"temp_dir": str(user.folder / "gone")}))
    try:
        assert "No Ray head" in succeeded(user.tandem("down")).stdout
        assert bystander.poll() is None
    finally:
        bystander.kill()


@pytest.mark.slow
def test_a_script_starts_and_follows_a_run_there(visitor, qwen):
    settings = make_task(visitor.folder, qwen, "from-python") | {"run.steps": 2, "cluster.gpus_per_node": 0}
    script = "import driver, json, sys; print(driver.start(json.loads(sys.argv[1])).follow().state)"
    given = json.dumps(settings | {"cluster.address": visitor.dashboard}, default=str)
    assert succeeded(visitor.run("python", "-c", script, given)).stdout.endswith("finished\n")
