"""Sites, batch scripts and staging. None of it needs a service."""

import json
import os
import re
import socket
import subprocess
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from driver.cluster.ray_node import free_ports
from driver.launchers.control_dir import ControlDir
from driver.launchers.job_spec import JobSpec
from driver.launchers.node.rendezvous import NodeRank, RendezvousClient, RendezvousServer
from driver.launchers.slurm import script as slurm_script
from driver.launchers.slurm.launcher import seconds_of
from driver.prepare.scratch import scratch_beside
from driver.staging import packages
from driver.staging.snapshot import Snapshot
from tandem.system.errors import InputError, RunError
from tests import fakes
from tests.commands import ROOT, serving
from tests.driver.launchers.conftest import NASTY
from tests.end_to_end.conftest import SECRETS

RUN = ("run", "--model", "smollm2", "--random_weights", "--on", "slurm", "--dry-run", "--slurm.gpus", 8)


def dry_run(tandem, *more):
    code, output, errors = tandem(*RUN, "--json", *more)
    assert code == 0, errors
    return json.loads(output)


def directives(report):
    return [line.removeprefix("#SBATCH ") for line in report["files"]["job.sbatch"].splitlines() if "#SBATCH" in line]


def test_flags_win_over_variables_and_those_over_the_file(tandem):
    Path("site.yaml").write_text(
        "slurm:\n  partition: a\n  account: lab\n  time: 4:00:00\n  memory: 1G\n  exclusive: no\n"
    )
    os.environ.update(SECRETS, PARTITION="b", MEM="2G", EXCLUDE="n[3-4]", CPUS_PER_TASK="12", MASTER_PORT="29555")
    report = dry_run(
        tandem, "--slurm.memory", "3G", "--cluster.nodes", 4, "--env.X", NASTY, "--slurm.env.NCCL_X", NASTY
    )
    wanted = "--partition=b --account=lab --time=4:00:00 --mem=3G --nodes=4 --gres=gpu:8 --cpus-per-task=12 --requeue"
    assert {*wanted.split(), '--exclude="n[3-4]"', "--signal=B:USR1@600"} <= set(directives(report))
    assert "--exclusive" not in directives(report)
    spec = JobSpec.read(report["files"]["order.json"])
    assert (spec.port, spec.env["NCCL_X"], report["env"]["X"][:8], report["layout"]["num_ranks"]) == (
        29555,
        NASTY,
        "<hidden ",
        16,
    )
    assert "--nodes=9" not in report["files"]["job.sbatch"]
    assert not [value for value in SECRETS.values() if value in json.dumps(report)]
    subprocess.run(["bash", "-n"], input=report["files"]["job.sbatch"], text=True, check=True)
    assert sorted(path.name for path in Path().iterdir()) == ["site.yaml"]


@pytest.mark.parametrize("words", ["--slurm.requeue false", "--eval.only"])
def test_a_job_that_says_so_and_an_evaluation_are_not_requeued(words, tandem):
    assert "--no-requeue" in directives(dry_run(tandem, *words.split()))


def test_no_name_decides_about_requeueing(tandem):
    assert "--requeue" in directives(dry_run(tandem, "--slurm.partition", "debug", "--run.tag", "debug"))


def test_a_container_gets_the_folders_that_the_run_names(tandem, tmp_path):
    script = dry_run(tandem, "--slurm.image", "org/image:1", "--slurm.mounts", "/a:/b")["files"]["job.sbatch"]
    [srun] = [line for line in script.splitlines() if line.startswith("srun")]
    assert "--container-image=org/image:1" in srun
    assert f"{tmp_path}:{tmp_path}," in srun
    assert "/a:/b --container-env=PYTHONPATH python -P -m driver.launchers.node" in srun


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--slurm.partition", "a\nrm -rf x"], "one word"),
        (["--slurm.account", "$USER"], "one word"),
        (["--slurm.log_dir", "a\nb"], "line break"),
        (["--slurm.log_dir", 'a"b'], "quote"),
        (["--run.dir", "a\n#SBATCH -N9"], "line break"),
        (["--slurm.image", "a\nb"], "line break"),
        (["--slurm.options=--comment='a\nb'"], "should look like"),
        (["--slurm.time", "4h"], "4:00:00"),
        (["--slurm.partiton", "a"], "Did you mean slurm.partition?"),
        (["--modal.gpu", "L4"], "is for --on modal"),
        (["--slurm.apt", "git"], "needs a container"),
        (["--slurm.pip=--index-url=x"], "no option"),
        (["--slurm.env.HF_TOKEN", "hunter2"], "can't hold the secret"),
        (["--slurm.code", "https://me:hunter2@localhost/x.git"], "can't hold a login"),
        (["--slurm.code", "/no/such/repo"], "could not be fetched"),
        (["--slurm.folders", "nothing"], "does not exist"),
        (["--site", "none.yaml"], "does not exist"),
        (["--on", "slrum"], "Did you mean slurm?"),
        (["--optimiser.lr", "1"], "optimizer.lr"),
        (["--cluster.gpus_per_node", "16"], "needs 16 GPUs"),
    ],
)
def test_mistakes_are_named(words, said, tandem):
    code, _, errors = tandem(*RUN, *words)
    assert (code, said in errors, "hunter2" in errors) == (2, True, False), errors


