"""The real client, against a stand-in for the workspace."""

import json
import os
import re
import shutil
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st
from leptonai.api.v2.job_validation import validate_job_name

from driver.launchers.job_spec import job_name
from tests.commands import finish, flags, serving, steps_of
from tests.driver.launchers.conftest import NASTY
from tests.end_to_end.conftest import SECRETS, make_task

SITE = """
slurm:
  partition: unused
lepton:
  image: example/tandem:1
  shape: gpu.8xh100-sxm
  node_group: big
  mounts: ["/team:MOUNT:node-nfs:shared"]
"""


class Workspace(BaseHTTPRequestHandler):
    def do_GET(self):
        path, state = urlsplit(self.path).path, self.server_state
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length") or 0)) or "null")
        state["requests"].append((self.command, path, body))
        if self.command == "PATCH":
            state["state"] = "Stopped"
        answers = {
            "/dedicated-node-groups": [{"metadata": {"id": "big-x7", "name": "big"}, "spec": {}, "status": {}}],
            "/usersecrets": [{"name": "HF_TOKEN"}, {"name": "team-judge"}],
            "/jobs": {"metadata": {"id": "job-1"}},
            "/jobs/job-1": {"metadata": {"id": "job-1"}, "status": {"state": state["state"]}},
            "/jobs/job-1/replicas": [{"id": name, "metadata": {"id": name}} for name in ("job-1-1-a8", "job-1-0-x9")],
            "/jobs/job-1/replicas/job-1-0-x9/log": "step 1/9 \nstep 2/9 \n",
        }
        answer = answers.get(path)
        content = (answer if isinstance(answer, str) else json.dumps(answer)).encode()
        self.send_response(state["status"] if answer else 404)
        self.send_header("Content-Length", len(content))
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_PATCH = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def lepton(tandem, tmp_path):
    state = {"requests": [], "state": "Queueing", "status": 200}
    Path("site.yaml").write_text(SITE.replace("MOUNT", str(tmp_path / "mnt")))
    with serving(type("Handler", (Workspace,), {"server_state": state})) as url:
        os.environ.update(SECRETS, LEPTON_WORKSPACE_ID="w", LEPTON_WORKSPACE_TOKEN="t-51", LEPTON_WORKSPACE_URL=url)
        yield state


def submitted(lepton):
    return [body for method, path, body in lepton["requests"] if (method, path) == ("POST", "/jobs")][-1]


def test_every_setting_is_in_the_request_and_no_secret(lepton, tandem, qwen, tmp_path):
    site = {"priority": 7, "can_preempt": True, "can_be_preempted": True, "visibility": "private", "retries": 5}
    site |= {
        "shared_memory_mib": 4096,
        "secrets": "JUDGE_KEY=team-judge",
        "pull_secrets": "registry",
        "group": "Team A",
    }
    words = [*flags({f"lepton.{key}": value for key, value in site.items()}), "--cluster.nodes", 2, "--env.X", NASTY]
    command = ["run", "--model", "smollm2", "--random_weights", "--on", "lepton", *words]
    assert "name it in the setting `public`" in tandem(*command, "--detach")[2]
    code, _, errors = tandem(*(command := [*command, "--public", "X"]), "--detach")
    assert code == 0, errors
    job = submitted(lepton)
    spec, name = job["spec"], job["metadata"]["id"]
    assert re.fullmatch(r"n2-team-a-smollm2-[0-9a-f]{6}", name)
    assert job["metadata"] == {"id": name, "name": name, "visibility": "private"}
    container = spec.pop("container")
    assert container["image"] == "example/tandem:1"
    assert f"--env={json.dumps({'X': NASTY})}" in json.loads(container["command"][3])["arguments"]
    assert "$" not in "".join(container["command"])
    assert spec == {
        "resource_shape": "gpu.8xh100-sxm",
        "affinity": {"allowed_dedicated_node_groups": ["big-x7"]},
        "shared_memory_size": 4096,
        "completions": 2,
        "parallelism": 2,
        "intra_job_communication": True,
        "max_failure_retry": 0,
        "max_job_failure_retry": 5,
        "envs": [
            {"name": "JUDGE_KEY", "value_from": {"secret_name_ref": "team-judge"}},
            {"name": "HF_TOKEN", "value_from": {"secret_name_ref": "HF_TOKEN"}},
        ],
        "mounts": [{"path": "/team", "mount_path": str(tmp_path / "mnt"), "from": "node-nfs:shared"}],
        "image_pull_secrets": ["registry"],
        "queue_config": {"priority_class": "high-7000", "can_preempt": True, "can_be_preempted": True},
        "log": {"enable_collection": True},
        "ttl_seconds_after_finished": 604800,
    }
    assert "won't have WANDB_API_KEY" in errors
    assert not [value for value in [*SECRETS.values(), "t-51"] if value in json.dumps(lepton["requests"]) + errors]

    assert "already" in tandem(*command)[2]
    assert json.loads(tandem("status", "runs/smollm2", "--json")[1])["launch"]["state"] == "queueing"
    lepton["state"] = "Running"
    assert json.loads(tandem("status", "runs/smollm2", "--json")[1]).items() >= {"state": "running", "step": 2}.items()
    assert tandem("logs", "runs/smollm2")[1] == "step 1/9 \nstep 2/9 \n"
    assert "The run is stopped" in tandem("stop", "runs/smollm2")[1]
    assert ("PATCH", "/jobs/job-1", {"spec": {"stopped": True}}) in lepton["requests"]


