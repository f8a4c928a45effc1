"""Generates and scores a prompt's group of samples: in one request, or turn by turn under an agent."""

import asyncio
import inspect
import sys
from collections.abc import Awaitable, Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

from actors.agents.pool import AgentPool
from actors.agents.protocol import EpisodeResult, EpisodeSpec, TurnRequest
from actors.rollout.episodes import EpisodeServer, TurnJournal
from actors.rollout.generation import Continuation, Generator, gather
from actors.servers.client import Sampling, TooLong
from actors.servers.fleet import Fleet
from actors.servers.router import Affinity
from tandem.agents.episode import EpisodeLimits
from tandem.algorithms.advantages import KEPT
from tandem.data.order import sample_seed
from tandem.data.prompts import Prompt, Prompts
from tandem.plugins import users_traceback
from tandem.rewards.pool import RewardPool, Scored
from tandem.run import trace
from tandem.sample import Reply, Sample
from tandem.system.messages import count

Filter = Callable[[list[Sample]], Any]


@dataclass(frozen=True)
class PromptSet:
    """A training source or an evaluation set, with how its prompts are sampled and scored."""

    prompts: Prompts
    samples: int
    sampling: Sampling
    name: str = ""
    reward: str | None = None
    agent: str | None = None
    max_sequences: int = 1
    ask_teacher: Callable[[list[Scored]], Awaitable[list[Scored]]] | None = None

    def limits(self, prompt: Prompt) -> EpisodeLimits:
        """A prompt that an agent makes may be as long as a row's could, and leave less room for the response."""
        max_tokens, context = self.sampling.max_tokens, self.prompts.model.context_length
        max_length = max(len(prompt.tokens) + max_tokens, min(self.prompts.limit + max_tokens, context - 2))
        return EpisodeLimits(max_tokens, max_length, self.max_sequences)


@dataclass(frozen=True)
class GroupToSample:
    """One group to generate."""

    group: int
    prompt: Prompt
    seeds: tuple[int, int] | None = None
    """The run's seed and the epoch. Greedy decoding has none."""
    turns: TurnJournal = field(default_factory=TurnJournal)

    def seed(self, sample: int, turn: int | str = 0) -> int:
        return sample_seed(*self.seeds, self.prompt.row.index, sample, turn) if self.seeds else 0