@given(st.text())
def test_no_value_adds_a_line_to_a_script(value):
    def lines(text):
        spec = JobSpec("slurm", "name", 1, 1, 1, [value], f"/{text}", "/", {"A": value})
        return slurm_script.batch_script(spec, [f"--comment=x{text}"], ["srun", text], 60, 1).count("\n")

    try:
        assert lines(value) == lines("plain")
    except InputError as error:
        assert repr(value)[1:-1] in str(error) or "can't" in str(error)
    spec = JobSpec("slurm", "name", 1, 1, 1, [value], "/", "/", {"A": value})
    assert (JobSpec.read(spec.text()), "$" in spec.text()) == (spec, False)


def test_times_are_read_as_slurm_reads_them():
    times = ["90", "1:30", "1:02:03", "2-3", "2-3:04", "1-00:00:05"]
    assert list(map(seconds_of, times)) == [5400, 90, 3723, 183600, 183840, 86405]


def test_code_is_copied_what_lies_beside_it_is_linked_and_secrets_stay(tmp_path):
    project = tmp_path / "project"
    for name in ("grade.py", "src/pkg/a.py", "src/pkg/words.txt", "big/table.db", ".env", "env/pyvenv.cfg", "env/x.py"):
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text("before")
    (snapshot := Snapshot(ROOT, shares_disk=True)).add_code(project)
    snapshot.write(staged := tmp_path / (key := snapshot.key()))
    for name in ("grade.py", "src/pkg/a.py", "big/table.db"):
        (project / name).write_text("after!")
    copy = staged / Snapshot.place_of(project)
    found = [(copy / name).read_text() for name in ("grade.py", "src/pkg/a.py", "src/pkg/words.txt", "big/table.db")]
    assert found == ["before", "before", "before", "after!"]
    assert ((copy / ".env").exists(), (copy / "env").is_symlink(), snapshot.key() == key) == (False, True, False)
    assert (staged / "code/train.py").read_text() == (ROOT / "train.py").read_text()


def test_what_an_import_finds_is_staged_and_this_machines_variables_stay(tandem, tmp_path, qwen):
    for name in ("src/lib.py", "elsewhere/linked/__init__.py", "project/grade.py"):
        Path(name).parent.mkdir(parents=True)
        Path(name).touch()
    Path("project/linked").symlink_to(tmp_path / "elsewhere/linked")
    Path("project/loop").symlink_to(tmp_path / "project")
    (snapshot := Snapshot(ROOT, shares_disk=False)).add_code(tmp_path / "project")
    snapshot.write(tmp_path / "staged")
    copy = tmp_path / "staged" / Snapshot.place_of(tmp_path / "project")
    assert ((copy / "linked/__init__.py").exists(), (copy / "loop/grade.py").exists()) == (True, False)
    os.environ.update(PYTHONPATH="src", NCCL_SOCKET_IFNAME="wifi", NCCL_DEBUG="shell")
    words = [
        "--on",
        "modal",
        "--modal.env.NCCL_DEBUG",
        "flag",
        "--env.URL",
        "s3://bucket/a.yaml",
        "--public=URL",
        "--dry-run",
        "--json",
    ]
    env = json.loads(tandem("run", "--model", qwen, *words)[1])["env"]
    assert (env["NCCL_DEBUG"], env["URL"], {"NCCL_SOCKET_IFNAME", "HF_HUB_OFFLINE"} & set(env)) == (
        "flag",
        "s3://bucket/a.yaml",
        set(),
    )
    assert re.fullmatch(f"/tandem/staged/\\w+/files{tmp_path}/src", env["PYTHONPATH"])
    Path("lib").mkdir()
    Path("lib/mine.py").touch()
    found = json.loads(tandem("run", "--model", qwen, *words, "--env.PYTHONPATH=lib:/only/on/the/nodes")[1])
    assert re.fullmatch(f"/tandem/staged/\\w+/files{tmp_path}/lib:/only/on/the/nodes", found["env"]["PYTHONPATH"])
    assert "PYTHONPATH" not in found["config"]["env"]


