"""Runs rewards in worker processes, so that a slow, stuck or crashing reward can't stop the run."""

import asyncio
import json
import os
import pickle
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import psutil

from tandem.config.task import RewardConfig
from tandem.plugins import UserCode
from tandem.rewards.builtin import REWARDS
from tandem.rewards.worker import Score
from tandem.sample import Sample
from tandem.system.environment import python_path
from tandem.system.errors import InputError, MissingPackage
from tandem.system.hardware import num_cores
from tandem.system.processes import kill

IMPORT_SECONDS = 300
GRACE_SECONDS = 1
"""A worker gets this much extra time, so that an async function can time out without the worker being killed."""


class Scored(NamedTuple):
    sample: Sample
    failure: str | None = None


class WorkerLost(Exception):
    """A worker died or timed out."""


class Worker:
    def __init__(self, names: Sequence[str], code: UserCode, env: Mapping[str, str]) -> None:
        self._names, self._code, self._env = names, code, {**env, **python_path(env)}
        self._process: asyncio.subprocess.Process | None = None

    async def start(self, others: Mapping[str, str] = {}, *, will_score: bool = True) -> dict[str, Any]:
        """Imports the functions. Returns their `identities`, `kinds` and `files`."""
        self._process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "tandem.rewards.worker"),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=None if will_score else asyncio.subprocess.DEVNULL,
            env=self._env,
            limit=1 << 26,
        )
        try:
            reply = await self._exchange((self._names, others, self._code, will_score), IMPORT_SECONDS)
        except WorkerLost as error:
            raise InputError(f"{' or '.join([*self._names, *others.values()])} can't be imported. {error}") from None
        if "error" in reply:
            await self.stop()
            raise (MissingPackage if reply["missing"] else InputError)(reply["error"])
        return reply

    async def score(self, term: int, samples: Sequence[Sample], seconds: float, key: str | None) -> list[Score]:
        if self._process is None:
            await self.start()
        return await self._exchange((term, list(samples), seconds, key), seconds, GRACE_SECONDS)

    async def stop(self) -> None:
        process, self._process = self._process, None
        if process and process.returncode is None:
            with suppress(psutil.Error):
                worker = psutil.Process(process.pid)
                kill([*worker.children(recursive=True), worker], 0)  # A sandbox that it started may be what hangs.
            await process.wait()

    async def _exchange(self, request: object, seconds: float, grace: float = 0) -> Any:
        assert self._process and self._process.stdin and self._process.stdout
        try:
            async with asyncio.timeout(seconds + grace):
                self._process.stdin.write(pickle.dumps(request))
                return json.loads(await self._process.stdout.readline())
        except (TimeoutError, ValueError, asyncio.CancelledError) as error:
            await self.stop()  # Its answer could still come, and be taken for the next sample's.
            if isinstance(error, TimeoutError):
                raise WorkerLost(f"It gave no answer in {seconds:g} seconds.") from None
            if isinstance(error, ValueError):
                raise WorkerLost("Its process died.") from None
            raise


class RewardPool:
    def __init__(self, reward: RewardConfig, code: UserCode) -> None:
        self._reward, self._names = reward, [name for name, _ in reward.terms]
        self._parts = _part_names(self._names)
        size = reward.workers or min(max(num_cores(), 2), 16)
        self._workers = [Worker(self._names, code, os.environ) for _ in range(size)]
        self._idle: asyncio.Queue[Worker] = asyncio.Queue()
        self._in_flight: set[asyncio.Task[list[Score]]] = set()
        for worker in self._workers:
            self._idle.put_nowait(worker)

    async def start(self) -> None:
        self._kinds = (await asyncio.gather(*(worker.start() for worker in self._workers)))[0]["kinds"]

    async def score(self, group: Sequence[Sample]) -> list[Scored]:
        """Scores the samples of one prompt. A sample gets no reward if any of the reward functions fails on it."""
        by_term = await asyncio.gather(*(self._score(term, group) for term in range(len(self._names))))
        return [self._combine(sample, scores) for sample, *scores in zip(group, *by_term, strict=True)]

    async def close(self) -> None:
        for task in self._in_flight:
            task.cancel()
        await asyncio.gather(*self._in_flight, return_exceptions=True)
        await asyncio.gather(*(worker.stop() for worker in self._workers))

    async def _score(self, term: int, samples: Sequence[Sample]) -> list[Score]:
        kind = self._kinds[term]
        if kind != "plain" or len(samples) == 1:
            try:
                return await self._ask(term, samples) if samples else []
            except WorkerLost as error:
                if kind == "group" or len(samples) == 1:
                    return [{"error": str(error)}] * len(samples)
        # One sample at a time. That also retries an async function that killed its worker, so only the culprit fails.
        return [score for [score] in await asyncio.gather(*(self._score(term, [each]) for each in samples))]

    async def _ask(self, term: int, samples: Sequence[Sample]) -> list[Score]:
        """Scores on an idle worker. It finishes even if the caller is cancelled: a new one would import again."""
        seconds = self._reward.timeout_seconds or (10 if self._names[term] in REWARDS else 60)
        worker = await self._idle.get()

        def done(task: asyncio.Task[list[Score]]) -> None:
            self._in_flight.discard(task)
            self._idle.put_nowait(worker)

        key = None if term else self._reward.key
        self._in_flight.add(task := asyncio.create_task(worker.score(term, samples, seconds, key)))
        task.add_done_callback(done)
        return await asyncio.shield(task)

    def _combine(self, sample: Sample, scores: Sequence[Score]) -> Scored:
        if failure := next((score["error"] for score in scores if "error" in score), None):
            return Scored(sample, failure)
        total, parts = 0.0, {"accuracy": float(scores[0]["reward"] >= 1)}
        for (_, weight), name, score in zip(self._reward.terms, self._parts, scores, strict=True):
            total += weight * score["reward"]
            if len(scores) > 1:
                parts[name] = score["reward"]
            parts |= score["parts"]
        return Scored(replace(sample, reward=total, parts=parts))


def check_plugins(
    reward: RewardConfig, others: Mapping[str, str], code: UserCode, env: Mapping[str, str]
) -> tuple[list[str], UserCode]:
    """Imports the rewards and then the session's plug-ins, as a run would. Returns their identities and files."""
    names = [name for name, _ in reward.terms]
    if not others and REWARDS.keys() >= set(names):
        return names, code

    async def start_and_stop() -> dict[str, Any]:
        worker = Worker(names, code, env)
        try:
            return await worker.start(others, will_score=False)
        finally:
            await worker.stop()

    found = asyncio.run(start_and_stop())
    return found["identities"], replace(code, files=found["files"])


def _part_names(rewards: list[str]) -> list[str]:
    """Names each reward for the metrics by its function, adding its file and then its index if names collide."""
    pieces = [re.sub(r"\.py(?=:)|<hidden \w+>", "", name).rstrip("/").replace(":", "/").split("/") for name in rewards]
    for size in (1, 2):
        if len(set(names := [".".join(each[-size:]) for each in pieces])) == len(names):
            return names
    return [f"{name}.{place}" for place, name in enumerate(names)]
