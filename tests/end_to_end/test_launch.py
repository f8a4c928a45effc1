import json
import stat

import psutil
import pyarrow.parquet as pq
import pytest
import requests
import yaml

from tests.commands import alive, flags, read_lines, record_of, succeeded, wait_for
from tests.end_to_end.conftest import AWKWARD, SECRETS, TYPED_SECRET, Proxy
from tests.end_to_end.retrace import check_transformers_retraces


def variables_in(log):
    """The environment that an actor reports as it starts."""
    return json.loads(log.read_text().partition("with the variables ")[2].splitlines()[0])


@pytest.fixture(params=["one_rank", "two_ranks"])
def run(request, first_runs):
    return getattr(first_runs, request.param)


def test_transformers_retraces_the_whole_run_from_its_journal(run, qwen):
    check_transformers_retraces(run.dir, qwen)


def test_the_run_folder(run):
    assert sorted(path.name for path in (run.dir / "checkpoints").iterdir()) == [
        "iter_0000004",
        "iter_0000006",
        "latest_checkpointed_iteration.txt",
    ]
    assert record_of(run.dir).items() >= {"format": 5, "state": "finished", "step": 6}.items()
    assert sorted(pq.read_table(run.dir / "rollouts")["row"].to_pylist()) == sorted(list(range(12)) * 4)
    evaluated = [line["step"] for line in read_lines(run.dir / "metrics.jsonl") if "eval/reward" in line]
    assert evaluated == ([0, 4, 6] if "eval.every" in run.settings else [0, 6])
    assert "Dropped 1 of 13 prompts" in run.output
    assert "step 6/6" in (run.dir / "logs/job.log").read_text()


def test_a_finished_run_frees_its_processes(run):
    pids = [json.loads(path.read_text())["pid"] for path in run.dir.glob("live/*.json") if path.stat().st_size]
    assert len(pids) >= 4
    wait_for(lambda: not any(map(alive, pids)), 30)


def test_two_runs_that_start_together_share_one_conversion_and_one_head_on_free_ports(first_runs, regular):
    assert len(first_runs.conversions) == 1
    head = regular.head()
    assert not {head["port"], head["dashboard_port"]} & {6379, 8265}
    assert all(f":{head['dashboard_port']}" in each.output for each in (first_runs.one_rank, first_runs.two_ranks))


def test_calls_inside_the_cluster_bypass_the_proxy(first_runs):
    assert Proxy.requests == []


def test_arguments_and_variables_arrive_unchanged(first_runs, regular):
    run = first_runs.one_rank
    assert yaml.safe_load((run.dir / "config.yaml").read_text())["data"]["prompt_key"] == AWKWARD
    reported = [variables_in(run.dir / f"logs/{name}.log") for name in ("trainer-0", "server-0", "session")]
    for env in (*reported, json.loads((regular.folder / "env.json").read_text())):
        assert (env["ODD"], env["GLOB"], env["NCCL_DEBUG"]) == (AWKWARD, "[1,1,1]", "WARN")
        assert env["HOME"] == regular.env["HOME"]


def test_secrets_reach_the_reward_and_show_nowhere(first_runs, regular):
    secrets = SECRETS | {"JUDGE_API_KEY": TYPED_SECRET}
    assert json.loads((regular.folder / "env.json").read_text()).items() >= secrets.items()

    jobs = succeeded(regular.ray("job", "list")).stdout
    assert "train.py" in jobs
    assert any("actors.engine" in line for line in first_runs.command_lines)
    files = [path for path in first_runs.one_rank.dir.rglob("*") if path.is_file()]
    places = [jobs, first_runs.one_rank.output, *first_runs.command_lines, str(regular.processes()[0].environ())]
    places += [json.dumps(regular.dry_run(*flags(first_runs.one_rank.settings)))]
    places += [path.read_bytes().decode("latin-1") for path in files]
    assert [secret for secret in secrets.values() if any(secret in place for place in places)] == []
    private = [*regular.home.glob("secrets/*"), *regular.home.glob("heads/*/token")]
    assert {stat.S_IMODE(path.stat().st_mode) for path in private} == {0o600}


def test_the_head_listens_on_loopback_and_wants_a_token(first_runs, regular):
    listening = {
        connection.laddr.ip.removeprefix("::ffff:")
        for process in regular.processes()
        if alive(process.pid)
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    }
    assert listening == {"127.0.0.1"}
    with requests.Session() as http:
        http.trust_env = False
        assert http.get(f"http://127.0.0.1:{regular.head()['dashboard_port']}/api/jobs/").status_code == 401


def test_a_finished_run_is_left_alone_and_a_changed_one_needs_resume(first_runs, regular):
    run = first_runs.one_rank
    assert "has finished its 6 steps" in succeeded(regular.tandem("run", *flags(run.settings))).stderr
    changed = regular.tandem("run", *flags(run.settings | {"optimizer.lr": 0.5, "run.steps": 8}))
    assert changed.returncode == 2
    assert all(part in changed.stderr for part in ("optimizer.lr: 0.001 -> 0.5", "--run.tag", "--resume"))
    ignored = regular.tandem("run", *flags(run.settings), "--checkpoint.load", first_runs.two_ranks.dir)
    assert (ignored.returncode, "checkpoint.load starts a new run" in ignored.stderr) == (2, True)
    assert record_of(run.dir)["attempt"] == 1
