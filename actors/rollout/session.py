"""Turns prompts into scored, journalled batches. It holds nothing that the journal can't rebuild."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from actors.rollout.client import Sampling
from actors.rollout.filling import Filler, insist_on_a_reward
from actors.rollout.fleet import Fleet, NeedsWeights
from actors.rollout.place import Version
from actors.rollout.sampler import Order, Sampler, gather
from tandem.algorithms.presets import Algorithm
from tandem.config.schema import RolloutConfig
from tandem.data.order import fitting
from tandem.data.prompts import Prompts
from tandem.errors import RunError
from tandem.rewards.pool import Scored
from tandem.run.checkpoints import Position
from tandem.run.journal import Journal
from tandem.sample import Sample

T = TypeVar("T")

EVAL_SAMPLES_PER_REQUEST = 32
EVAL_EPOCH = -1
PROBE_TOKENS = 16


@dataclass(frozen=True)
class Questions:
    """What to ask the servers, and how."""

    prompts: Prompts
    samples: int
    sampling: Sampling


@dataclass(frozen=True)
class Task:
    train: Questions | None
    held_out: Mapping[str, Questions]
    rollout: RolloutConfig
    algorithm: Algorithm
    seed: int
    shuffle: bool


@dataclass(frozen=True)
class Target:
    """A server that is to get weights."""

    id: str
    index: int
    url: str
    size: int


@dataclass(frozen=True)
class Work:
    """A batch or an evaluation. It goes on when whoever asked for it dies, and the next one who asks gets it."""

    kind: str
    step: int
    """Of the weights that it is sampled from."""
    task: asyncio.Task[Any]


class Session:
    def __init__(
        self, task: Task, fleet: Fleet, sampler: Sampler, journal: Journal, tell: Callable[[str], None]
    ) -> None:
        self._task, self.fleet, self._sampler, self.journal, self._tell = task, fleet, sampler, journal, tell
        self._filler = Filler(task.rollout.prompts, task.algorithm)
        self._work: Work | None = None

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

    async def evaluate(self, step: int) -> dict[str, list[Sample]]:
        async def all_sets() -> dict[str, list[Sample]]:
            names = list(self._task.held_out)
            return dict(zip(names, await gather(self._evaluate(name, step) for name in names), strict=True))

        return await self._do("evaluation", step, all_sets)

    async def wanting(self, version: Version) -> list[Target]:
        """The servers that should get these weights now. Those that are at work with equal ones are left to it."""
        if self._work and self._work.step != version.step:
            await self._drop_work()
        servers = await self.fleet.up()
        busy = self._running()
        return [
            Target(each.id, each.index, each.client.server.url, each.client.size)
            for each in servers
            if not (each.serves(version.step) and (busy or each.version == version))
        ]

    async def probe(self, ids: list[str], version: Version) -> dict[str, Sample]:
        """A short sample from each server."""
        train = self._task.train
        assert train
        order = Order(0, next(fitting(train.prompts, 0, seed=0, shuffle=False))[1])
        short = replace(train.sampling, max_tokens=min(PROBE_TOKENS, train.sampling.max_tokens))
        replies = await self.fleet.probe(
            ids, version, lambda client: client.generate([order.prompt.tokens], [0], short)
        )
        return {server.id: self._sampler.sample(order, reply) for server, reply in replies.items()}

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
        await self._sampler.rewards.close()
        await self.fleet.close()

    async def _drain(self) -> None:
        """Lets the batch in flight reach the journal, as long as a server can work on it."""
        if (work := self._running()) and work.kind == "batch":
            with suppress(RunError):
                await self._finish(work, lambda: not any(each.serves(work.step) for each in self.fleet.servers))
        await self._drop_work()

    def _running(self) -> Work | None:
        return self._work if self._work and not self._work.task.done() else None

    async def _do(self, kind: str, step: int, begin: Callable[[], Coroutine[Any, Any, T]]) -> T:
        if not self._work or (self._work.kind, self._work.step) != (kind, step):
            await self._drop_work()
            self._work = Work(kind, step, asyncio.create_task(begin()))
        return await self._finish(self._work, lambda: self.fleet.lacks(step))

    async def _finish(self, work: Work, stuck: Callable[[], bool]) -> Any:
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
        task, train, step = self._task, self._task.train, after.step + 1
        assert train
        await asyncio.to_thread(self.journal.set_aside, step)  # If there are later ones, they followed another.
        saved = await asyncio.to_thread(self.journal.read_groups, step)

        async def make(order: Order) -> list[Scored]:
            if order.group in saved:
                return list(map(Scored, saved[order.group]))
            group = await self._sampler.groups(after.step, [order], train.sampling)
            if not all(each.failure for each in group):
                await asyncio.to_thread(self.journal.write_group, step, [each.sample for each in group])
            return group

        samples = await self._filler.fill(
            partial(make, Order(draw.group, prompt, train.samples, (task.seed, draw.epoch)))
            for draw, prompt in fitting(train.prompts, after.next_group, task.seed, task.shuffle)
        )
        await asyncio.to_thread(self.journal.write, step, samples)
        return samples

    async def _evaluate(self, name: str, step: int) -> list[Sample]:
        asked = self._task.held_out[name]
        seeds = (self._task.seed, EVAL_EPOCH) if asked.sampling.temperature else None
        prompts = await asyncio.to_thread(asked.prompts.all_that_fit)
        orders = [Order(number, prompt, asked.samples, seeds) for number, prompt in enumerate(prompts)]
        size = max(1, EVAL_SAMPLES_PER_REQUEST // asked.samples)
        requests = (orders[at : at + size] for at in range(0, len(orders), size))
        parts = await gather(self._sampler.groups(step, request, asked.sampling) for request in requests)
        insist_on_a_reward(scored := [each for part in parts for each in part])
        samples = [each.sample for each in scored]
        await asyncio.to_thread(self.journal.write_evaluation, step, name, samples)
        return samples
