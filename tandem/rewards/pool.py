"""Runs a reward in processes of its own, so that a slow, stuck or crashing one can't take the run with it."""

import asyncio
import json
import os
import pickle
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import psutil

from tandem.config.schema import RewardConfig
from tandem.environment import python_path
from tandem.errors import InputError
from tandem.sample import Sample

IMPORT_SECONDS = 300


class RewardError(Exception):
    """One sample could not be scored."""


class Worker:
    def __init__(self, reward: RewardConfig, env: Mapping[str, str], *, quiet: bool = False) -> None:
        self._reward = reward
        self._env = {**env, **python_path(env)}
        self._stderr = asyncio.subprocess.DEVNULL if quiet else None
        self._process: asyncio.subprocess.Process | None = None

    async def start(self) -> str:
        """Imports the reward. Returns a name for it that changes when its file does."""
        self._process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "tandem.rewards.worker", self._reward.name, str(self._reward.path)),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=self._stderr,
            env=self._env,
            limit=1 << 20,
        )
        try:
            reply = await self._exchange(b"", IMPORT_SECONDS)
        except RewardError as error:
            raise InputError(f"The reward {self._reward.name} can't be imported. {error}") from None
        if "error" in reply:
            await self.stop()
            raise InputError(reply["error"])
        return reply["identity"]

    async def score(self, sample: Sample) -> float:
        if self._process is None:
            await self.start()
        reply = await self._exchange(pickle.dumps(sample), self._reward.timeout_seconds)
        if "error" in reply:
            raise RewardError(reply["error"])
        return reply["reward"]

    async def stop(self) -> None:
        process, self._process = self._process, None
        if process and process.returncode is None:
            with suppress(psutil.Error):
                worker = psutil.Process(process.pid)
                for each in [*worker.children(recursive=True), worker]:  # A sandbox that it started may be what hangs.
                    with suppress(psutil.Error):
                        each.kill()
            await process.wait()

    async def _exchange(self, request: bytes, seconds: float) -> dict[str, Any]:
        assert self._process and self._process.stdin and self._process.stdout
        try:
            async with asyncio.timeout(seconds):
                self._process.stdin.write(request)
                return json.loads(await self._process.stdout.readline())
        except (TimeoutError, ValueError, asyncio.CancelledError) as error:
            await self.stop()  # Its answer could still come, and be taken for the next sample's.
            if isinstance(error, TimeoutError):
                raise RewardError(f"It gave no answer in {seconds:g} seconds.") from None
            if isinstance(error, ValueError):
                raise RewardError("Its process died.") from None
            raise


class RewardPool:
    def __init__(self, reward: RewardConfig) -> None:
        self._workers = [Worker(reward, os.environ) for _ in range(reward.workers)]
        self._idle: asyncio.Queue[Worker] = asyncio.Queue()
        for worker in self._workers:
            self._idle.put_nowait(worker)

    async def start(self) -> None:
        await asyncio.gather(*(worker.start() for worker in self._workers))

    async def score(self, sample: Sample) -> float:
        worker = await self._idle.get()
        try:
            return await worker.score(sample)
        finally:
            self._idle.put_nowait(worker)

    async def close(self) -> None:
        await asyncio.gather(*(worker.stop() for worker in self._workers))


def check_reward(reward: RewardConfig, env: Mapping[str, str]) -> str:
    """Imports the reward once, as a run would, and returns its identity."""

    async def start_and_stop() -> str:
        worker = Worker(reward, env, quiet=True)
        try:
            return await worker.start()
        finally:
            await worker.stop()

    return asyncio.run(start_and_stop())
