"""Whole runs of a tiny model. Most share one home, and so one Ray head."""

import socket
import uuid
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import psutil
import pytest

from tests import fakes
from tests.commands import User, finish, flags, serving, succeeded, write_lines
from tests.end_to_end.drill import Drill

REWARD = """
import json, os, time
from pathlib import Path

HERE = Path(__file__).parent

def even(sample):
    if os.environ.get("REPORT_TO"):
        Path(os.environ["REPORT_TO"]).write_text(json.dumps(dict(os.environ)))
    # A file named hold-N keeps the run from scoring group N, for as long as it exists.
    while (HERE / f"hold-{sample.group}").exists() and sample.metadata["split"] == "train":
        (HERE / f"reached-{sample.group}").touch()
        time.sleep(0.05)
    return float((sample.response_tokens % 2 == 0).mean())

def broken(sample):
    return {}["no such key"]
"""

AWKWARD = 'it\'s $HOME ${NOPE} "x" [1,1,1]'
SECRETS = {"WANDB_API_KEY": "made-up-wandb-4f1c", "HF_TOKEN": "hf_madeup9d2e"}
TYPED_SECRET = "made-up-judge-77aa"


def make_task(folder, model, name="task"):
    """Returns the settings of a short run."""
    task = folder / name
    task.mkdir()
    (task / "reward.py").write_text(REWARD)
    for split, size in (("train", 12), ("eval", 5)):
        rows = [{AWKWARD: f"Say {split} {'number ' * (n % 3)}{n}", "label": n, "split": split} for n in range(size)]
        write_lines(task / f"{split}.jsonl", [*rows, {AWKWARD: "long " * 60, "label": 0, "split": split}])
    return {
        "model": model,
        "run.dir": task / "run",
        "run.steps": 6,
        "run.deterministic": True,
        "data.train": task / "train.jsonl",
        "data.eval": task / "eval.jsonl",
        "data.prompt_key": AWKWARD,
        "reward.name": f"{task}/reward.py:even",
        "rollout.prompts": 2,
        "rollout.samples": 4,
        "rollout.max_tokens": 10,
        "rollout.temperature": 0.7,
        "rollout.bucket_mib": 0.1,  # so that a sync has a middle
        "optimizer.lr": 1e-3,
        "checkpoint.every": 2,
    }


class Proxy(BaseHTTPRequestHandler):
    requests = []  # noqa: RUF012

    def do_GET(self):
        self.requests.append(self.path)
        self.send_error(503)

    do_POST = do_CONNECT = do_GET


@dataclass
class Run:
    settings: dict
    output: str

    @property
    def dir(self) -> Path:
        return self.settings["run.dir"]


@dataclass
class FirstRuns:
    one_rank: Run
    two_ranks: Run
    command_lines: set
    conversions: list


@pytest.fixture(scope="session")
def regular(tmp_path_factory):
    """A user behind a broken proxy, on a machine whose usual ports are taken."""
    with ExitStack() as stack:
        for port in (6379, 8265, 10001, 44217, 44227, 52365):
            with suppress(OSError):
                stack.enter_context(socket.create_server(("127.0.0.1", port)))
        proxy = stack.enter_context(serving(Proxy))
        proxies = dict.fromkeys(("HTTP_PROXY", "http_proxy", "HTTPS_PROXY"), proxy)
        user = User(tmp_path_factory.mktemp("regular"), **proxies, **SECRETS, no_proxy=None, NO_PROXY=None)
        (user.folder / "1").touch()
        yield user
        user.tandem("down")


@pytest.fixture(scope="session")
def first_runs(regular, qwen):
    """Two runs that start together in an empty home, so that both want the conversion and the head."""
    one = make_task(regular.folder, qwen, "one") | {"env.ODD": AWKWARD, "env.GLOB": "[1,1,1]", "public": "ODD,GLOB"}
    one |= {"extra-env-vars": f"REPORT_TO={regular.folder}/env.json JUDGE_API_KEY={TYPED_SECRET} NCCL_DEBUG=WARN"}
    two = make_task(regular.folder, qwen, "two") | {"trainer.dp": 2, "rollout.servers": 2, "eval.every": 4}
    two |= {"run.dir": regular.folder / f"two/{AWKWARD}", "run.deterministic": False, "trainer.token_budget": 100}
    drivers = [regular.start("python", "-m", "driver.execute", *flags(settings)) for settings in (one, two)]

    command_lines = set()
    while any(driver.poll() is None for driver in drivers):
        with suppress(psutil.Error, ValueError):
            command_lines |= {" ".join(process.cmdline()) for process in regular.processes()}
        with suppress(Exception):
            next(driver for driver in drivers if driver.poll() is None).wait(1)
    outputs = [succeeded(finish(driver)) for driver in drivers]
    runs = [Run(settings, done.stdout + done.stderr) for settings, done in zip((one, two), outputs, strict=True)]
    return FirstRuns(*runs, command_lines, [path for path in (regular.home / "converted").iterdir() if path.is_dir()])


@pytest.fixture(scope="session")
def unbroken(first_runs):
    """The folder of a run with `make_task`'s settings that nothing disturbed."""
    return first_runs.one_rank.dir


@pytest.fixture
def make_drill(regular, qwen, request):
    if any("first_runs" in item.fixturenames for item in request.session.items):
        request.getfixturevalue("first_runs")  # They must find the home empty.
    drills = []

    def make(user=regular):
        drills.append(Drill(user, make_task(user.folder, qwen, f"drill-{uuid.uuid4().hex[:6]}")))
        return drills[-1]

    yield make
    for each in drills:
        each.clean_up()


@pytest.fixture
def drill(make_drill):
    return make_drill()


@pytest.fixture
def lone_drill(user, make_drill):
    """A drill on a separate Ray head, which it may kill."""
    return make_drill(user)


@pytest.fixture
def posts(drill):
    """What the drill's webhook has been sent."""
    with serving(hook := fakes.webhook()) as url:
        drill.settings["run.webhook"] = f"{url}/made-up-hook"
        yield hook.posts
