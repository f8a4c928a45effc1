"""Generates and scores a prompt's group of samples: in one request, or turn by turn under an agent."""

import asyncio
import inspect
import itertools
import json
import math
import sys
from collections.abc import Callable, Coroutine, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import Any, TypeVar

import numpy as np

from actors.servers.client import Sampling
from actors.servers.fleet import Affinity, Fleet
from tandem.agents.talk import OutOfTokens, Talk
from tandem.algorithms.advantages import KEPT
from tandem.data.order import sample_seed
from tandem.data.prompts import Prompt, Prompts
from tandem.plugins import users_traceback
from tandem.rewards.pool import RewardPool, Scored
from tandem.run import trace
from tandem.sample import LOGPROBS, Reply, Sample, Tokens, pad_columns
from tandem.system.errors import RunError

T = TypeVar("T")
Filter = Callable[[list[Sample]], Any]


@dataclass(frozen=True)
class GroupToSample:
    """One group to generate."""

    group: int
    prompt: Prompt
    size: int = 1
    seeds: tuple[int, int] | None = None
    """The run's seed and the epoch. Greedy decoding has none."""

    def seed(self, sample: int, turn: int = 0) -> int:
        return sample_seed(*self.seeds, self.prompt.row.index, sample, turn) if self.seeds else 0


@dataclass(frozen=True)
class Agent:
    run: Callable[[Talk], Coroutine[Any, Any, object]]
    seconds: float


class ServersFailed(BaseException):
    """Carries the servers' failure out through an agent that would catch it."""


class Sampler:
    def __init__(
        self,
        fleet: Fleet,
        rewards: RewardPool,
        prompts: Prompts,
        agent: Agent | None = None,
        group_filter: Filter | None = None,
    ) -> None:
        """`prompts` is used only for its tokenizer and chat template."""
        self._fleet, self.rewards, self._prompts = fleet, rewards, prompts
        self._agent, self._group_filter = agent, group_filter

    async def groups(self, steps: range, requests: Sequence[GroupToSample], sampling: Sampling) -> list[Scored]:
        """Generates and scores groups with the weights of any of `steps`. Without an agent, it is one request."""
        if self._agent:
            scored = await gather(self._with_agent(steps, request, sampling) for request in requests)
        else:
            contexts = [request.prompt.tokens for request in requests for _ in range(request.size)]
            seeds = [request.seed(number) for request in requests for number in range(request.size)]
            replies = iter(await self._generate(steps, contexts, seeds, sampling, Affinity()))
            groups = [[self.sample(request, next(replies)) for _ in range(request.size)] for request in requests]
            with trace.span("score"):
                scored = await gather(map(self.rewards.score, groups))
        for each in (each for group in scored for each in group if each.failure):
            print(f"Left out {describe(each)}", file=sys.stderr)
        return [each for group in scored for each in group]

    async def filtered(self, group: list[Scored]) -> list[Scored]:
        """Adds the verdict of `algorithm.filter` to the group's samples, so that the journal keeps it."""
        if not (self._group_filter and (samples := [each.sample for each in group if not each.failure])):
            return group
        try:
            verdict = self._group_filter(samples)
            kept = {KEPT: float(bool(await verdict if inspect.isawaitable(verdict) else verdict))}
        except Exception as error:
            raise RunError(f"algorithm.filter failed on row {samples[0].row}:\n{users_traceback(error)}") from None
        return [each._replace(sample=replace(each.sample, parts=each.sample.parts | kept)) for each in group]

    def sample(self, request: GroupToSample, reply: Reply) -> Sample:
        return request.prompt.as_sample(request.group, reply, self._prompts.text_of(reply.tokens.tolist()))

    async def _generate(
        self, steps: range, contexts: list[Tokens], seeds: list[int], sampling: Sampling, affinity: Affinity
    ) -> list[Reply]:
        """Continues each reply that a server aborts, as it does for a weight sync, so no token is sampled twice."""

        async def finish(reply: Reply, context: Tokens, seed: int) -> Reply:
            if not (left := sampling.max_tokens - len(reply.tokens)):
                return replace(reply, finish_reason="length")
            so_far, fresh_seed = np.concatenate([context, reply.tokens]), seed and seed ^ len(reply.tokens)
            [rest] = await self._generate(steps, [so_far], [fresh_seed], replace(sampling, max_tokens=left), affinity)
            return reply.continued(rest)

        replies = await self._fleet.generate(
            steps, lambda client: client.generate(contexts, seeds, sampling), len(contexts), affinity
        )
        aborted = [at for at, reply in enumerate(replies) if reply.finish_reason == "abort"]
        finished = await gather(finish(replies[at], contexts[at], seeds[at]) for at in aborted)
        for at, reply in zip(aborted, finished, strict=True):
            replies[at] = reply
        return replies

    async def _with_agent(self, steps: range, request: GroupToSample, sampling: Sampling) -> list[Scored]:
        affinity = Affinity()
        results = await gather(self._talk(steps, request, number, sampling, affinity) for number in range(request.size))
        unscored = [at for at, each in enumerate(results) if not each.failure and each.sample.reward is None]
        for at, scored in zip(unscored, await self.rewards.score([results[at].sample for at in unscored]), strict=True):
            results[at] = scored
        return _with_one_prompt(results)

    async def _talk(
        self, steps: range, request: GroupToSample, number: int, sampling: Sampling, affinity: Affinity
    ) -> Scored:
        assert self._agent
        seconds, turns, group, row = self._agent.seconds, itertools.count(), request.group, request.prompt.row
        deadline = asyncio.timeout(seconds)

        async def generate(context: Tokens, max_tokens: int) -> Reply:
            deadline.reschedule(None)  # Waiting for the servers doesn't count against the agent's deadline.
            try:
                seed, limited = request.seed(number, next(turns)), replace(sampling, max_tokens=max_tokens)
                return (await self._generate(steps, [context], [seed], limited, affinity))[0]
            except RunError as error:
                raise ServersFailed(error) from None
            finally:
                with suppress(RuntimeError):  # The agent has ended, and left this call behind.
                    deadline.reschedule(asyncio.get_running_loop().time() + seconds)

        talk = Talk(request.prompt, self._prompts, sampling.max_tokens, generate, (group, number))
        try:
            async with deadline:
                result = await _run_agent(self._agent, talk)
            sample = replace(result, group=group) if isinstance(result, Sample) else talk.as_sample(group)
            if sample.reward is not None:
                if not math.isfinite(sample.reward):
                    raise ValueError(f"The agent's reward is {sample.reward}.")
                sample = replace(sample, parts={"accuracy": float(sample.reward >= 1)})
            json.dumps([sample.label, sample.metadata, sample.messages], ensure_ascii=False).encode()
            if not sample.num_trained:
                return Scored(replace(sample, reward=None), "The agent never asked for a turn.")
            return Scored(sample)
        except ServersFailed as carrier:
            raise carrier.args[0] from None
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if isinstance(error, asyncio.CancelledError) and (task := asyncio.current_task()) and task.cancelling():
                raise  # Otherwise it is one of the agent's own tasks that was cancelled.
            late = f"The agent asked for no turn in {seconds:g} seconds (rollout.agent_seconds)."
            plain: dict[str, Any] = {"label": row.label, "metadata": row.metadata, "messages": []}
            sample = replace(talk.as_sample(group), finish_reason="error", **plain)
            return Scored(sample, late if deadline.expired() else users_traceback(error))


