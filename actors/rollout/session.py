"""Turns prompts into scored, journalled batches. It holds nothing that the journal can't rebuild."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice, starmap
from typing import Any

from actors.rollout.dynamic_sampling import DynamicSampler
from actors.rollout.generation import gather
from actors.rollout.groups import GroupTasks
from actors.rollout.review.failures import FailureLimit, Group, require_a_reward
from actors.rollout.sampler import GroupToSample, PromptSet, Sampler
from actors.servers.fleet import Fleet, NeedsWeights
from actors.servers.monitor import WeightVersion
from tandem.algorithms.presets import Algorithm
from tandem.config.schema import RolloutConfig
from tandem.data.order import Mixture, interleave
from tandem.run import trace
from tandem.run.checkpoints import Position
from tandem.run.journal import Journal
from tandem.sample import Cursors, Sample
from tandem.system.errors import RunError

EVAL_SAMPLES_PER_REQUEST = 32
EVAL_EPOCH = -1
PROBE_TOKENS = 16
LOOK_SECONDS = 0.1
Drawn = dict[str, list[asyncio.Task[Group]]]
"""The groups that a batch has asked for so far, by source and in order."""


@dataclass(frozen=True)
class SessionSpec:
    mixture: Mixture
    sources: Mapping[str, PromptSet]
    held_out: Mapping[str, PromptSet]
    rollout: RolloutConfig
    algorithm: Algorithm
    seed: int
    last_step: int
    max_left_out: float = 1


@dataclass(frozen=True)
class Handover:
    """What lets a session that is replaced during a training step generate ahead before the next weight sync."""

    trained: Position
    versions: Mapping[str, WeightVersion]
    """The verified weights of each server, by its URL."""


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
    cursors: Cursors | None = None
    """Where the next batch begins, if that is known beforehand."""
    drawn: Drawn = field(default_factory=dict)

    @property
    def running(self) -> bool:
        return not self.task.done()


class Session:
    """A batch is always the next prompts in order, however long they take, so running ahead favours no short ones."""

    def __init__(
        self, spec: SessionSpec, fleet: Fleet, sampler: Sampler, journal: Journal, notify: Callable[[str], None]
    ) -> None:
        self._spec, self.fleet, self._sampler, self.journal, self._notify = spec, fleet, sampler, journal, notify
        self._dynamic_samplers = {name: DynamicSampler(spec.rollout.prompts, spec.algorithm) for name in spec.sources}
        self._failure_limit = FailureLimit(spec.max_left_out)
        self._batches: dict[int, Rollout] = {}
        self._evaluation: Rollout | None = None
        self._last_written = -1
        """The last step that this session journalled. Knowing it saves listing the journal at each step."""
        self._in_order = partial(asyncio.get_running_loop().run_in_executor, ThreadPoolExecutor(1))
        """One thread does the journal's work. A cancelled write goes on, and must not land after a `set_aside`."""
        reach = spec.rollout.max_staleness * spec.algorithm.dynamic_sampling
        self._groups = GroupTasks(sampler, journal, self._in_order, reach)

    async def take_over(self, handover: Handover) -> None:
        await self.fleet.readmit(handover.versions)
        await self._run_ahead(handover.trained.step, handover.trained.cursors, handover.trained.step)

    async def has_begun(self, step: int) -> bool:
        return step in self.journal or (step in self._batches and self._batches[step].running)

    async def batch(self, after: Position) -> list[Sample]:
        """Returns the next batch: from the journal if it is there, or else generated and journalled first."""
        step = after.step + 1
        if step not in self._batches and step in self.journal:
            try:
                samples = await self._in_order(self.journal.read, step)
                await self._run_ahead(step, self._spec.mixture.advanced(after.cursors, samples), after.step)
                return samples
            except RunError as error:
                self._notify(f"{error} That batch and the later ones are generated again.")
                await self.discard(step)
        rollout = await self._rollout_after(after)
        samples, _ = await self._finish(rollout, lambda: self.fleet.needs_weights(rollout.steps))
        self._batches.pop(step, None)
        return samples

    async def early_groups(self, after: Position, are_enough: Callable[[list[Group]], bool]) -> list[Group]:
        """Waits for enough finished groups that the next batch is sure to have. Returns none if `batch` is due."""
        if (step := after.step + 1) not in self._batches and step in self.journal:
            return []
        rollout, quotas = await self._rollout_after(after), self._spec.mixture.quotas(step).items()
        while rollout.running and not self.fleet.needs_weights(rollout.steps):
            by_source = (self._dynamic_samplers[name].certain(quota, rollout.drawn[name]) for name, quota in quotas)
            if are_enough(groups := list(chain(*by_source))):
                return groups
            await asyncio.wait([rollout.task], timeout=LOOK_SECONDS)
        return []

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
        name, train = next(iter(self._spec.sources.items()))
        request = GroupToSample(0, prompt := next(self._spec.mixture.draws(name, {})).prompt)
        short = replace(train.sampling, max_tokens=min(PROBE_TOKENS, train.sampling.max_tokens))
        replies = await self.fleet.probe(ids, version, lambda client: client.generate([prompt.tokens], [0], short))
        return {server.id: self._sampler.sample(train, request, reply) for server, reply in replies.items()}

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
        await self._sampler.close()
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

    async def _rollout_after(self, after: Position) -> Rollout:
        """Returns the next batch's rollout, and begins it and the later ones if need be."""
        await self._cancel(lambda rollout: rollout is self._evaluation)
        if (step := after.step + 1) not in self._batches:
            await self._cancel(lambda _: True)
            if step - 1 != self._last_written and self.journal.last_step > step:  # They have no predecessor.
                await self._in_order(self.journal.set_aside, step)
        await self._run_ahead(after.step, after.cursors, after.step)
        return self._batches[step]

    async def _run_ahead(self, known: int, cursors: Cursors | None, trained: int) -> None:
        """Begins each batch after `known` for which the weights of step `trained` are new enough."""
        last = min(trained + 1 + self._spec.rollout.max_staleness, self._spec.last_step)
        if last in self.journal:
            return
        for step in range(known + 1, last + 1):
            if step not in self._batches and step in self.journal:
                try:
                    samples = await self._in_order(self.journal.read, step)
                except RunError:
                    return  # It is generated again when its turn comes.
                assert cursors is not None, "the journal has no gaps"
                cursors = self._spec.mixture.advanced(cursors, samples)
                continue
            if step not in self._batches:
                self._batches[step] = self._begin(step, cursors)
            cursors = self._batches[step].cursors

    def _begin(self, step: int, cursors: Cursors | None) -> Rollout:
        spec, steps, after = self._spec, range(step - 1 - self._spec.rollout.max_staleness, step), None
        earlier = self._batches.get(step - 1)
        if cursors is not None and spec.rollout.max_staleness and not spec.algorithm.dynamic_sampling:
            after = spec.mixture.advanced(cursors, spec.mixture.batch(step, cursors))
        drawn: Drawn = defaultdict(list)
        return Rollout(steps, asyncio.create_task(self._generate(step, steps, cursors, earlier, drawn)), after, drawn)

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
        if self._groups.reach and any(each.running and each is not self._evaluation for each in dropped):
            dropped += [each for each in self._batches.values() if each.running]  # They may be using its groups.
        self._batches = {step: rollout for step, rollout in self._batches.items() if rollout not in dropped}
        self._evaluation = None if self._evaluation in dropped else self._evaluation
        for rollout in dropped:
            rollout.task.cancel()
        await asyncio.gather(*(rollout.task for rollout in dropped), return_exceptions=True)

    async def _generate(
        self, step: int, steps: range, cursors: Cursors | None, earlier: Rollout | None, drawn: Drawn
    ) -> tuple[list[Sample], Cursors]:
        """Returns the batch, and the cursors after it."""
        mixture, journal = self._spec.mixture, self.journal

        async def fill(name: str, quota: int) -> list[Group]:
            def wanted_later() -> int:
                return sum(mixture.quotas(each)[name] for each in self._groups.open_after(step))

            assert cursors is not None
            source, draws = self._spec.sources[name], mixture.draws(name, cursors)
            self._groups.begin(step, source, first := list(islice(draws, quota)))
            upcoming = (partial(self._groups.get, step, source, draw) for draw in chain(first, draws))
            return await self._dynamic_samplers[name].fill(quota, upcoming, drawn[name], wanted_later)

        try:
            await self._groups.open(step, steps)
            if cursors is None:  # With dynamic sampling, the batch before this one begins its groups for it.
                assert earlier
                for sampler in self._dynamic_samplers.values():
                    sampler.look_again()
                _, cursors = await asyncio.shield(earlier.task)
            with trace.span("batch", step=step):
                require_a_reward(groups := interleave(await gather(starmap(fill, mixture.quotas(step).items()))))
        finally:
            await self._groups.close(step)
        samples = [each.sample for group in groups for each in group]
        if earlier:  # Batches are written in order, so that the journal has no gaps.
            await asyncio.shield(earlier.task)
        self._failure_limit.check(groups)
        with trace.span("journal"):
            await self._in_order(journal.write, step, samples)
        self._last_written = step
        return samples, mixture.advanced(cursors, samples)

    async def _evaluate(self, name: str, step: int) -> list[Sample]:
        prompt_set, steps = self._spec.held_out[name], range(step, step + 1)
        seeds = (self._spec.seed, EVAL_EPOCH) if prompt_set.sampling.temperature else None
        prompts = await asyncio.to_thread(prompt_set.prompts.all_that_fit)
        requests = [GroupToSample(at, prompt, seeds) for at, prompt in enumerate(prompts)]
        size = max(1, EVAL_SAMPLES_PER_REQUEST // prompt_set.samples)
        chunks = (requests[at : at + size] for at in range(0, len(requests), size))
        require_a_reward(parts := await gather(self._sampler.groups(steps, prompt_set, chunk) for chunk in chunks))
        samples = [each.sample for part in parts for each in part]
        await self._in_order(self.journal.write_evaluation, step, name, samples)
        return samples
