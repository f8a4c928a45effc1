"""Turns prompts into scored, journalled batches. It holds nothing that the journal can't rebuild."""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

from actors.rollout.dynamic_sampling import DynamicSampler, require_a_reward
from actors.rollout.sampler import GroupToSample, Sampler, gather
from actors.servers.client import Sampling
from actors.servers.fleet import Fleet, NeedsWeights
from actors.servers.monitor import WeightVersion
from tandem.algorithms.presets import Algorithm
from tandem.config.schema import RolloutConfig
from tandem.data.order import Draw, draw_prompts
from tandem.data.prompts import Prompt, Prompts
from tandem.rewards.pool import Scored
from tandem.run import trace
from tandem.run.checkpoints import Position
from tandem.run.journal import Journal
from tandem.sample import Sample
from tandem.system.errors import RunError

EVAL_SAMPLES_PER_REQUEST = 32
EVAL_EPOCH = -1
PROBE_TOKENS = 16


@dataclass(frozen=True)
class PromptSet:
    """What to ask the servers, and how."""

    prompts: Prompts
    samples: int
    sampling: Sampling


@dataclass(frozen=True)
class SessionSpec:
    train: PromptSet | None
    held_out: Mapping[str, PromptSet]
    rollout: RolloutConfig
    algorithm: Algorithm
    seed: int
    shuffle: bool
    last_step: int


@dataclass(frozen=True)
class SyncTarget:
    """A server that is to get weights."""

    id: str
    index: int
    url: str
    size: int


@dataclass(frozen=True, eq=False)
class RolloutTask:
    """A batch or an evaluation. It goes on when whoever asked for it dies, and the next one who asks gets it."""

    steps: range
    """Whose weights it may be sampled from."""
    task: asyncio.Task[Any]
    next_group: int | None = None
    """Where the next batch begins, if that is known beforehand."""

    @property
    def running(self) -> bool:
        return not self.task.done()


