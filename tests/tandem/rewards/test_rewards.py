import asyncio
import json
import os
from http.server import BaseHTTPRequestHandler

import pytest

from tandem.batch.statistics import summarize
from tandem.config.schema import RewardConfig
from tandem.plugins import UserCode
from tandem.rewards.pool import RewardPool, Worker, check_plugins
from tandem.rewards.worker import RewardSetup
from tandem.system.errors import InputError
from tests.commands import alive, serving, wait_for
from tests.tiny import sample

DAEMON = "from subprocess import *\ndef start(_): return int(getoutput('setsid sleep 600 >/dev/null 2>&1 & echo $!'))"
REWARDS = """
import asyncio, os, time

def moody(sample):
    print("noise on standard output")
    match sample.response:
        case "raise": return 1 / 0
        case "hang": os.fork(), time.sleep(600)
        case "crash": os._exit(1)
        case "nan": return float("nan")
        case "none": return None
    return len(sample.response_tokens) + sample.label + sample.metadata["bonus"]

met = asyncio.Barrier(2)

async def later(sample):
    match sample.response:
        case "meet": await met.wait()
        case "wait": await asyncio.sleep(600)
        case "crash": os._exit(1)
    return sample.finish_reason == "stop"

def shortest(samples):
    least = min(len(each.response) for each in samples)
    return [None if each.response == "unsure" else len(each.response) == least for each in samples]

def too_few(samples):
    return [1]

def in_parts(sample):
    return {"reward": asyncio.run(asyncio.sleep(0, 2)), "length": len(sample.response), "note": "no number"}

def two(response, label): ...
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "mine.py").write_text(REWARDS)
    return tmp_path / "mine.py"


def setup_of(**settings):
    reward = RewardConfig(**settings)
    return RewardSetup([reward.name, *reward.add], reward)


def scored(folder, *groups, code=None, **settings):
    async def score_all():
        pool, results = RewardPool(setup_of(workers=1, **settings), code or UserCode(folder)), []
        await pool.start()
        for texts in groups:
            group = [sample(response=[1, 2], text=text, label=10, metadata={"bonus": 0.5}) for text in texts]
            results += await pool.score(group)
        await pool.close()
        return results

    return asyncio.run(score_all())


def scores(*arguments, **settings):
    return [failure if each.reward is None else each.reward for each, failure in scored(*arguments, **settings)]


def test_a_failure_costs_one_sample_and_says_why(file):
    texts = ["raise", "hang", "crash", "nan", "none", "fine"]
    raised, hung, crashed, nan, none, fine = scores(file.parent, texts, name=f"{file}:moody", timeout_seconds=1)
    assert f'{file}", line 7' in raised
    assert "ZeroDivisionError" in raised
    assert ("no answer in 1 seconds" in hung, "died" in crashed, "nan" in nan, "None" in none) == (True,) * 4
    assert fine == 12.5


def test_an_async_function_scores_a_group_at_once_and_fails_by_the_sample(file):
    found = scores(file.parent, ["meet", "wait", "meet"], ["crash", "fine"], name="mine:later", timeout_seconds=1)
    assert found == [1, "It gave no answer in 1 seconds.", 1, "Its process died.", 1]


@pytest.mark.parametrize("source", ["{file}", "mine"])
def test_a_job_keeps_the_code_that_it_checked(source, file):
    name = f"{source.format(file=file)}:moody"
    code = check_plugins(setup_of(name=name), [], UserCode(file.parent), os.environ)[1]
    file.write_text("half saved (")
    assert scores(file.parent, ["crash", "fine"], name=name, code=code) == ["Its process died.", 12.5]


def test_two_functions_of_one_name_are_logged_apart(file):
    file.with_name("other.py").write_text("def in_parts(sample): return 7")
    [(found, _)] = scored(file.parent, ["a"], name=f"{file}:in_parts", add={"other:in_parts": 1})
    assert found.parts.items() >= {"mine.in_parts": 2, "other.in_parts": 7}.items()


def test_a_function_may_score_a_whole_group(file):
    short, long, unsure = scores(file.parent, ["a", "bb", "unsure"], name="mine:shortest")
    assert (short, long, "It returned None" in unsure) == (1, 0, True)
    assert ["for each of 2" in each for each in scores(file.parent, ["a", "b"], name="mine:too_few")] == [True, True]


def test_rewards_are_weighted_and_their_parts_are_kept(file):
    added = {"mine:in_parts": 0.25, "mine:shortest": -1}
    right, wrong, failed = (each for each, _ in scored(file.parent, ["10", "111", "unsure"], weight=3, add=added))
    assert (right.reward, wrong.reward, failed.reward) == (3 + 0.5 - 1, 0.5, None)
    assert right.parts == {"accuracy": 1, "first_number": 1, "in_parts": 2, "length": 2, "shortest": 1}
    assert wrong.parts["accuracy"] == 0


def test_a_tower_of_powers_meets_its_deadline_and_the_next_sample_is_scored(tmp_path):
    found = scores(tmp_path, [r"\boxed{9^{9^{9^9}}}", r"\frac{20}{2}"], name="math", timeout_seconds=1)
    assert found == ["It gave no answer in 1 seconds.", 1]


def test_an_endpoint_gets_the_sample_and_the_key_and_is_tried_again_while_it_is_busy(tmp_path, monkeypatch):
    seen = []

    class Judge(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            seen.append((text := body["response"], body["label"], self.headers["Authorization"]))
            is_first = [each[0] for each in seen].count(text) == 1
            self.send_response({"busy": 503 if is_first else 200, "refused": 400}.get(text, 200))
            self.end_headers()
            self.wfile.write({"busy": b"0.5", "page": b"<html>"}.get(text, b'{"score": 1, "style": 2}'))

    monkeypatch.setenv("TANDEM_REWARD_KEY", "made-up")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serving(Judge) as url:
        fine, busy, refused, page = scored(tmp_path, ["fine", "busy", "refused", "page"], name=f"{url}/score")
    assert (fine.sample.parts, busy.sample.reward) == ({"accuracy": 1, "style": 2}, 0.5)
    assert ("answered 400" in refused.failure, "other than JSON" in page.failure) == (True, True)
    assert sorted(seen) == [(text, 10, "Bearer made-up") for text in ("busy", "busy", "fine", "page", "refused")]


@pytest.mark.parametrize(
    ("name", "agent", "message"),
    [
        ("frist_number", None, "Did you mean first_number"),
        ("{file}:mody", None, "Did you mean moody"),
        ("{file}:two", None, "one argument"),
        ("{file}x.py:f", None, "does not exist"),
        ("no_such_package.rewards:f", None, "No module named 'no_such_package'"),
        ("math", "mine:two", "one argument, the talk"),
    ],
)
def test_a_function_that_cannot_work_is_named(name, agent, message, file):
    with pytest.raises(InputError, match=message):
        check_plugins(
            setup_of(name=name.format(file=file)),
            [("rollout.agent", agent)] if agent else [],
            UserCode(file.parent),
            os.environ,
        )


def test_a_rewards_identity_follows_its_code_and_not_its_place(file):
    def identity(path):
        return [*check_plugins(setup_of(name=f"{path}:moody"), [], UserCode(file.parent), os.environ)[0].values()]

    moved = file.with_name("moved.py")
    moved.write_text(REWARDS)
    before, elsewhere = identity(file), identity(moved)
    file.write_text(REWARDS.replace("+ sample.label", "- sample.label"))
    assert before == elsewhere != identity(file)


def test_on_failure_gives_a_failed_sample_its_number_and_it_is_still_counted(file):
    found = scored(file.parent, ["raise", "crash", "fine"], name=f"{file}:moody", on_failure=-1)
    metrics = summarize([each.sample for each in found])
    assert ([each.sample.reward for each in found], metrics["reward_failures"]) == ([-1, -1, 12.5], 2)
    assert (metrics["accuracy"], [key for key in metrics if "/" in key]) == (1 / 3, [])


def test_a_daemon_that_a_reward_started_ends_with_its_worker(tmp_path):
    (tmp_path / "daemon.py").write_text(DAEMON)
    [pid] = scores(tmp_path, ["a"], name=f"{tmp_path}/daemon.py:start")
    assert not alive(int(pid))


def test_a_daemon_ends_even_if_the_sessions_children_are_killed_as_ray_kills_them(tmp_path):
    async def start_and_kill():
        worker = Worker(RewardSetup([name], RewardConfig(name=name)), UserCode(tmp_path), os.environ)
        [score], _ = await worker.score(name, [sample()], 60, None)
        worker._process.kill()
        await worker.stop()
        return int(score["reward"])

    (tmp_path / "daemon.py").write_text(DAEMON)
    name = f"{tmp_path}/daemon.py:start"
    pid = asyncio.run(start_and_kill())
    wait_for(lambda: not alive(pid), 10)


def test_an_import_that_fails_once_in_a_new_worker_costs_one_sample(file):
    once = "os.path.exists('armed') and (os.remove('armed'), 1 / 0)\n"
    text = f"import os\nos.chdir({str(file.parent)!r})\n{once}"
    file.write_text(text + "def reward(s): return s.response == 'crash' and (open('armed', 'w'), os._exit(1))")
    crashed, lost, fine = scores(file.parent, ["crash", "a", "b"], name=f"{file}:reward")
    assert (crashed, "ZeroDivisionError" in lost, fine) == ("Its process died.", True, 0)


def test_a_quick_reward_gets_whole_groups_and_a_crash_still_costs_one_sample(tmp_path):
    file = tmp_path / "pid.py"
    file.write_text("import os\ndef pid(sample): return os._exit(1) if sample.response else os.getpid()")

    async def rewards():
        pool = RewardPool(setup_of(name=f"{file}:pid", workers=2), UserCode(tmp_path))
        try:
            await pool.start()
            groups = [[sample()] * 4] * 6 + [[sample(), sample(text="crash"), sample()]]
            return [[each.sample.reward for each in await pool.score(group)] for group in groups]
        finally:
            await pool.close()

    first, *later, last = asyncio.run(rewards())
    assert (len(set(first)), min(len(set(each)) for each in later)) == (2, 1)
    assert [each is None for each in last] == [False, True, False]