def test_secrets_go_to_the_store_only_when_asked(lepton, tandem):
    lepton["state"] = "Completed"
    assert tandem("run", "--model", "smollm2", "--random_weights", "--on", "lepton", "--lepton.upload_secrets")[0] == 0
    stored = [body for method, path, body in lepton["requests"] if (method, path) == ("POST", "/usersecrets")]
    assert stored == [[{"name": "WANDB_API_KEY", "value": SECRETS["WANDB_API_KEY"], "visibility": "private"}]]
    assert {each["name"] for each in submitted(lepton)["spec"]["envs"]} == set(SECRETS)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("--lepton.node_group bog", "Did you mean big?"),
        ("--lepton.secrets nothing", "store has no nothing"),
        ("--lepton.mounts /a:/usr:node-nfs:x", "reserved"),
        ("--lepton.mounts /a", "FROM_PATH:MOUNT_PATH:VOLUME"),
        ("--lepton.storage /scratch", "in no mount"),
        ("--lepton.image null", "needs lepton.image"),
        ("--lepton.folders noise", "a Lepton job carries"),
    ],
)
def test_mistakes_are_named_before_a_job_exists(arguments, said, lepton, tandem):
    Path("noise").write_bytes(os.urandom(700_000))
    code, _, errors = tandem("run", "--model", "smollm2", "--random_weights", "--on", "lepton", *arguments.split())
    assert (code, said in errors) == (2, True), errors
    assert not [each for each in lepton["requests"] if each[0] != "GET"]


def test_a_workspace_that_fails_is_an_error_of_one_line(lepton, tandem):
    lepton["status"] = 503
    code, _, errors = tandem("run", "--model", "smollm2", "--random_weights", "--on", "lepton")
    assert (code, errors.startswith("error: Lepton did not take the job"), errors.count("\n")) == (1, True, 1)


@given(st.integers(1, 9999), st.text(), st.text(), st.text(min_size=1))
def test_any_name_is_valid_and_long_ones_differ(nodes, group, name, more):
    validate_job_name(job_name(nodes, group, name, "abc123", 36))
    long = name + "x" * 40
    assert job_name(nodes, group, long, "abc123", 36) != job_name(nodes, group, long + more, "abc123", 36)


@pytest.mark.slow
def test_the_requests_command_finishes_a_run_on_two_workers(lepton, tandem, visitor, qwen, tmp_path):
    model = shutil.copytree(qwen, tmp_path / "mnt/model")
    settings = make_task(tmp_path, model) | {"trainer.dp": 2, "run.steps": 2, "cluster.gpus_per_node": 0}
    settings |= {"env.NASTY": NASTY, "env.REPORT_TO": tmp_path / "env.json", "cluster.nodes": 2}
    code, _, errors = tandem("run", *flags(settings), "--public", "NASTY,REPORT_TO", "--on", "lepton", "--detach")
    assert code == 0, errors
    shutil.rmtree(tmp_path / "task")  # The nodes have only the request, and the mount.

    command = submitted(lepton)["spec"]["container"]["command"]
    env = {"LEPTON_JOB_NAME": "job", "LEPTON_SUBDOMAIN": "pods", "LEPTON_JOB_TOTAL_WORKERS": 2, "TANDEM_HOME": None}
    workers = [visitor.start(*[visitor.on_n2] * n, *command, **env, LEPTON_JOB_WORKER_INDEX=n) for n in (0, 1)]
    results = list(map(finish, workers))
    assert [each.returncode for each in results] == [0, 0], results[0].stderr
    assert [line["logprob_gap"] < 1e-4 for line in steps_of(next(tmp_path.glob("mnt/tandem/runs/*/run-*")))] == [
        True,
        True,
    ]
    seen = json.loads((tmp_path / "env.json").read_text())
    assert (seen["NASTY"], seen["PYTHONPATH"].startswith(f"{tmp_path}/mnt/tandem/home/staged/")) == (NASTY, True)
    assert visitor.nodes.strays() == []
