"""What the endpoint costs a turn, with thousands of long episodes at once on simulated servers.

All episodes wait for each other after each turn. The CPU time of a round is then that of one length of history.
"""

import argparse
import asyncio
import os
import statistics
from pathlib import Path
from typing import Any

import orjson
import psutil

from actors.agents.protocol import allow_many_connections
from benchmarks.simulation import agent
from benchmarks.simulation.run import shrunk_model, simulate
from benchmarks.simulation.servers import Workload
from benchmarks.subject import scratch_home
from benchmarks.timed import print_table
from driver.cluster import head
from tandem.run import heartbeat
from tandem.run.folder import RunFolder
from tandem.system.environment import LOOPBACK

SAMPLES, NUM_SERVERS, MAX_TOKENS = 8, 16, 32_000
Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]


async def reports(episodes: list[Connection]) -> list[dict[str, Any]]:
    return [orjson.loads(await reader.readline()) for reader, _ in episodes]


def release(episodes: list[Connection]) -> None:
    for _, writer in episodes:
        writer.write(b"\n")


async def take_turn(episodes: list[Connection], processes: list[psutil.Process]) -> tuple[int, list[float]]:
    """Returns the length of the history, and each process's milliseconds of CPU for one episode's turn."""
    before = [sum(each.cpu_times()[:2]) for each in processes]
    release(episodes)
    tokens = max(each["tokens"] for each in await reports(episodes))
    used = (sum(each.cpu_times()[:2]) - was for each, was in zip(processes, before, strict=True))
    return tokens, [seconds * 1000 / len(episodes) for seconds in used]


async def pace(folder: Path, arrivals: asyncio.Queue[Connection], num_episodes: int) -> None:
    episodes, rows, added = [await arrivals.get() for _ in range(num_episodes)], [], []
    facts = dict(zip(episodes, await reports(episodes), strict=True))
    baseline, clients = ([each for each in episodes if facts[each]["is_baseline"] is kind] for kind in (True, False))
    session = heartbeat.local_process(RunFolder(folder).heartbeat("session"))
    assert session
    processes = [session[0], *map(psutil.Process, {each["pid"] for each in facts.values()})]
    for turn in range(1, agent.NUM_TURNS + 1):
        _, (_, *by_talk) = await take_turn(baseline, processes)
        tokens, (in_session, *by_endpoint) = await take_turn(clients, processes)
        added.append(sum(by_endpoint) - sum(by_talk))
        if turn in (1, 2, 5, 10, 15, 20):
            times = sum(by_talk), sum(by_endpoint), added[-1], in_session
            rows.append([str(turn), f"{tokens:,}", *(f"{each:.1f}" for each in times)])
    print_table(["Turn", "Tokens", "Through `talk`", "Through the endpoint", "Added", "In the session"], rows)
    print(f"\nThose are ms of CPU. At the median of all turns, the endpoint adds {statistics.median(added):.1f} ms.")
    release(episodes)
    print_table(["Request", "ms", "Refusal"], [row for each in await reports(episodes) for row in each["refusals"]])
    release(episodes)


async def measure(folder: Path, num_episodes: int) -> None:
    arrivals, model = asyncio.Queue[Connection](), shrunk_model()
    barrier = await asyncio.start_server(lambda *each: arrivals.put_nowait(each), LOOPBACK, 0, backlog=num_episodes)
    settings: dict[str, object] = {
        "rollout.agent": f"{agent.__name__}:solve",
        "reward.name": "from_agent",
        "run.steps": 1,
    }
    settings |= {"rollout.prompts": num_episodes // SAMPLES, "rollout.samples": SAMPLES}
    settings |= {"rollout.max_tokens": MAX_TOKENS, "trainer.token_budget": 32768, "data.chat_template": True}
    settings[f"env.{agent.PORT_VARIABLE}"] = barrier.sockets[0].getsockname()[1]
    workload, env = (
        Workload(token_seconds=0, median=agent.REPLY_TOKENS, sigma=0),
        os.environ | head.ensure().client_env(),
    )
    pacing = asyncio.create_task(pace(folder, arrivals, num_episodes))
    [line] = await asyncio.to_thread(simulate, folder, model, NUM_SERVERS, workload, 0, settings, env)
    await pacing
    print(f"\n{line['sequences']:,} sequences were trained on, and {line['reward_failures']} episodes failed.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=2000, help="how many use the endpoint")
    num_groups = parser.parse_args().episodes // SAMPLES + agent.NUM_BASELINE_GROUPS
    allow_many_connections()
    with scratch_home() as scratch:
        asyncio.run(measure(scratch / "agents", num_groups * SAMPLES))


if __name__ == "__main__":
    main()
