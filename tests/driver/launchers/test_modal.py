import getpass
import json
import re
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import create_autospec

import modal
import pytest
import transformers

from driver.launchers.base import LaunchRecord
from driver.launchers.modal.launcher import ModalLauncher
from tandem.run import checkpoints
from tests.commands import ROOT, finish, flags, steps_of
from tests.driver.launchers.conftest import NASTY, secrets_in
from tests.end_to_end.conftest import SECRETS, make_task


def dry_run(tandem, model, *more):
    code, output, errors = tandem("run", "--model", model, "--on", "modal", "--dry-run", "--json", *more)
    assert code == 0, errors
    return json.loads(output)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("--modal.gpu NOPE:99", "no GPU NOPE"),
        ("--modal.gpu H100:0", "should look like"),
        ("--modal.gpu A10:8", "at most 4"),
        ("--modal.gpu A100:9", "at most 8"),
        ("--cluster.hardware GB200", "no GPU GB200"),
        ("--modal.gpu H100:4 --cluster.nodes 2", "all of its GPUs"),
        ("--cluster.gpus_per_node 0 --cluster.nodes 2", "all of its GPUs"),
        ("--cluster.nodes 33", "at most 32"),
        ("--modal.hours 24.5", "modal.hours"),
        ("--modal.hours 0.0001", "modal.hours"),
        ("--cluster.nodes 2 --rollout.sync disk", "can't be disk"),
        ("--modal.gpu L4:1 --cluster.gpus_per_node 2", "needs 2 GPUs"),
        ("--checkpoint.load /elsewhere", "Modal's storage"),
    ],
)
def test_what_modal_would_refuse_is_refused_here(arguments, said, tandem, qwen):
    code, _, errors = tandem("run", "--model", qwen, "--on", "modal", "--dry-run", *arguments.split())
    assert (code, said in errors) == (2, True), errors


def test_one_gpu_needs_no_cluster_and_leaves_before_its_time(tandem, qwen):
    report = dry_run(tandem, qwen, "--modal.gpu", "l4", "--modal.hours", 2, "--modal.pip", "sympy 'a[b]>=1'")
    app, spec = (json.loads(report["files"][name]) for name in ("app.json", "order.json"))
    assert (app["function"]["gpu"], app["function"]["timeout"], app["cluster"]) == ("L4:1", 7200, None)
    assert (spec["seconds"], app["image"]["pip"][1], report["layout"]["colocated"]) == (
        6300,
        ["sympy", "a[b]>=1"],
        True,
    )
    assert report["config"]["run"]["dir"] == f"/tandem/runs/{getpass.getuser()}/{qwen.name}"


def test_the_sdk_builds_the_app_offline(tandem, qwen, monkeypatch):
    built = []

    def build_only(self, *given):
        built.extend([*self.build(*given), self.files(*given)])
        return LaunchRecord("modal", "fc-1", "name", "1", None)

    monkeypatch.setattr(ModalLauncher, "submit", build_only)
    Path(".env").write_text("".join(f"{name}={value}\n" for name, value in SECRETS.items()) + "MODAL_TOKEN_ID=mine")
    words = ["--cluster.nodes", 4, "--modal.gpu", "H200", "--modal.secrets", "judge", "--modal.apt", "graphviz"]
    code, _, errors = tandem("run", "--model", qwen, "--on", "modal", "--detach", *words)
    assert code == 0, errors
    app, function, files = built
    info = function.info()
    assert (info.cluster_info.size, info.cluster_info.rdma, info.timeout, info.max_retries) == (4, True, 86400, 10)
    assert "H200" in repr(info.gpus)
    assert sorted(map(str, info.volumes)) == [f"/tandem/{name}" for name in ("checkpoints", "data", "models", "runs")]
    assert re.fullmatch(r"n4-tandem-qwen\d*-[0-9a-f]{6}", app.name)
    assert json.loads(files["app.json"])["secret_variables"] == sorted(SECRETS)
    assert not [value for value in SECRETS.values() if value in errors + json.dumps(files)]
    assert secrets_in(Path("home")) == []


