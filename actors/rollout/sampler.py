"""From a prompt to its scored group: in one request, or turn by turn under an agent."""

import asyncio
import itertools
import json
import sys
from collections.abc import Callable, Coroutine, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from actors.rollout.client import Sampling
from actors.rollout.fleet import Fleet, Home
from tandem.agents.talk import OutOfTokens, Talk
from tandem.data.order import sample_seed
from tandem.data.prompts import Prompt
from tandem.errors import RunError
from tandem.models.template import ChatTemplate
from tandem.plugins import users_traceback
from tandem.rewards.pool import RewardPool, Scored
from tandem.run import trace
from tandem.sample import Reply, Sample, Tokens

T = TypeVar("T")


@dataclass(frozen=True)
class Order:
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
    lead: Callable[[Talk], Coroutine[Any, Any, object]]
    seconds: float


class Interrupted(BaseException):
    """Carries the servers' failure out through an agent that would catch it."""


class Sampler:
    def __init__(self, fleet: Fleet, rewards: RewardPool, template: ChatTemplate, agent: Agent | None = None) -> None:
        self._fleet, self.rewards, self._template, self._agent = fleet, rewards, template, agent

    async def groups(self, steps: range, orders: Sequence[Order], sampling: Sampling) -> list[Scored]:
        """From the weights of any of `steps`. Without an agent, they all go to a server in one request."""
        if self._agent:
            scored = await gather(self._with_agent(steps, order, sampling) for order in orders)
        else:
            contexts = [order.prompt.tokens for order in orders for _ in range(order.size)]
            seeds = [order.seed(number) for order in orders for number in range(order.size)]
            replies = iter(await self._generate(steps, contexts, seeds, sampling, Home()))
            groups = [[self.sample(order, next(replies)) for _ in range(order.size)] for order in orders]
            with trace.span("score"):
                scored = await gather(map(self.rewards.score, groups))
        for each in (each for group in scored for each in group if each.failure):
            print(f"Left out {describe(each)}", file=sys.stderr)
        return [each for group in scored for each in group]

    def sample(self, order: Order, reply: Reply) -> Sample:
        return Sample(
            group=order.group,
            row=order.prompt.row.index,
            prompt=order.prompt.text,
            prompt_tokens=order.prompt.tokens,
            response=self._template.tokenizer.decode(reply.tokens.tolist()),
            response_tokens=reply.tokens,
            logprobs=reply.logprobs,
            finish_reason=reply.finish_reason,
            weight_version=reply.weight_version,
            later_versions=reply.later_versions,
            label=order.prompt.row.label,
            metadata=order.prompt.row.metadata,
        )

    async def _generate(
        self, steps: range, contexts: list[Tokens], seeds: list[int], sampling: Sampling, home: Home
    ) -> list[Reply]:
        """What a server breaks off, as it does for new weights, is continued, so that no token is sampled twice."""

        async def finish(reply: Reply, context: Tokens, seed: int) -> Reply:
            if not (left := sampling.max_tokens - len(reply.tokens)):
                return replace(reply, finish_reason="length")
            so_far, fresh_seed = np.concatenate([context, reply.tokens]), seed and seed ^ len(reply.tokens)
            [rest] = await self._generate(steps, [so_far], [fresh_seed], replace(sampling, max_tokens=left), home)
            return reply.continued(rest)

        replies = await self._fleet.generate(
            steps, lambda client: client.generate(contexts, seeds, sampling), len(contexts), home
        )
        aborted = [at for at, reply in enumerate(replies) if reply.finish_reason == "abort"]
        finished = await gather(finish(replies[at], contexts[at], seeds[at]) for at in aborted)
        for at, reply in zip(aborted, finished, strict=True):
            replies[at] = reply
        return replies

    async def _with_agent(self, steps: range, order: Order, sampling: Sampling) -> list[Scored]:
        home = Home()
        talks = await gather(self._talk(steps, order, number, sampling, home) for number in range(order.size))
        scored = iter(await self.rewards.score([each.sample for each in talks if not each.failure]))
        return [each if each.failure else next(scored) for each in talks]

    async def _talk(self, steps: range, order: Order, number: int, sampling: Sampling, home: Home) -> Scored:
        assert self._agent
        seconds, turns = self._agent.seconds, itertools.count()
        deadline = asyncio.timeout(seconds)

        async def generate(context: Tokens, max_tokens: int) -> Reply:
            deadline.reschedule(None)  # The servers' time is not the agent's.
            try:
                seed, limited = order.seed(number, next(turns)), replace(sampling, max_tokens=max_tokens)
                return (await self._generate(steps, [context], [seed], limited, home))[0]
            except RunError as error:
                raise Interrupted(error) from None
            finally:
                with suppress(RuntimeError):  # The agent has ended, and left this call behind.
                    deadline.reschedule(asyncio.get_running_loop().time() + seconds)

        talk = Talk(order.prompt, self._template, sampling.max_tokens, generate)
        try:
            async with deadline:
                await _lead(self._agent, talk)
            sample = talk.as_sample(order.group)
            json.dumps([sample.label, sample.metadata, sample.messages], ensure_ascii=False).encode()
            return Scored(sample, None if sample.num_own else "The agent never asked for a turn.")
        except Interrupted as carrier:
            raise carrier.args[0] from None
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if isinstance(error, asyncio.CancelledError) and (task := asyncio.current_task()) and task.cancelling():
                raise  # Otherwise it is one of the agent's own tasks that was cancelled.
            row, late = order.prompt.row, f"The agent asked for no turn in {seconds:g} seconds (rollout.agent_seconds)."
            plain: dict[str, Any] = {"label": row.label, "metadata": row.metadata, "messages": []}
            sample = replace(talk.as_sample(order.group), finish_reason="error", **plain)
            return Scored(sample, late if deadline.expired() else users_traceback(error))


async def _lead(agent: Agent, talk: Talk) -> None:
    """What ends an agent may come wrapped by its own TaskGroups."""
    try:
        await agent.lead(talk)
    except OutOfTokens:
        pass
    except BaseExceptionGroup as errors:
        if ours := errors.subgroup(Interrupted):
            first: BaseException = ours
            while isinstance(first, BaseExceptionGroup):
                first = first.exceptions[0]
            raise first from None
        if others := errors.split(OutOfTokens)[1]:
            raise others from None


def describe(failed: Scored) -> str:
    return f"row {failed.sample.row}, with the response {failed.sample.response[:200]!r}:\n{failed.failure}"


async def gather(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Their results in order. The first error cancels the rest, and is raised as itself."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]
