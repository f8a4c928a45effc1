"""Turns prompts into scored, journalled batches. It holds nothing that the journal can't rebuild."""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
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
    """A data set, with the number of samples for each prompt and how they are sampled."""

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
    """A server that needs new weights."""

    id: str
    index: int
    url: str
    size: int


@dataclass(frozen=True, eq=False)
class Rollout:
    """A batch or an evaluation being generated. It goes on if the job dies, and the next job picks it up."""

    steps: range
    """The steps whose weights it may be sampled from."""
    task: asyncio.Task[Any]
    next_group: int | None = None
    """The next batch's first group, if that is known beforehand."""

    @property
    def running(self) -> bool:
        return not self.task.done()


class Session:
    """A batch is always the next prompts in order, however long they take, so running ahead favours no short ones."""

    def __init__(
        self, spec: SessionSpec, fleet: Fleet, sampler: Sampler, journal: Journal, notify: Callable[[str], None]
    ) -> None:
        self._spec, self.fleet, self._sampler, self.journal, self._notify = spec, fleet, sampler, journal, notify
        self._dynamic_sampler = DynamicSampler(spec.rollout.prompts, spec.algorithm)
        self._batches: dict[int, Rollout] = {}
        self._evaluation: Rollout | None = None
        self._last_written = -1
        """The last step that this session journalled. Knowing it saves listing the journal at each step."""
        self._in_order = partial(asyncio.get_running_loop().run_in_executor, ThreadPoolExecutor(1))
        """One thread does the journal's work. A cancelled write goes on, and must not land after a `set_aside`."""

    async def has_begun(self, step: int) -> bool:
        return step in self.journal or (step in self._batches and self._batches[step].running)

    async def batch(self, after: Position) -> list[Sample]:
        """Returns the next batch: from the journal if it is there, or else generated and journalled first."""
        step = after.step + 1
        if step not in self._batches and step in self.journal:
            try:
                samples = await self._in_order(self.journal.read, step)
                await self._run_ahead(step, samples[-1].group + 1, after.step)
                return samples
            except RunError as error:
                self._notify(f"{error} That batch and the later ones are generated again.")
                await self.discard(step)
        await self._cancel(lambda rollout: rollout is self._evaluation)
        if step not in self._batches:
            await self._cancel(lambda _: True)
            if step - 1 != self._last_written and self.journal.last_step > step:  # They have no predecessor.
                await self._in_order(self.journal.set_aside, step)
        await self._run_ahead(after.step, after.next_group, after.step)
        rollout = self._batches[step]
        samples = await self._finish(rollout, lambda: self.fleet.needs_weights(rollout.steps))
        self._batches.pop(step, None)
        return samples

    async def evaluate(self, step: int) -> dict[str, list[Sample]]:
        async def all_sets() -> dict[str, list[Sample]]:
            names = list(self._spec.held_out)
            return dict(zip(names, await gather(self._evaluate(name, step) for name in names), strict=True))

        steps = range(step, step + 1)
        await self._cancel(lambda rollout: rollout is self._evaluation and rollout.steps != steps)
        rollout = self._evaluation = self._evaluation or Rollout(steps, asyncio.create_task(all_sets()))
        return await self._finish(rollout, lambda: self.fleet.needs_weights(steps))

    async def servers_to_update(self, version: WeightVersion) -> list[SyncTarget]:
        """Returns the servers that need this version. Those that are generating with the same step's are left alone."""
        await self._cancel(lambda rollout: version.step not in rollout.steps)
        servers, same = await self.fleet.up(), range(version.step, version.step + 1)
        busy = any(rollout.running for rollout in self._rollouts())
        return [
            SyncTarget(each.id, each.index, each.client.server.url, each.client.size)
            for each in servers
            if not (each.serves(same) and (busy or each.version == version))
        ]

    async def probe(self, ids: list[str], version: WeightVersion) -> dict[str, Sample]:
        """Returns a short sample from each server, by its id, so that the trainer can check the log-probs."""
        train = self._spec.train
        assert train
        _, prompt = next(draw_prompts(train.prompts, 0, seed=0, shuffle=False))
        short = replace(train.sampling, max_tokens=min(PROBE_TOKENS, train.sampling.max_tokens))
        replies = await self.fleet.probe(ids, version, lambda client: client.generate([prompt.tokens], [0], short))
        return {server.id: self._sampler.sample(GroupToSample(0, prompt), reply) for server, reply in replies.items()}

    async def discard(self, step: int) -> None:
        """Sets aside this batch and the later ones, and stops using each server until it gets weights again."""
        await self._cancel(lambda _: True)
        self.fleet.invalidate_weights()
        await self._in_order(self.journal.set_aside, step - 1)

    async def sleep(self) -> None:
        """Finishes the batches in flight, and makes colocated servers release the GPUs for the trainer."""
        await self._drain()
        await self.fleet.sleep()

    async def close(self) -> None:
        await self._drain()
        await self._sampler.rewards.close()
        await self.fleet.close()

    async def _drain(self) -> None:
        """Lets the batches in flight reach the journal, as long as a server can work on them."""
        with suppress(Exception):  # A failed batch is started again later, when a full disk, say, may have room.
            for rollout in list(self._batches.values()):
                await self._finish(rollout, partial(self._none_serves, rollout.steps))
        await self._cancel(lambda _: True)

    def _none_serves(self, steps: range) -> bool:
        return not any(server.serves(steps) for server in self.fleet.servers)

    def _rollouts(self) -> list[Rollout]:
        return [*self._batches.values(), *filter(None, [self._evaluation])]

    async def _run_ahead(self, known: int, next_group: int | None, trained: int) -> None:
        """Begins each batch after `known` for which the weights of step `trained` are new enough."""
        last = min(trained + 1 + self._spec.rollout.max_staleness, self._spec.last_step)
        if last in self.journal:
            return
        for step in range(known + 1, last + 1):
            if step not in self._batches and step in self.journal:
                try:
                    next_group = (await self._in_order(self.journal.read, step))[-1].group + 1
                except RunError:
                    return  # It is generated again when its turn comes.
                continue
            if step not in self._batches:
                self._batches[step] = self._begin(step, next_group)
            next_group = self._batches[step].next_group

    def _begin(self, step: int, first_group: int | None) -> Rollout:
        spec, steps, next_group = self._spec, range(step - 1 - self._spec.rollout.max_staleness, step), None
        earlier = self._batches.get(step - 1)
        if first_group is not None and spec.rollout.max_staleness and not spec.algorithm.dynamic_sampling:
            *_, (last, _) = islice(self._draws(first_group), spec.rollout.prompts)
            next_group = last.group + 1
        return Rollout(steps, asyncio.create_task(self._generate(step, steps, first_group, earlier)), next_group)

    def _draws(self, first_group: int) -> Iterator[tuple[Draw, Prompt]]:
        assert self._spec.train
        return draw_prompts(self._spec.train.prompts, first_group, self._spec.seed, self._spec.shuffle)

    async def _finish(self, rollout: Rollout, stuck: Callable[[], bool]) -> Any:
        watching = asyncio.create_task(self.fleet.until(stuck))
        try:
            await asyncio.wait([rollout.task, watching], return_when=asyncio.FIRST_COMPLETED)
        finally:
            watching.cancel()
        if not rollout.task.done():
            raise watching.exception() or NeedsWeights()
        if rollout.task.cancelled():
            raise RunError(f"The rollout after step {rollout.steps[-1]} was cancelled for another one.")
        return rollout.task.result()

    async def _cancel(self, chosen: Callable[[Rollout], bool]) -> None:
        dropped = list(filter(chosen, self._rollouts()))
        self._batches = {step: rollout for step, rollout in self._batches.items() if rollout not in dropped}
        self._evaluation = None if self._evaluation in dropped else self._evaluation
        for rollout in dropped:
            rollout.task.cancel()
        await asyncio.gather(*(rollout.task for rollout in dropped), return_exceptions=True)

    async def _generate(self, step: int, steps: range, first: int | None, earlier: Rollout | None) -> list[Sample]:
        spec, train = self._spec, self._spec.train
        assert train
        if first is None:  # With dynamic sampling, the first group is known only once the previous batch is done.
            assert earlier
            first = (await asyncio.shield(earlier.task))[-1].group + 1
        saved = await self._in_order(self.journal.read_groups, step)

        async def make(request: GroupToSample) -> list[Scored]:
            if request.group in saved:
                return list(map(Scored, saved[request.group]))
            group = await self._sampler.filtered(await self._sampler.groups(steps, [request], train.sampling))
            if not all(each.failure for each in group):
                with trace.span("journal"):
                    await self._in_order(self.journal.write_group, step, [each.sample for each in group])
            return group

        with trace.span("batch", step=step):
            samples = await self._dynamic_sampler.fill(
                partial(make, GroupToSample(draw.group, prompt, train.samples, (spec.seed, draw.epoch)))
                for draw, prompt in self._draws(first)
            )
        if earlier:  # Batches are written in order, so that the journal has no gaps.
            await asyncio.shield(earlier.task)
        with trace.span("journal"):
            await self._in_order(self.journal.write, step, samples)
        self._last_written = step
        return samples

    async def _evaluate(self, name: str, step: int) -> list[Sample]:
        prompt_set, steps = self._spec.held_out[name], range(step, step + 1)
        seeds = (self._spec.seed, EVAL_EPOCH) if prompt_set.sampling.temperature else None
        prompts = await asyncio.to_thread(prompt_set.prompts.all_that_fit)
        requests = [GroupToSample(at, prompt, prompt_set.samples, seeds) for at, prompt in enumerate(prompts)]
        size = max(1, EVAL_SAMPLES_PER_REQUEST // prompt_set.samples)
        chunks = (requests[at : at + size] for at in range(0, len(requests), size))
        parts = await gather(self._sampler.groups(steps, chunk, prompt_set.sampling) for chunk in chunks)
        require_a_reward(scored := [each for part in parts for each in part])
        samples = [each.sample for each in scored]
        await self._in_order(self.journal.write_evaluation, step, name, samples)
        return samples
