"""Has the teacher score a group's tokens, before the group is journalled."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

import numpy as np

from actors.servers.client import ServerClient, ServerError, ServerInfo, TooLong
from actors.servers.fleet import Request
from actors.servers.monitor import ServerLimits
from tandem.columns import TEACHER_LOGPROBS
from tandem.images.processor import Images
from tandem.models.architecture import Architecture
from tandem.rewards.pool import Scored
from tandem.run import trace
from tandem.sample import Reply, Sample
from tandem.system.errors import RunError
from tandem.system.messages import Recovery

LONGEST_PAUSE = 10


class Teacher(Protocol):
    async def ask(self, request: Request, size: int = 1) -> list[Reply]: ...
    async def close(self) -> None: ...


class RemoteTeacher:
    """The server of `teacher.url`. Others may use it too, so it gets nothing but requests to score."""

    def __init__(self, server: ServerInfo, limits: ServerLimits, notify: Callable[[str], None]) -> None:
        self._client = ServerClient(server, limits.timeout_seconds, limits.hang_seconds)
        self._seconds, self._notify, self._is_away, self._is_described = limits.timeout_seconds, notify, False, False
        self._turn = asyncio.Semaphore(limits.samples_per_server)

    async def ask(self, request: Request, size: int = 1) -> list[Reply]:
        deadline, pause = time.monotonic() + self._seconds, 0.5
        while True:
            try:
                async with self._turn:
                    if not self._is_described:
                        await self._client.describe()
                    replies, self._is_away, self._is_described = await request(self._client), False, True
                    return replies
            except ServerError as error:
                if time.monotonic() > deadline:
                    raise RunError(f"The teacher was away for rollout.timeout_seconds. {error}") from None
                if not self._is_away:
                    self._notify(Recovery(f"The teacher: {error} Waiting for it."))
                self._is_away = True
            await asyncio.sleep(pause := min(2 * pause, LONGEST_PAUSE))

    async def close(self) -> None:
        await self._client.close()


async def with_teacher_logprobs(
    teacher: Teacher, group: list[Scored], model: Architecture | None, images: Images | None = None
) -> list[Scored]:
    """Adds the column to each sequence of the samples that have a reward. `model` is the teacher's, if it is known.

    A group that the teacher has no room or no token for is left out.
    """
    wanted = [
        each for one in group if one.sample.reward is not None for each in one.sample.sequences if each.num_trained
    ]
    if not wanted:
        return group
    tokens = [np.concatenate([each.prompt_tokens, each.response_tokens]) for each in wanted]
    try:
        if model and (longest := max(map(len, tokens))) >= model.context_length:
            raise TooLong(f"a sequence has {longest} tokens, and its context is {model.context_length}.")
        if model and (largest := max(each.max() for each in tokens)) >= model.vocab_size:
            raise TooLong(f"the token {largest} only pads the student's vocabulary.")
        starts = [len(each.prompt_tokens) for each in wanted]
        with trace.span("teacher"):
            replies = await teacher.ask(lambda client: client.score(tokens, starts, images), len(wanted))
    except TooLong as error:
        return [Scored(replace(each.sample, reward=None), f"The teacher can't score it: {error}") for each in group]
    scores = {sequence: reply.logprobs for sequence, reply in zip(wanted, replies, strict=True)}

    def taught(sample: Sample) -> Sample:
        columns = sample.columns | ({TEACHER_LOGPROBS: scores[sample]} if sample in scores else {})
        return replace(sample, columns=columns, other_sequences=list(map(taught, sample.other_sequences)))

    return [each._replace(sample=taught(each.sample)) for each in group]