class Session:
    """Each batch is the next prompts in request, however long they take, so running ahead favours no short response."""

    def __init__(
        self, task: SessionSpec, fleet: Fleet, sampler: Sampler, journal: Journal, notify: Callable[[str], None]
    ) -> None:
        self._spec, self.fleet, self._sampler, self.journal, self._notify = task, fleet, sampler, journal, notify
        self._dynamic_sampler = DynamicSampler(task.rollout.prompts, task.algorithm)
        self._batches: dict[int, RolloutTask] = {}
        self._evaluation: RolloutTask | None = None
        self._last_written = -1
        """Saves listing the journal at each step."""

    async def has_begun(self, step: int) -> bool:
        return step in self.journal or (step in self._batches and self._batches[step].running)

    async def batch(self, after: Position) -> list[Sample]:
        """From the journal if it is there. Otherwise it is generated, and on disk before anyone sees it."""
        step = after.step + 1
        if step not in self._batches and step in self.journal:
            try:
                samples = await asyncio.to_thread(self.journal.read, step)
                await self._run_ahead(step, samples[-1].group + 1, after.step)
                return samples
            except RunError as error:
                self._notify(f"{error} That batch and the later ones are generated again.")
                await self.discard(step)
        await self._drop(lambda work: work is self._evaluation)
        if step not in self._batches:
            await self._drop(lambda _: True)
            if step - 1 != self._last_written and self.journal.last_step > step:  # Those followed another.
                await asyncio.to_thread(self.journal.set_aside, step)
        await self._run_ahead(after.step, after.next_group, after.step)
        work = self._batches[step]
        samples = await self._finish(work, lambda: self.fleet.lacks(work.steps))
        self._batches.pop(step, None)
        return samples

    async def evaluate(self, step: int) -> dict[str, list[Sample]]:
        async def all_sets() -> dict[str, list[Sample]]:
            names = list(self._spec.held_out)
            return dict(zip(names, await gather(self._evaluate(name, step) for name in names), strict=True))

        steps = range(step, step + 1)
        await self._drop(lambda work: work is self._evaluation and work.steps != steps)
        work = self._evaluation = self._evaluation or RolloutTask(steps, asyncio.create_task(all_sets()))
        return await self._finish(work, lambda: self.fleet.lacks(steps))

    async def servers_to_update(self, version: WeightVersion) -> list[SyncTarget]:
        """The servers that should get these weights now. Those that are at work with equal ones are left to it."""
        await self._drop(lambda work: version.step not in work.steps)
        servers, same = await self.fleet.up(), range(version.step, version.step + 1)
        busy = any(work.running for work in self._all_work())
        return [
            SyncTarget(each.id, each.index, each.client.server.url, each.client.size)
            for each in servers
            if not (each.serves(same) and (busy or each.version == version))
        ]

    async def probe(self, ids: list[str], version: WeightVersion) -> dict[str, Sample]:
        """A short sample from each server."""
        train = self._spec.train
        assert train
        request = GroupToSample(0, next(draw_prompts(train.prompts, 0, seed=0, shuffle=False))[1])
        short = replace(train.sampling, max_tokens=min(PROBE_TOKENS, train.sampling.max_tokens))
        replies = await self.fleet.probe(
            ids, version, lambda client: client.generate([request.prompt.tokens], [0], short)
        )
        return {server.id: self._sampler.sample(request, reply) for server, reply in replies.items()}

    async def discard(self, step: int) -> None:
        """Sets aside this batch and the later ones, and trusts no server until it has had weights again."""
        await self._drop(lambda _: True)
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
        """Lets the batches in flight reach the journal, as long as a server can work on them."""
        with suppress(Exception):  # One that failed is begun again. By then a full disk, say, may have room.
            for work in list(self._batches.values()):
                await self._finish(work, partial(self._none_serves, work.steps))
        await self._drop(lambda _: True)

    def _none_serves(self, steps: range) -> bool:
        return not any(server.serves(steps) for server in self.fleet.servers)

    def _all_work(self) -> list[RolloutTask]:
        return [*self._batches.values(), *filter(None, [self._evaluation])]

    async def _run_ahead(self, known: int, next_group: int | None, trained: int) -> None:
        """Begins each batch after `known` for which the weights of step `trained` are new enough."""
        last = min(trained + 1 + self._spec.rollout.max_staleness, self._spec.last_step)
        if last in self.journal:
            return
        for step in range(known + 1, last + 1):
            if step not in self._batches and step in self.journal:
                try:
                    next_group = (await asyncio.to_thread(self.journal.read, step))[-1].group + 1
                except RunError:
                    return  # It is generated again when its turn comes.
                continue
            if step not in self._batches:
                self._batches[step] = self._begin(step, next_group)
            next_group = self._batches[step].next_group

    def _begin(self, step: int, first_group: int | None) -> RolloutTask:
        task, steps, next_group = self._spec, range(step - 1 - self._spec.rollout.max_staleness, step), None
        earlier = self._batches.get(step - 1)
        if first_group is not None and task.rollout.max_staleness and not task.algorithm.dynamic_sampling:
            *_, (last, _) = islice(self._draws(first_group), task.rollout.prompts)
            next_group = last.group + 1
        return RolloutTask(
            steps, asyncio.create_task(self._generate_batch(step, steps, first_group, earlier)), next_group
        )

    def _draws(self, first_group: int) -> Iterator[tuple[Draw, Prompt]]:
        assert self._spec.train
        return draw_prompts(self._spec.train.prompts, first_group, self._spec.seed, self._spec.shuffle)

    async def _finish(self, work: RolloutTask, stuck: Callable[[], bool]) -> Any:
        watching = asyncio.create_task(self.fleet.until(stuck))
        try:
            await asyncio.wait([work.task, watching], return_when=asyncio.FIRST_COMPLETED)
        finally:
            watching.cancel()
        if not work.task.done():
            raise watching.exception() or NeedsWeights()
        if work.task.cancelled():
            raise RunError(f"The work after step {work.steps[-1]} was dropped for other work.")
        return work.task.result()

    async def _drop(self, chosen: Callable[[RolloutTask], bool]) -> None:
        dropped = list(filter(chosen, self._all_work()))
        self._batches = {step: work for step, work in self._batches.items() if work not in dropped}
        self._evaluation = None if self._evaluation in dropped else self._evaluation
        for work in dropped:
            work.task.cancel()
        await asyncio.gather(*(work.task for work in dropped), return_exceptions=True)

    async def _generate_batch(
        self, step: int, steps: range, first: int | None, earlier: RolloutTask | None
    ) -> list[Sample]:
        task, train = self._spec, self._spec.train
        assert train
        if first is None:  # With dynamic sampling, only the batch before can tell.
            assert earlier
            first = (await asyncio.shield(earlier.task))[-1].group + 1
        saved = await asyncio.to_thread(self.journal.read_groups, step)

        async def make(request: GroupToSample) -> list[Scored]:
            if request.group in saved:
                return list(map(Scored, saved[request.group]))
            group = await self._sampler.filtered(await self._sampler.groups(steps, [request], train.sampling))
            if not all(each.failure for each in group):
                with trace.span("journal"):
                    await asyncio.to_thread(self.journal.write_group, step, [each.sample for each in group])
            return group

        with trace.span("batch", step=step):
            samples = await self._dynamic_sampler.fill(
                partial(make, GroupToSample(draw.group, prompt, train.samples, (task.seed, draw.epoch)))
                for draw, prompt in self._draws(first)
            )
        if earlier:  # The journal has no gaps.
            await asyncio.shield(earlier.task)
        with trace.span("journal"):
            await asyncio.to_thread(self.journal.write, step, samples)
        self._last_written = step
        return samples

    async def _evaluate(self, name: str, step: int) -> list[Sample]:
        asked = self._spec.held_out[name]
        seeds = (self._spec.seed, EVAL_EPOCH) if asked.sampling.temperature else None
        prompts = await asyncio.to_thread(asked.prompts.all_that_fit)
        requests = [GroupToSample(number, prompt, asked.samples, seeds) for number, prompt in enumerate(prompts)]
        size = max(1, EVAL_SAMPLES_PER_REQUEST // asked.samples)
        chunks = (requests[at : at + size] for at in range(0, len(requests), size))
        parts = await gather(self._sampler.groups(range(step, step + 1), chunk, asked.sampling) for chunk in chunks)
        require_a_reward(scored := [each for part in parts for each in part])
        samples = [each.sample for each in scored]
        await asyncio.to_thread(self.journal.write_evaluation, step, name, samples)
        return samples
