"""Turns prompts into scored, journalled batches. It holds nothing that the journal can't rebuild."""

import asyncio
import dataclasses
import sys
from collections.abc import Callable, Coroutine, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from actors.rollout.client import Reply, Sampling
from actors.rollout.fleet import Fleet, NeedsWeights
from actors.rollout.place import Version
from tandem.config.schema import RolloutConfig
from tandem.data.order import draws, sample_seed
from tandem.data.prompts import Prompt
from tandem.errors import RunError
from tandem.models.tokenizer import Tokenizer
from tandem.rewards.pool import RewardError, RewardPool
from tandem.run.checkpoints import Position
from tandem.run.journal import Journal
from tandem.sample import Sample

T = TypeVar("T")

EVAL_PROMPTS_PER_REQUEST = 32
PROBE_TOKENS = 16


@dataclass(frozen=True)
class Task:
    """What to ask the servers, and how."""

    train: Sequence[Prompt]
    held_out: Sequence[Prompt]
    tokenizer: Tokenizer
    rollout: RolloutConfig
    seed: int
    shuffle: bool
    sampling: Sampling


@dataclass(frozen=True)
class Target:
    """A server that is to get weights."""

    id: str
    index: int
    url: str
    size: int


@dataclass(frozen=True)
class Order:
    """One sample to generate."""

    group: int
    prompt: Prompt
    seed: int


@dataclass(frozen=True)
class Work:
    """A batch or an evaluation. It goes on when whoever asked for it dies, and the next one who asks gets it."""

    kind: str
    step: int
    """Of the weights that it is sampled from."""
    task: asyncio.Task[list[Sample]]