@dataclass
class Sampler:
    fleet: Fleet
    rewards: RewardPool
    agents: AgentPool | None = None
    group_filter: Filter | None = None
    before_scoring: Callable[[], Awaitable[None]] | None = None
    notify: Callable[[str], None] = print
    num_lost: int = 0

    async def groups(self, steps: range, task: PromptSet, requests: Sequence[GroupToSample]) -> list[Scored]:
        """Generates and scores groups with the weights of any of `steps`. Without an agent, it is one request."""
        if task.agent:
            scored = await gather(self._with_agent(steps, task, request) for request in requests)
        else:
            wanted = [
                Continuation(each.prompt.tokens, each.seed(number), (each.group, number))
                for each in requests
                for number in range(task.samples)
            ]
            generator = Generator(self.fleet, steps, task.sampling, task.prompts.text_of, turns=requests[0].turns)
            replies = iter(await generator.complete(wanted))
            groups = [[self.sample(task, each, next(replies)) for _ in range(task.samples)] for each in requests]
            scored = await gather(self._score(task, group) for group in groups)
        if task.ask_teacher:
            scored = [await task.ask_teacher(group) for group in scored]
        for each in (each for group in scored for each in group if each.failure):
            outcome = "Left out" if each.sample.reward is None else f"Gave {each.sample.reward:g} to"
            print(f"{outcome} {describe(each)}", file=sys.stderr)
        return [each for group in scored for each in group]

    async def filtered(self, group: list[Scored]) -> list[Scored]:
        """Adds the verdict of `algorithm.filter` to the group's samples, so that the journal keeps it."""
        if not (self.group_filter and (samples := [each.sample for each in group if each.sample.reward is not None])):
            return group
        try:
            verdict = self.group_filter(samples)
            kept = {KEPT: float(bool(await verdict if inspect.isawaitable(verdict) else verdict))}
        except Exception as error:
            failure = f"The filter, algorithm.filter, failed on its group:\n{users_traceback(error)}"
            group = [Scored(replace(each.sample, reward=None), failure) for each in group]
            print(f"Left out {describe(group[0])}", file=sys.stderr)
            return group
        return [each._replace(sample=replace(each.sample, parts=each.sample.parts | kept)) for each in group]

    def sample(self, task: PromptSet, request: GroupToSample, reply: Reply) -> Sample:
        return request.prompt.as_sample(request.group, reply, task.prompts.text_of(reply.tokens), task.name)

    async def close(self) -> None:
        await asyncio.gather(self.rewards.close(), *[self.agents.close()] if self.agents else [])

    async def _score(self, task: PromptSet, group: list[Sample], *returned: Any) -> list[Scored]:
        if self.before_scoring:
            await self.before_scoring()
        with trace.span("score"):
            return await self.rewards.score(group, task.reward, *returned)

    async def _with_agent(self, steps: range, task: PromptSet, request: GroupToSample) -> list[Scored]:
        affinity, row = Affinity(), request.prompt.row
        results = await gather(self._episode(steps, task, request, number, affinity) for number in range(task.samples))
        group, unscored = list[Scored](), dict[int, Any]()
        for at, result in enumerate(results):
            sample = result.sample or self.sample(task, request, Reply.empty("error"))
            sample = replace(sample, group=request.group, source=task.name)
            if result.failure:
                sample = replace(sample, label=row.label, metadata=row.metadata)
            elif sample.reward is None:
                unscored[at] = result.score
            else:  # A hook in slime's form has scored its own sample.
                sample = replace(sample, parts={"accuracy": float(sample.reward >= 1)})
            group.append(Scored(sample, result.failure))
        scored = await self._score(task, [group[at].sample for at in unscored], list(unscored.values()))
        return list((dict(enumerate(group)) | dict(zip(unscored, scored, strict=True))).values())

    async def _episode(
        self, steps: range, task: PromptSet, request: GroupToSample, number: int, affinity: Affinity
    ) -> EpisodeResult:
        assert self.agents and task.agent

        async def generate(turn: TurnRequest) -> Reply:
            stop = task.sampling.stop + turn.stop
            sampling = replace(task.sampling, max_tokens=turn.max_tokens, stop=stop, num_fed=turn.num_fed)
            wanted = Continuation(turn.context, request.seed(number, turn.key))
            return (await Generator(self.fleet, steps, sampling, task.prompts.text_of, affinity).complete([wanted]))[0]

        place, prompt = (request.group, number), request.prompt
        spec = EpisodeSpec(task.agent, prompt, place, task.limits(prompt), task.sampling.stop_tokens)
        with closing(EpisodeServer(place, request.turns, generate)) as server:
            try:
                result = await self.agents.run(spec, server.serve)
            except TooLong as error:
                result = EpisodeResult(failure=str(error))
        if result.failure:
            self.num_lost += 1
            if self.num_lost.bit_count() == 1:
                lines = result.failure.strip().splitlines()
                cause = next((line for line in lines if not line.startswith(" ")), lines[-1])[:300]
                where, so_far = task.prompts.rows.where(prompt.row), count(self.num_lost, "episode")
                self.notify(f"An episode of {where} is left out ({so_far} so far): {cause.removesuffix(' It was at:')}")
        return result


def describe(failed: Scored) -> str:
    sample = failed.sample
    row = f"row {sample.row}{f' of {sample.source}' * bool(sample.source)}"
    return f"{row}, with the response {sample.response[:200]!r}:\n{failed.failure}"