async def _run_agent(agent: Agent, talk: Talk) -> object:
    """Runs the agent, and unwraps our exceptions from its TaskGroups. The agent may return a Sample of its own."""
    try:
        return await agent.run(talk)
    except OutOfTokens:
        pass
    except BaseExceptionGroup as errors:
        if ours := errors.subgroup(ServersFailed):
            first: BaseException = ours
            while isinstance(first, BaseExceptionGroup):
                first = first.exceptions[0]
            raise first from None
        if others := errors.split(OutOfTokens)[1]:
            raise others from None
    return None


def _with_one_prompt(group: list[Scored]) -> list[Scored]:
    """Gives a group one prompt, as the trainer needs: where an agent's prompts differ, the rest joins the response."""
    prompts = [each.sample.prompt_tokens.tolist() for each in group if not each.failure]
    if not (size := len(commonprefix(prompts))) and prompts:  # noqa: RUF071 (of tokens)
        raise RunError("The agent gave the samples of one group prompts that don't even begin alike.")

    def shifted(sample: Sample) -> Sample:
        rest = sample.prompt_tokens[size:]
        columns = pad_columns(sample.columns, len(rest))
        assert sample.mask is not None
        return replace(
            sample,
            prompt_tokens=sample.prompt_tokens[:size],
            response_tokens=np.append(rest, sample.response_tokens),
            logprobs=columns[LOGPROBS],
            columns=columns,
            mask=np.pad(sample.mask, (len(rest), 0)),
            later_versions=[(first + len(rest), version) for first, version in sample.later_versions],
        )

    return [
        each if each.failure or len(each.sample.prompt_tokens) == size else Scored(shifted(each.sample))
        for each in group
    ]


def describe(failed: Scored) -> str:
    return f"row {failed.sample.row}, with the response {failed.sample.response[:200]!r}:\n{failed.failure}"


async def gather(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Like asyncio.gather, but the first error cancels the other coroutines."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]
