"""Generates each group of a run once, and journals it as soon as it is scored.

With dynamic sampling and staleness, nobody knows yet which batch a group will fall into. It is then begun for the
newest open step, whose weights are new enough for all earlier ones, and is given up if that step closes without it.
"""

import asyncio
import math
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from actors.rollout.episodes import TurnJournal
from actors.rollout.review.failures import Group, has_a_reward
from actors.rollout.sampler import GroupToSample, PromptSet, Sampler
from tandem.data.order import Draw
from tandem.rewards.pool import Scored
from tandem.run import trace
from tandem.run.journal import Journal
from tandem.sample import Sample


@dataclass
class _OpenStep:
    steps: range
    """The steps whose weights its groups may be sampled from."""
    saved: dict[int, list[Sample]]
    turns: TurnJournal
    tasks: dict[int, asyncio.Task[Group]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._begun_before = {*self.saved, *(group for group, _ in self.turns.earlier)}

    def has(self, group: int) -> bool:
        return group in self.tasks or group in self._begun_before


class GroupTasks:
    def __init__(self, sampler: Sampler, journal: Journal, in_order: Callable[..., Awaitable[Any]], reach: int) -> None:
        """A batch may take the groups of `reach` later steps. `in_order` runs a function in the journal's thread."""
        self._sampler, self._journal, self._in_order, self.reach = sampler, journal, in_order, reach
        self._open: dict[int, _OpenStep] = {}
        self._longest = defaultdict[str, dict[int, int]](dict)
        """The longest response that each row of each source had last time."""

    def open_after(self, step: int) -> list[int]:
        """Returns the later steps for which the batch of this one begins groups."""
        return [each for each in self._open if step < each <= step + self.reach]

    async def open(self, step: int, steps: range) -> None:
        """Reads what an earlier session has left of this step."""
        journal, labels = self._journal, [step] if self._open else range(step, step + self.reach + 1)
        saved = await self._in_order(lambda: {k: v for each in labels for k, v in journal.read_groups(each).items()})
        recorded = await self._in_order(journal.turns.read, step)
        turns = TurnJournal(recorded, partial(self._in_order, journal.turns.append, step))
        self._open[step] = _OpenStep(steps, saved, turns)

    async def close(self, step: int) -> None:
        tasks = closed.tasks.values() if (closed := self._open.pop(step, None)) else ()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def begin(self, step: int, source: PromptSet, draws: Iterable[Draw]) -> None:
        """Begins the longest first, so that they don't wait for a slot and then keep the batch waiting."""
        longest = self._longest[source.name]
        for draw in sorted(draws, key=lambda draw: -longest.get(draw.prompt.row.index, math.inf)):
            self._task(step, source, draw)

    async def get(self, step: int, source: PromptSet, draw: Draw) -> Group:
        """The group goes on if this call is cancelled."""
        return await asyncio.shield(self._task(step, source, draw))

    def _task(self, step: int, source: PromptSet, draw: Draw) -> asyncio.Task[Group]:
        choices = sorted([step, *self.open_after(step)])
        label = next((each for each in choices if self._open[each].has(draw.group)), choices[-1])
        if draw.group not in (tasks := self._open[label].tasks):
            tasks[draw.group] = asyncio.create_task(self._make(label, self._open[label], source, draw))
        return tasks[draw.group]

    async def _make(self, step: int, opened: _OpenStep, source: PromptSet, draw: Draw) -> Group:
        if draw.group in opened.saved:
            return list(map(Scored, opened.saved[draw.group]))
        request = GroupToSample(draw.group, draw.prompt, (draw.seed, draw.epoch), opened.turns)
        group = await self._sampler.filtered(await self._sampler.groups(opened.steps, source, [request]))
        self._longest[source.name][draw.prompt.row.index] = max(each.sample.num_trained_in_episode for each in group)
        if has_a_reward(group):
            with trace.span("journal"):
                await self._in_order(self._journal.write_group, step, [each.sample for each in group])
        return group
