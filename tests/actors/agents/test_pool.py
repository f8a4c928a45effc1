"""Whatever an agent does to its process, it costs only its own episode."""

import asyncio
import socket
from collections import Counter
from pathlib import Path

import psutil
import pytest

from actors.agents.host import spread
from actors.rollout.episodes import TurnJournal
from tandem.config.task import RewardConfig
from tandem.run.fence import Fence
from tandem.run.turns import TurnFiles
from tandem.system.errors import RunError
from tests.actors.servers.scripted import until
from tests.commands import alive, wait_for
from tests.episodes import running_agents
from tests.prompting import prompts_of

pytestmark = pytest.mark.anyio

MOODY, PLAIN, ROLLS = (f"{Path(__file__).with_name('moods.py')}:{name}" for name in ("moody", "plain", "rolls"))
EITHER = {
    "exits": "exited with status 3, with no other episode",
    "segfaults": "killed by signal 11",
    "eats": "more than 0.25 GiB of memory (rollout.agent_gib)",
    "raises": "ZeroDivisionError",
    "quits": "SystemExit",
    "keeps an object": "not JSON serializable",
}
ASYNC = {
    "blocks": "blocked its event loop for 1 seconds (rollout.agent_seconds). It was at:",
    "hangs": "await asyncio.Event().wait()",
    "hangs in a thread": "asked for no turn for 1 seconds",
    "blocks in a callback": "exited with status 1",
    "is cancelled": "CancelledError",
    "silent": "never asked",
}


@pytest.fixture
def rows(tmp_path, qwen):
    def make(*labels):
        lines = [{"prompt": f"q{n}", "label": each, "log": str(tmp_path / "log")} for n, each in enumerate(labels)]
        return prompts_of(lines, tmp_path, qwen, label_key="label")

    return make


@pytest.mark.parametrize(
    ("agent", "reasons"),
    [
        (MOODY, EITHER | ASYNC),
        (PLAIN, EITHER | {"blocks": "time.sleep(600)"}),
        (MOODY, {"holds the lock": "no sign of life"}),
    ],
    ids=["async", "plain", "lock"],
)
@pytest.mark.services
async def test_each_fault_costs_its_own_episode_and_no_turn_is_sampled_twice(agent, reasons, rows):
    prompts = rows(*reasons, *["fine"] * 12)
    async with running_agents(prompts, [agent], lambda _: "ok", seconds=1, gib=0.25) as agents:
        found = await agents.run(agent)
        failures = {label: each.failure or "" for label, each in zip(reasons, found, strict=False)}
        assert {label: failures[label] for label, reason in reasons.items() if reason not in failures[label]} == {}
        assert [(each.failure, each.sample.reward, each.sample.num_trained) for each in found[-12:]] == [
            (None, 1, 6)
        ] * 12
        assert max(Counter(agents.asked).values()) == 1
        assert "rows.jsonl, line " in agents.told[0]
        assert [each.failure for each in await agents.run(agent, [len(reasons)])] == [None]


async def test_many_episodes_share_a_few_processes_and_waiting_for_the_servers_is_not_their_fault(rows):
    async def slowly(_):
        return await asyncio.sleep(1, "ok")

    async with running_agents(rows("fine"), [MOODY, PLAIN], slowly, seconds=0.7, workers=2) as agents:
        found = await asyncio.gather(*(agents.run(agent, samples=100) for agent in (MOODY, PLAIN)))
    assert sorted(Counter(each.sample.parts["process"] for part in found for each in part).values()) == [100, 100]


async def test_an_episode_that_reaches_its_limit_is_ended_and_may_be_given_a_reward(rows):
    reward = RewardConfig(name="from_agent", on_failure=-1, workers=1)
    async with running_agents(rows("goes on in a group"), [MOODY], lambda _: "ok", reward=reward) as agents:
        [(sample, failure)] = await agents.run(MOODY, max_tokens=100)
    assert (sample.finish_reason, sample.reward, "reached a limit" in failure) == ("length", -1, True)


async def test_the_servers_failure_is_not_the_agents(rows):
    def gone(_):
        raise RunError("No server is left.")

    async with running_agents(rows("fine"), [MOODY], gone) as agents:
        with pytest.raises(RunError, match="No server is left"):
            await agents.run(MOODY)


async def test_a_journalled_tool_runs_once_whether_the_worker_or_the_session_is_lost(rows, tmp_path):
    prompts, log = rows("exits once"), tmp_path / "log"

    def journal():
        files = TurnFiles(Fence.take(tmp_path))
        return TurnJournal(files.read(1), lambda *entry: asyncio.to_thread(files.append, 1, *entry))

    async def stuck_at_the_last(context):
        return await asyncio.sleep(600 * (context.count("tool") == 3), "ok")

    async with running_agents(prompts, [ROLLS], stuck_at_the_last) as agents:
        running = asyncio.create_task(agents.run(ROLLS, turns=journal()))
        await until(lambda: len(agents.asked) == 4 or running.done())
        running.cancel()
    with next(tmp_path.glob("_turns/*")).open("ab") as file:
        file.write(b'\n[[0,0],"cut')
    async with running_agents(prompts, [ROLLS], lambda _: "ok") as again:
        [(sample, _)] = await again.run(ROLLS, turns=journal())
    assert (again.asked, sample.reward, sample.num_trained) == (agents.asked[3:], 1, 12)
    assert sample.logprobs.tolist() == (-sample.response_tokens * sample.mask).tolist()
    once = {"roll 0": 1, "roll 1": 1, "roll 2": 1, "roll later": 3, "exited": 1}
    assert Counter(log.read_text().splitlines()) == once | {"plain": 2 + 3 + 3}


async def test_a_daemon_that_an_agent_started_ends_even_if_the_fork_server_is_only_cut_off(rows, tmp_path):
    async with running_agents(rows("daemon"), [MOODY], lambda _: "ok") as agents:
        [(sample, _)] = await agents.run(MOODY)
        processes = [int((tmp_path / "log").read_text()), int(sample.parts["process"])]
        assert all(map(alive, processes))
        listening = [
            each.laddr.ip for each in psutil.Process(processes[1]).net_connections() if each.status == "LISTEN"
        ]
        assert listening == ["127.0.0.1"]
        agents.local._process.stdin.close()  # As when the session is killed.
        wait_for(lambda: not any(map(alive, processes)), 10)
        await asyncio.sleep(0.3)
        assert [each.failure for each in await agents.run(MOODY)] == [None]


async def test_a_connection_without_the_key_gets_no_worker_and_a_lost_node_is_done_without(rows):
    class LostNode:
        async def address(self):
            raise RuntimeError("The node is gone.")

    async with running_agents(rows("fine"), [MOODY], lambda _: "ok", hosts=[LostNode()]) as agents:
        assert [each.failure for each in await agents.run(MOODY)] == [None]
        assert agents.told == ["A node can't run agents, so the session's node runs its share: The node is gone."]
        address = await agents.local.address()
        with socket.create_connection((address.host, address.port)) as stranger:
            stranger.sendall(bytes(32))
            assert stranger.recv(1) == b""


def test_workers_are_spread_by_cpus():
    assert Counter(spread([("a", 1), ("b", 8), ("c", 96)], None)) == {"a": 2, "b": 8, "c": 16}
    assert Counter(spread([("a", 8), ("b", 24)], 8)) == {"a": 2, "b": 6}
