"""Runs rewards in worker processes, so that a slow, stuck or crashing reward can't stop the run."""

import asyncio
import json
import math
import os
import pickle
import re
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from tandem.plugins import UserCode
from tandem.rewards.builtin import REWARDS
from tandem.rewards.worker import RewardSetup, Score
from tandem.sample import FAILED, Sample
from tandem.system.environment import python_path
from tandem.system.errors import InputError, MissingPackage, RunError
from tandem.system.hardware import num_cores
from tandem.system.messages import Recovery, duration

IMPORT_SECONDS, STOP_SECONDS = 300, 60
GRACE_SECONDS = 1
"""A worker gets this much extra time, so that an async function can time out without the worker being killed."""
QUICK_SECONDS = 0.005
"""A plain function that is quicker than this gets a group in one message. Slower ones share it among the workers."""
FIRST_PAUSE, LONGEST_PAUSE, NOTICE_SECONDS = 1, 30, 300
Timed = tuple[list[Score], float]
"""A worker's scores, and the seconds that they took."""


class Scored(NamedTuple):
    sample: Sample
    failure: str | None = None
    """Why the reward or the agent failed. The sample then has no reward, unless `reward.on_failure` gives one."""


class WorkerLost(Exception):
    """A worker died or timed out."""


class Worker:
    def __init__(self, setup: RewardSetup, code: UserCode, env: Mapping[str, str]) -> None:
        self._setup, self._code, self._env = setup, code, {**env, **python_path(env)}
        self._process: asyncio.subprocess.Process | None = None

    async def start(self, others: Sequence[tuple[str, str]] = (), *, will_score: bool = True) -> dict[str, Any]:
        """Imports the functions. Returns their `identities`, `kinds` and `files`."""
        self._process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-c", "from tandem.rewards.worker import main; main()"),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=None if will_score else asyncio.subprocess.DEVNULL,
            env=self._env,
            limit=1 << 26,
        )
        try:
            reply = await self._exchange((self._setup, others, self._code, will_score), IMPORT_SECONDS)
        except WorkerLost as error:
            names = [*self._setup.names, *(name for _, name in others)]
            raise InputError(f"{' or '.join(names)} can't be imported. {error}") from None
        if "error" in reply:
            await self.stop()
            raise (MissingPackage if reply["missing"] else InputError)(reply["error"])
        return reply

    async def score(self, name: str, samples: Sequence[Sample], seconds: float, key: str | None) -> Timed:
        if self._process is None:
            try:
                await self.start()
            except InputError as error:  # It was imported when the run began, so the next try may work.
                raise WorkerLost(str(error)) from None
        return await self._exchange((name, list(samples), seconds, key), seconds, GRACE_SECONDS)

    async def stop(self) -> None:
        """Closes the worker's input, at which its guard kills it with all that it started."""
        process, self._process = self._process, None
        if process and process.stdin and process.returncode is None:
            if not process.stdin.is_closing():
                process.stdin.transport.abort()
            with suppress(TimeoutError):
                await asyncio.wait_for(process.wait(), STOP_SECONDS)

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
    def __init__(
        self,
        setup: RewardSetup,
        code: UserCode,
        env: Mapping[str, str] = os.environ,
        notify: Callable[[str], None] = lambda text: print(text, file=sys.stderr),
    ) -> None:
        self._reward, self._notify = setup.reward, notify
        self._answered: dict[str, Sequence[Sample]] = {}
        """What each reward last scored. Sending that again tells an outage from a sample that breaks the server."""
        self._quiet_until, self._seconds_a_sample = 0.0, dict[str, float]()
        size = setup.reward.workers or min(max(num_cores(), 2), 16)
        self._workers = [Worker(setup, code, env) for _ in range(size)]
        self._idle: asyncio.Queue[Worker] = asyncio.Queue()
        self._in_flight: set[asyncio.Task[Timed]] = set()
        for worker in self._workers:
            self._idle.put_nowait(worker)

    async def start(self) -> None:
        self._kinds = (await asyncio.gather(*(worker.start() for worker in self._workers)))[0]["kinds"]

    async def score(
        self, group: Sequence[Sample], name: str | None = None, from_agent: Sequence[Score] | None = None
    ) -> list[Scored]:
        """Scores the samples of one prompt. `name` replaces `reward.name`, and `from_agent` is what agents returned."""
        terms = [(name or self._reward.name, self._reward.weight), *self._reward.add.items()]

        async def score(term: int, name: str) -> Sequence[Score]:
            if name == "from_agent" and from_agent is not None:
                return from_agent
            return await self._score_through_outage(name, group, None if term else self._reward.key)

        by_term = await asyncio.gather(*(score(term, name) for term, (name, _) in enumerate(terms)))
        names, weights = _part_names([name for name, _ in terms]), [weight for _, weight in terms]
        return [self._combine(sample, scores, names, weights) for sample, *scores in zip(group, *by_term, strict=True)]

    async def close(self) -> None:
        for task in self._in_flight:
            task.cancel()
        await asyncio.gather(*self._in_flight, return_exceptions=True)
        await asyncio.gather(*(worker.stop() for worker in self._workers))

    async def _score_through_outage(self, name: str, samples: Sequence[Sample], key: str | None) -> list[Score]:
        """Waits, with back-off, while the reward's server is away or busy."""
        scores = dict(enumerate(await self._score(name, samples, key)))
        deadline, pause, is_outage = time.monotonic() + self._reward.outage_seconds, FIRST_PAUSE, True
        while is_outage and (missing := {at: score for at, score in scores.items() if "retry_after" in score}):
            asked = [score["retry_after"] for score in missing.values() if score["retry_after"] is not None]
            if not (asked or name in self._answered):  # It has never answered, so its address may be wrong.
                break
            if is_outage := bool(asked) or await self._is_away(name, key):
                await self._wait_for_server(missing[min(missing)]["error"], max([pause, *asked]), deadline)
                pause = min(2 * pause, LONGEST_PAUSE)
            scores |= zip(missing, await self._score(name, [samples[at] for at in missing], key), strict=True)
        if scored := [samples[at] for at, score in scores.items() if "error" not in score]:
            self._answered[name] = samples if self._kinds[name] == "group" else scored[:1]
        return list(scores.values())

    async def _is_away(self, name: str, key: str | None) -> bool:
        return any("retry_after" in score for score in await self._score(name, self._answered[name], key))

    async def _wait_for_server(self, problem: str, seconds: float, deadline: float) -> None:
        limit = f"{duration(self._reward.outage_seconds)} (reward.outage_seconds)"
        if (left := deadline - time.monotonic()) <= 0:
            raise RunError(f"The reward's server was away for {limit}. {problem}")
        if time.monotonic() > self._quiet_until:
            self._quiet_until = time.monotonic() + NOTICE_SECONDS
            self._notify(Recovery(f"Waiting up to {limit} for the reward's server. {problem}"))
        await asyncio.sleep(min(seconds, left))

    async def _score(self, name: str, samples: Sequence[Sample], key: str | None) -> list[Score]:
        kind = self._kinds[name]
        if kind != "plain" or len(samples) == 1 or self._seconds_a_sample.get(name, math.inf) < QUICK_SECONDS:
            try:
                return await self._ask(name, samples, key) if samples else []
            except WorkerLost as error:
                self._seconds_a_sample.pop(name, None)
                if kind == "group" or len(samples) == 1:
                    return [{"error": str(error)}] * len(samples)
        # One sample at a time. That also retries a group that killed its worker, so only the culprit fails.
        return [score for [score] in await asyncio.gather(*(self._score(name, [each], key) for each in samples))]

    async def _ask(self, name: str, samples: Sequence[Sample], key: str | None) -> list[Score]:
        """Scores on an idle worker. It finishes even if the caller is cancelled: a new one would import again."""
        seconds = self._reward.timeout_seconds or (600 if name in ("code", "judge") else 10 if name in REWARDS else 60)
        worker = await self._idle.get()

        def done(task: asyncio.Task[Timed]) -> None:
            self._in_flight.discard(task)
            self._idle.put_nowait(worker)

        self._in_flight.add(task := asyncio.create_task(worker.score(name, samples, seconds, key)))
        task.add_done_callback(done)
        scores, seconds_taken = await asyncio.shield(task)
        self._seconds_a_sample[name] = seconds_taken / len(samples)
        return scores

    def _combine(self, sample: Sample, scores: Sequence[Score], names: list[str], weights: list[float]) -> Scored:
        """A sample has failed if any of its rewards has."""
        if failure := next((score["error"] for score in scores if "error" in score), None):
            if (given := self._reward.on_failure) is not None:
                sample = replace(sample, reward=given, parts={"accuracy": 0.0, FAILED: 1.0})
            return Scored(sample, failure)
        total, parts = 0.0, {"accuracy": float(scores[0]["reward"] >= 1)}
        for weight, name, score in zip(weights, names, scores, strict=True):
            total += weight * score["reward"]
            if len(scores) > 1:
                parts[name] = score["reward"]
            parts |= score["parts"]
        return Scored(replace(sample, reward=total, parts=parts))


def check_plugins(
    setup: RewardSetup, others: Sequence[tuple[str, str]], code: UserCode, env: Mapping[str, str]
) -> tuple[dict[str, str], UserCode]:
    """Imports the rewards and then the other plug-ins, as a run would. Returns their identities by name, and files."""
    if not others and REWARDS.keys() >= set(setup.names):
        return {name: name for name in setup.names}, code

    async def start_and_stop() -> dict[str, Any]:
        worker = Worker(setup, code, env)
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