def test_status_logs_and_stop_ask_modal(tandem, monkeypatch):
    call, board = create_autospec(modal.FunctionCall, instance=True), {}
    handle = SimpleNamespace(get=board.get, put=board.__setitem__)
    monkeypatch.setattr(modal.FunctionCall, "from_id", {"fc-1": call}.get)
    monkeypatch.setattr(modal.Dict, "from_name", lambda *_, **__: handle)
    LaunchRecord("modal", "fc-1", "job", "1", "/tandem/runs/run").save(Path("run").absolute())

    def outcome(timeout):
        if "job/stop" not in board:
            raise TimeoutError
        return 130

    call.get, call.logs = outcome, SimpleNamespace(tail=lambda entries: [SimpleNamespace(message="step 7/9 \x1b[2J\n")])
    assert json.loads(tandem("status", "run", "--json")[1])["state"] == "starting"
    board["job"] = {"state": "running", "step": 7, "checkpoint_step": 6, "on_cluster": True}
    assert json.loads(tandem("status", "run", "--json")[1]).items() >= {"state": "running", "step": 7}.items()
    assert tandem("logs", "run")[1] == "step 7/9 \\x1b[2J\n"
    assert "The run is stopped, with a checkpoint at step 6" in tandem("stop", "run")[1]


def test_the_image_has_every_dependency():
    def names(requirements):
        return {re.match(r"[\w-]+", each)[0] for each in requirements}

    needed = names(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    pins = re.findall(r"(?m)^[^#\s]+", (ROOT / "image/requirements.txt").read_text())
    assert needed - names(pins) == {"torch", "transformers", "tokenizers", "triton"}  # SGLang's to choose
    tested = (ROOT / "constraints.txt").read_text().split()
    assert [pin for pin in pins if "==" in pin and re.sub(r"\[.*\]", "", pin) not in tested] == ["sglang==1.0.1"]


def attempt(visitor, size, settings):
    container = [sys.executable, Path(__file__).with_name("modal_container.py")]
    words = [size, visitor.folder, "run", *flags(settings), "--modal.gpu=H100:8", "--cluster.gpus_per_node=0"]
    nodes = [
        visitor.start(*[visitor.on_n2] * rank, "unshare", "--mount", *container, rank, *words) for rank in range(size)
    ]
    return list(map(finish, nodes))


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 2])
def test_the_function_runs_to_the_end_and_a_retry_resumes(size, visitor, qwen):
    settings = make_task(visitor.folder, qwen) | {"trainer.dp": size, "env.NASTY": NASTY, "data.eval": "null"}
    settings |= {"env.REPORT_TO": visitor.folder / "env.json", "run.steps": 100_000, "checkpoint.every": 20}
    settings["run.dir"] = visitor.folder / "tandem/runs/run"
    run, saved = (visitor.folder / "stored" / name / "run" for name in ("runs", "checkpoints"))

    first, *others = attempt(visitor, size, settings | {"modal.hours": (40 + 40 * size) / 3600})
    assert "The run is unfinished" in first.stderr, first.stderr
    assert [each.returncode for each in others] == [75] * (size - 1)
    step = checkpoints.latest_step(saved)
    assert step == steps_of(run)[-1]["step"] > 0
    assert checkpoints.damage(checkpoints.path_of(saved, step)) is None
    assert len(list(checkpoints.path_of(saved, step).glob("*.distcp"))) == size

    results = attempt(visitor, size, settings | {"run.steps": step + 2})
    assert [each.returncode for each in results] == [0] * size, results[0].stderr
    assert f"Resuming after step {step}," in results[0].stderr
    assert all(line["logprob_gap"] < 1e-4 for line in steps_of(run))
    transformers.AutoModelForCausalLM.from_pretrained(run / "hf")
    assert json.loads((visitor.folder / "board.json").read_text())["state"] == "finished"
    assert json.loads((visitor.folder / "env.json").read_text()).items() >= (SECRETS | {"NASTY": NASTY}).items()
    assert (secrets_in(visitor.folder), visitor.nodes.strays()) == ([visitor.folder / "env.json"], [])