def test_code_comes_from_a_git_revision_or_a_hub_repo(user):
    (repo := user.folder / "repo").mkdir()
    (repo / "exp.yaml").write_text("model: smollm2\nrandom_weights: true\nreward: {name: 'grade.py:old'}\n")
    (repo / "grade.py").write_text("def old(sample): return 1")
    git = ["git", "-C", repo, "-c", "user.name=t", "-c", "user.email=t@localhost"]
    for words in (
        "init -q",
        "add .",
        "commit -qm one",
        "tag v1",
        "rm -q grade.py",
        "commit -qm two",
        "checkout -q v1 .",
    ):
        subprocess.run([*git, *words.split()], check=True)
    with serving(fakes.hub({"team/code": repo})) as url:
        for source in (f"file://{repo}@v1", "hf://team/code"):
            if source.startswith("hf"):
                subprocess.run(["rm", "-rf", repo / ".git"], check=True)
            words = ["exp.yaml", "--on", "slurm", "--slurm.gpus", 0, "--slurm.code", source]
            config = user.dry_run(*words, HF_ENDPOINT=url, HF_HUB_OFFLINE=None, HF_HOME=user.folder / "hf")["config"]
            assert config["reward"]["name"].startswith(f"{user.home}/staged/")
            assert config["run"]["dir"] == f"{user.folder}/runs/exp"


def test_pip_adds_only_what_is_missing(tandem, tmp_path):
    with zipfile.ZipFile(wheel := tmp_path / "extra-1.0-py3-none-any.whl", "w") as archive:
        archive.writestr("extra.py", "")
        archive.writestr(
            "extra-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: extra\nVersion: 1.0\nRequires-Dist: numpy\n"
        )
        archive.writestr("extra-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr("extra-1.0.dist-info/RECORD", "")
    os.environ["PIP_NO_INDEX"] = "1"
    packages.install_pip([str(wheel)])
    assert {path.name for path in packages.folder_for([str(wheel)]).glob("[!_]*")} == {
        "extra.py",
        "extra-1.0.dist-info",
    }
    with pytest.raises(InputError, match="no-such-thing"):
        packages.install_pip(["no-such-thing"])
    assert len(list(packages.folder_for([]).parent.iterdir())) == 1


def test_what_a_killed_process_half_prepared_is_thrown_away(tmp_path):
    code = "import os, sys, pathlib, driver.prepare.scratch as s\n"
    code += "with s.scratch_beside(pathlib.Path(sys.argv[1])): os._exit(0)"
    with scratch_beside(tmp_path / "a") as live:
        subprocess.run([sys.executable, "-c", code, tmp_path / "b"], check=True, cwd=ROOT)
        assert len(list(tmp_path.iterdir())) == 2
        with scratch_beside(tmp_path / "c") as own:
            assert set(tmp_path.iterdir()) == {live, own}


def test_a_new_spec_is_either_taken_or_refused(tmp_path):
    control, spec = ControlDir(tmp_path), JobSpec("slurm", "name", 1, 1, 1, [], "/", "/", {})
    assert not control.deliver(spec)
    control.open_inbox()
    assert (control.deliver(spec), control.close_inbox(), JobSpec.read(control.spec.read_text())) == (
        True,
        spec,
        spec,
    )
    control.open_inbox()
    assert (control.close_inbox(), control.deliver(spec)) == (None, False)


def test_only_a_node_with_the_key_joins_and_a_silent_one_holds_up_nobody():
    hosts, [port], listening = ["127.0.0.1", "second"], free_ports([0]), threading.Event()
    with ThreadPoolExecutor() as threads:
        gathering = threads.submit(
            (server := RendezvousServer(NodeRank(0, hosts))).gather, port, b"key", 30, listening.set
        )
        listening.wait(10)
        with socket.create_connection(("127.0.0.1", port)):
            with pytest.raises(RunError, match="could not join"):
                RendezvousClient(NodeRank(1, hosts), port, b"other", 0, list)
            client = RendezvousClient(NodeRank(1, hosts), port, b"key", 10, list)
            gathering.result()
    server.broadcast(exit_code=3)
    assert client.receive() == {"exit_code": 3}
    del client
    assert server.exit_codes() == {"second (node 1)": None}
