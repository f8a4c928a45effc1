"""Many servers in one process. They speak SGLang's protocol, and take a fixed time for each token.

A response begins with a mark and its own length, so one that is continued ends where it would have ended.
"""

import argparse
import asyncio
import math
import random
import socket
import statistics
import time
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson
from aiohttp import web

from tandem.models.config import read_architecture
from tandem.models.served import served_tensors
from tandem.system.environment import LOOPBACK

MARK, FIRST_DIGIT, BASE, HEAD = 0, 3, 256, 3
BATCH_TOKENS = "SIMULATED_BATCH_TOKENS"
"""This variable tells the simulated trainer the mean number of tokens in a batch."""


@dataclass(frozen=True)
class Workload:
    slots: int = 16
    token_seconds: float = 0.002
    median: int = 1000
    sigma: float = 1.0
    start_seconds: float = 30

    def length(self, prompt: list[int], number: int) -> int:
        draw = random.Random(zlib.crc32(orjson.dumps([prompt, number]))).gauss(0, self.sigma)
        return max(HEAD, round(self.median * math.exp(draw)))

    def mean_length(self, limit: int) -> float:
        return statistics.fmean(min(limit, self.length([], number)) for number in range(20_000))


class ReplyEntries:
    """Ready-made JSON for the tokens of replies, so that the simulation takes little of the CPU that it measures."""

    def __init__(self, vocab_size: int, most: int = BASE**2) -> None:
        generator = random.Random(0)
        tokens = [generator.randrange(FIRST_DIGIT, vocab_size) for _ in range(most)]
        self._entries = [orjson.dumps([-generator.expovariate(1), token, None]) for token in tokens]

    def entries(self, length: int, start: int, end: int) -> orjson.Fragment:
        head = (MARK, *(FIRST_DIGIT + digit for digit in divmod(length, BASE)))
        offset = random.randrange(len(self._entries) - end + 1)
        own = [orjson.dumps([-0.5, token, None]) for token in head[start:end]]
        return orjson.Fragment(b"[%b]" % b",".join(own + self._entries[offset + max(start, HEAD) : offset + end]))


class SimulatedServer:
    def __init__(self, workload: Workload, entries: ReplyEntries, facts: dict[str, Any]) -> None:
        self._workload, self._entries, self._facts = workload, entries, facts
        self._slots, self._version = asyncio.Semaphore(workload.slots), "none"
        self._paused, self._going = asyncio.Event(), asyncio.Event()
        self._going.set()
        self._dead_until, self._requests = 0.0, set[asyncio.Task[Any]]()

    async def handle(self, request: web.BaseRequest) -> web.Response:
        body, reply = orjson.loads(await request.read() or b"{}"), self._facts | {"weight_version": self._version}
        if time.monotonic() < self._dead_until:
            return web.Response(status=503)
        match request.path:
            case "/die":  # Its connections break, and it comes back without weights.
                self._dead_until, self._version = time.monotonic() + self._workload.start_seconds, "none"
                for each in self._requests:
                    each.cancel()
            case "/generate":
                task = asyncio.current_task()
                assert task
                self._requests.add(task)
                task.add_done_callback(self._requests.discard)
                await self._going.wait()
                sequences = enumerate(zip(body["input_ids"], body["sampling_params"], strict=True))
                replies = await asyncio.gather(*(self._generate(n, *each, self._paused) for n, each in sequences))
                return web.Response(body=orjson.dumps(replies))
            case "/pause_generation":
                self._going.clear()
                self._paused.set()
            case "/continue_generation":
                self._paused = asyncio.Event()
                self._going.set()
            case "/update_weight_version":
                self._version = body["new_version"]
        return web.Response(body=orjson.dumps(reply))

    async def _generate(self, number: int, context: list[int], params: Any, paused: asyncio.Event) -> dict[str, Any]:
        version, done, length = self._version, 0, self._workload.length(context, number)
        if MARK in context:
            since = context[::-1].index(MARK) + 1
            _, high, low = context[-since:][:HEAD]
            if since < (begun := (high - FIRST_DIGIT) * BASE + low - FIRST_DIGIT):  # Or else it was an earlier turn.
                done, length = since, begun
        length = min(length, BASE**2 - 1)
        end = min(length, done + params["max_new_tokens"])
        reason = "stop" if end == length else "length"
        async with self._slots:
            started = time.monotonic()
            try:
                async with asyncio.timeout((end - done) * self._workload.token_seconds):
                    await paused.wait()
                reached = min(end - 1, done + int((time.monotonic() - started) / (self._workload.token_seconds or 1)))
                reason, end = "abort", reached if reached >= HEAD else 0
            except TimeoutError:
                pass
        entries = self._entries.entries(length, done, end)
        meta_info = {"finish_reason": {"type": reason}, "weight_version": version, "output_token_logprobs": entries}
        return {"meta_info": meta_info}


async def serve(model: Path, number: int, workload: Workload) -> None:
    """Prints the servers' URLs on one line."""
    shape, urls = read_architecture(model), []
    facts = {"model_type": shape.family, "tokenizer_path": "", "dtype": "float32", "device": "cpu", "tp_size": 1}
    checksums = {"ranks": [{"checksums": dict.fromkeys(served_tensors(shape), "")}]}
    entries = ReplyEntries(shape.vocab_size)
    for _ in range(number):
        server = SimulatedServer(workload, entries, facts | checksums)
        await (runner := web.ServerRunner(web.Server(server.handle, access_log=None))).setup()
        await web.SockSite(runner, listener := socket.create_server((LOOPBACK, 0)), backlog=1024).start()
        urls.append(f"http://{LOOPBACK}:{listener.getsockname()[1]}")
    print(",".join(urls), flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("number", type=int)
    parser.add_argument("workload", type=orjson.loads)
    arguments = parser.parse_args()
    asyncio.run(serve(arguments.model, arguments.number, Workload(**arguments.workload)))
