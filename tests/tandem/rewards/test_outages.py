"""A reward's server that is away, busy, or unable to score one sample."""

import json
import time
from contextlib import asynccontextmanager
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace

import pytest

from tandem.config.task import RewardConfig
from tandem.plugins import UserCode
from tandem.rewards import pool
from tandem.rewards.endpoint import TRIES, seconds_in
from tandem.rewards.pool import RewardPool
from tandem.rewards.worker import RewardSetup
from tandem.system.errors import RunError
from tests.commands import serving
from tests.tiny import sample

pytestmark = pytest.mark.anyio

QUICK = """
from tandem.rewards import endpoint

endpoint.TRIES = 1

async def reward(sample):
    return await endpoint.ask(sample.label, sample)
"""


@pytest.fixture
def judged(tmp_path, monkeypatch):
    """Opens a pool on a server that gives a response its length, unless `answer` returns a status for it."""
    monkeypatch.setattr(pool, "FIRST_PAUSE", 0.01)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "quick.py").write_text(QUICK)
    judge = SimpleNamespace(answer=lambda _: None, headers={}, seen=[], told=[])

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            text = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["response"]
            judge.seen.append((text, time.monotonic()))
            if (status := judge.answer(text)) != "reset":
                self.send_response(status or 200)
                for each in judge.headers.items():
                    self.send_header(*each)
                self.end_headers()
                self.wfile.write(b"%d" % len(text))

    @asynccontextmanager
    async def open_pool(name="quick:reward", **settings):
        with serving(Handler) as url:
            reward = RewardConfig(name=name or url, workers=1, **settings)
            rewards = RewardPool(RewardSetup([reward.name], reward), UserCode(tmp_path), notify=judge.told.append)

            async def score(*texts):
                found = await rewards.score([sample(text=text, label=url) for text in texts])
                return [each.failure or each.sample.reward for each in found]

            judge.score, judge.pool = score, rewards
            await rewards.start()
            try:
                yield judge
            finally:
                await rewards.close()

    return open_pool


async def test_an_outage_of_any_kind_costs_no_sample(judged):
    async with judged(on_failure=0) as judge:
        for status in (503, 429, 500, 502, "reset"):
            faults = [status] * 3 * TRIES
            judge.answer = lambda _: faults and faults.pop()  # noqa: B023
            assert (await judge.score("a", "bb", "ccc"), faults) == ([1, 2, 3], [])
    assert [text.startswith("Waiting up to 30 min") for text in judge.told] == [True]


async def test_a_wrong_address_and_a_sample_that_breaks_the_server_are_not_waited_for(judged):
    async with judged() as judge:
        judge.answer = lambda text: 500 * (text == "bad")
        assert "answered 500" in (await judge.score("bad"))[0]
        assert await judge.score("a") == [1]
        assert "answered 500" in (await judge.score("bad"))[0]
    assert ([text for text, _ in judge.seen], judge.told) == (["bad", "a", "bad", "a", "bad"], [])


async def test_a_server_that_hangs_is_waited_for_and_retry_after_is_obeyed(judged):
    async with judged(name=None) as judge:
        faults, judge.headers = [429], {"Retry-After": "0.7"}
        judge.answer = lambda _: faults and faults.pop()
        assert await judge.score("a") == [1]
        (_, refused), (_, answered) = judge.seen
        assert answered - refused >= 0.7

        faults, judge.pool._reward = [0.7] * 2, judge.pool._reward.model_copy(update={"timeout_seconds": 0.5})
        judge.answer = lambda _: faults and time.sleep(faults.pop())
        assert await judge.score("bb") == [2]


async def test_the_wait_has_an_end(judged):
    async with judged(outage_seconds=0.2) as judge:
        judge.answer = lambda _: 503
        with pytest.raises(RunError, match=r"away for 0 s \(reward.outage_seconds\).*answered 503"):
            await judge.score("a")


def test_retry_after_is_seconds_or_a_date():
    assert [seconds_in(each) for each in ("120", "", "soon", "-5", "nan", formatdate(0))] == [120, 0, 0, 0, 0, 0]
    assert seconds_in(formatdate(time.time() + 1000, usegmt=True)) == pytest.approx(1000, abs=30)