class Session:
    def __init__(
        self, task: Task, fleet: Fleet, rewards: RewardPool, journal: Journal, tell: Callable[[str], None]
    ) -> None:
        self._task, self.fleet, self._rewards, self.journal, self._tell = task, fleet, rewards, journal, tell
        self._work: Work | None = None
        self._longest = max(len(each.tokens) for each in (*task.train, *task.held_out)) + task.sampling.max_tokens

    def has_begun(self, step: int) -> bool:
        work = self._running()
        return step in self.journal or bool(work and (work.kind, work.step) == ("batch", step - 1))

    async def batch(self, after: Position) -> list[Sample]:
        """From the journal if it is there. Otherwise it is generated, and on disk before anyone sees it."""
        step = after.step + 1
        if step in self.journal:
            try:
                return await asyncio.to_thread(self.journal.read, step)
            except RunError as error:
                self._tell(f"{error} That batch and the later ones are generated again.")
                await self.discard(step)
        return await self._do("batch", after.step, lambda: self._generate_batch(after))

    async def evaluate(self, step: int) -> list[Sample]:
        """One greedy response to each held-out prompt."""
        orders = [Order(number, prompt, seed=0) for number, prompt in enumerate(self._task.held_out)]
        requests = [
            orders[at : at + EVAL_PROMPTS_PER_REQUEST] for at in range(0, len(orders), EVAL_PROMPTS_PER_REQUEST)
        ]
        greedy = dataclasses.replace(self._task.sampling, temperature=0)
        return await self._do("evaluation", step, lambda: self._collect(step, requests, greedy))

    async def wanting(self, version: Version) -> list[Target]:
        """The servers that should get these weights now. Those that are at work with equal ones are left to it."""
        if self._work and self._work.step != version.step:
            await self._drop_work()
        servers = await self.fleet.up()
        busy = self._running()
        for client in (server.client for server in servers):
            if client.max_length and client.max_length < self._longest:
                raise RunError(
                    f"The server at {client.server.url} has room for {client.max_length} tokens a request, but the "
                    f"longest prompt and rollout.max_tokens come to {self._longest}. Give it more context or memory."
                )
        return [
            Target(each.id, each.index, each.client.server.url, each.client.size)
            for each in servers
            if not (each.serves(version.step) and (busy or each.version == version))
        ]

    async def probe(self, ids: list[str], version: Version) -> dict[str, Sample]:
        """A short sample from each server."""
        order, sampling = Order(0, self._task.train[0], seed=0), self._task.sampling
        short = dataclasses.replace(sampling, max_tokens=min(PROBE_TOKENS, sampling.max_tokens))
        replies = await self.fleet.probe(
            ids, version, lambda client: client.generate([order.prompt.tokens], [0], short)
        )
        return {server.id: self._sample(order, reply) for server, reply in replies.items()}

    async def discard(self, step: int) -> None:
        """Sets aside this batch and the later ones, and trusts no server until it has had weights again."""
        await self._drop_work()
        self.fleet.distrust()
        await asyncio.to_thread(self.journal.set_aside, step - 1)

    async def sleep(self) -> None:
        """Ends the servers' turn on GPUs that they share with the trainer."""
        await self._drain()
        await self.fleet.sleep()

    async def close(self) -> None:
        await self._drain()
        await self._rewards.close()
        await self.fleet.close()

    async def _drain(self) -> None:
        """Lets the batch in flight reach the journal, as long as a server can work on it."""
        if (work := self._running()) and work.kind == "batch":
            with suppress(RunError):
                await self._finish(work, lambda: not any(each.serves(work.step) for each in self.fleet.servers))
        await self._drop_work()

    def _running(self) -> Work | None:
        return self._work if self._work and not self._work.task.done() else None

    async def _do(self, kind: str, step: int, begin: Callable[[], Coroutine[Any, Any, list[Sample]]]) -> list[Sample]:
        if not self._work or (self._work.kind, self._work.step) != (kind, step):
            await self._drop_work()
            self._work = Work(kind, step, asyncio.create_task(begin()))
        return await self._finish(self._work, lambda: self.fleet.lacks(step))

    async def _finish(self, work: Work, stuck: Callable[[], bool]) -> list[Sample]:
        watching = asyncio.create_task(self.fleet.until(stuck))
        try:
            await asyncio.wait([work.task, watching], return_when=asyncio.FIRST_COMPLETED)
        finally:
            watching.cancel()
        if not work.task.done():
            raise watching.exception() or NeedsWeights()
        if work.task.cancelled():
            raise RunError(f"The {work.kind} after step {work.step} was dropped for other work.")
        return work.task.result()

    async def _drop_work(self) -> None:
        work, self._work = self._work, None
        if work:
            work.task.cancel()
            await asyncio.gather(work.task, return_exceptions=True)

    async def _generate_batch(self, after: Position) -> list[Sample]:
        task, step = self._task, after.step + 1
        await asyncio.to_thread(self.journal.set_aside, step)  # If there are later ones, they followed another.
        groups = await asyncio.to_thread(self.journal.read_groups, step)
        requests = []
        for draw in draws(after.next_group, task.rollout.prompts, len(task.train), task.seed, task.shuffle):
            prompt = task.train[draw.index]
            seeds = (sample_seed(task.seed, draw.epoch, prompt.row.index, n) for n in range(task.rollout.samples))
            requests += [] if draw.group in groups else [[Order(draw.group, prompt, seed) for seed in seeds]]
        fresh = await self._collect(after.step, requests, task.sampling, keep=True, alone=not groups)
        samples = sorted([*fresh, *(each for group in groups.values() for each in group)], key=lambda each: each.group)
        await asyncio.to_thread(self.journal.write, step, samples)
        return samples

    async def _collect(
        self, step: int, requests: list[list[Order]], sampling: Sampling, *, keep: bool = False, alone: bool = True
    ) -> list[Sample]:
        """With `keep`, each group is saved as it is finished. If they are `alone`, some sample must have a reward."""
        failures: list[str] = []

        async def score(sample: Sample) -> Sample:
            try:
                return dataclasses.replace(sample, reward=await self._rewards.score(sample))
            except RewardError as error:
                failures.append(f"row {sample.row}, with the response {sample.response[:200]!r}:\n{error}")
                print(f"The reward failed on {failures[-1]}", file=sys.stderr)
                return sample

        async def generate_and_score(orders: list[Order]) -> list[Sample]:
            prompts, seeds = [order.prompt.tokens for order in orders], [order.seed for order in orders]
            replies = await self.fleet.generate(step, lambda client: client.generate(prompts, seeds, sampling))
            samples = await _all(score(self._sample(*each)) for each in zip(orders, replies, strict=True))
            if keep and any(sample.reward is not None for sample in samples):
                await asyncio.to_thread(self.journal.write_group, step + 1, samples)
            return samples

        samples = [sample for part in await _all(map(generate_and_score, requests)) for sample in part]
        if alone and len(failures) == len(samples):
            raise RunError(f"The reward failed on all {len(samples)} samples. The first was {failures[0]}")
        return samples

    def _sample(self, order: Order, reply: Reply) -> Sample:
        return Sample(
            group=order.group,
            row=order.prompt.row.index,
            prompt=order.prompt.text,
            prompt_tokens=order.prompt.tokens,
            response=self._task.tokenizer.decode(reply.tokens.tolist()),
            response_tokens=reply.tokens,
            logprobs=reply.logprobs,
            finish_reason=reply.finish_reason,
            weight_version=reply.weight_version,
            label=order.prompt.row.label,
            metadata=order.prompt.row.metadata,
        )


async def _all(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Their results in order. The first error cancels the rest, and is raised as itself."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]
