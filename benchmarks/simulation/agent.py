"""An agent that waits for the benchmark between its turns. It sends the endpoint its whole history, as clients do."""

import asyncio
import os
import time
from functools import cache
from typing import Any

import aiohttp
import orjson

from tandem.agents.endpoint.protocol import MAX_MESSAGES
from tandem.agents.endpoint.server import MAX_REQUEST_BYTES
from tandem.agents.talk import Talk
from tandem.sample import Messages
from tandem.system.environment import LOOPBACK

NUM_TURNS, REPLY_TOKENS, RESULT_TOKENS = 20, 400, 1245
NUM_BASELINE_GROUPS = 40
"""The episodes of so many groups take the same turns through `talk.generate`."""
PORT_VARIABLE = "BENCHMARK_BARRIER_PORT"
WORDS = ("the", "file", "has", "no", "such", "line", "but", "one", "test", "failed", "with", "an", "error")
RESULT = " ".join(WORDS[at * at % len(WORDS)] for at in range(RESULT_TOKENS))
TOOLS = [{"type": "function", "function": {"name": "shell", "parameters": {"type": "object"}}}]


@cache
def http() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=600))


async def post(talk: Talk, messages: Messages) -> tuple[int, Any]:
    body, headers = orjson.dumps({"messages": messages, "tools": TOOLS}), {"Authorization": f"Bearer {talk.api_key}"}
    async with http().post(f"{talk.base_url}/chat/completions", data=body, headers=headers) as response:
        return response.status, orjson.loads(await response.read())


async def solve(talk: Talk) -> float:
    reader, writer = await asyncio.open_connection(LOOPBACK, int(os.environ[PORT_VARIABLE]))

    async def report(**facts: object) -> None:
        writer.write(orjson.dumps(facts | {"pid": os.getpid()}) + b"\n")
        await reader.readline()

    (group, number), messages, talk.tools = talk.episode.place, talk.messages, TOOLS
    await report(is_baseline=(is_baseline := group < NUM_BASELINE_GROUPS))
    for _ in range(NUM_TURNS):
        if is_baseline:
            await talk.generate()
            talk.add("tool", RESULT)
        else:
            status, reply = await post(talk, messages)
            assert status == 200, reply
            messages += [reply["choices"][0]["message"], {"role": "tool", "content": RESULT}]
        await report(tokens=talk.episode.turns[-1].length)
    await report(refusals=await refusals(talk, messages) if (group, number) == (NUM_BASELINE_GROUPS, 0) else [])
    writer.close()
    return number % 2


async def refusals(talk: Talk, history: Messages) -> list[list[str]]:
    """Returns a table's row for each kind of request that is past a limit."""
    too_large = {
        "A history just past the context": history,
        "A message of 10 MB": [{"role": "user", "content": "word " * 2_000_000}],
        f"A body over {MAX_REQUEST_BYTES >> 20} MiB": [{"role": "user", "content": "x" * MAX_REQUEST_BYTES}],
        f"{MAX_MESSAGES + 1:,} messages": [{"role": "user", "content": "x"}] * (MAX_MESSAGES + 1),
    }
    rows = []
    for name, messages in too_large.items():
        started = time.perf_counter()
        status, reply = await post(talk, messages)
        rows.append([name, f"{(time.perf_counter() - started) * 1000:.0f}", f"{status}: {reply['error']['message']}"])
    return rows
