"""Fills a batch with groups. With dynamic sampling (DAPO), groups whose rewards are all equal don't count.

Extra groups are started early, according to the fraction that has counted so far. The batch is still the first groups
in the order of the prompts: a quick group never displaces a slow one, which would favour short responses.
"""

import asyncio
from collections.abc import Callable, Coroutine, Iterator
from itertools import takewhile
from typing import Any

from actors.rollout.review.failures import Group, has_a_reward, require_a_reward
from tandem.algorithms.advantages import is_informative
from tandem.algorithms.presets import Algorithm


class DynamicSampler:
    """Fills one training source's part of each batch."""

    def __init__(self, batch_size: int, algorithm: Algorithm) -> None:
        self._batch_size, self._filters = batch_size, algorithm.dynamic_sampling
        self._max_draws = algorithm.max_draws if self._filters else 1
        self._keep_rate, self._finished = 1.0, asyncio.Queue[asyncio.Task[Group] | None]()
        self._failed: list[Group] = []
        """The groups of the last fills, as long as none of their samples got a reward."""

    async def fill(
        self,
        wanted: int,
        upcoming: Iterator[Callable[[], Coroutine[Any, Any, Group]]],
        tasks: list[asyncio.Task[Group]],
        wanted_later: Callable[[], int] = lambda: 0,
    ) -> list[Group]:
        """Returns `wanted` groups that count, with those that were skipped on the way. It adds each to `tasks`.

        It also starts those that later batches are likely to want. Call `look_again` when that number has grown.
        """
        finished = self._finished = asyncio.Queue[asyncio.Task[Group] | None]()
        seen: list[Group] = []
        num_kept, batch, missing, rate = 0, list[Group](), wanted, self._keep_rate
        try:
            while missing and len(batch) < wanted * self._max_draws:
                goal = wanted + wanted_later()
                while len(tasks) < goal * self._max_draws and num_kept + rate * (len(tasks) - len(seen)) < goal:
                    tasks.append(task := asyncio.create_task(next(upcoming)()))
                    task.add_done_callback(finished.put_nowait)
                if not (done := await finished.get()):
                    continue
                seen.append(done.result())
                if len(seen) == self._batch_size:
                    require_a_reward(seen)
                num_kept += self._counts(seen[-1])
                rate = (num_kept + self._keep_rate * wanted) / (len(seen) + wanted)
                for task in takewhile(asyncio.Task.done, tasks[len(batch) : wanted * self._max_draws]):
                    if missing:
                        batch.append(task.result())
                        missing -= self._counts(batch[-1])
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        # A small source has few groups in a step, so it gets as many chances as a whole batch would.
        self._failed = [] if any(map(has_a_reward, batch)) else self._failed + batch
        if len(self._failed) >= self._batch_size:
            require_a_reward(self._failed)
        self._keep_rate = max(rate, 1 / self._max_draws)
        return batch

    def look_again(self) -> None:
        self._finished.put_nowait(None)

    def certain(self, wanted: int, tasks: list[asyncio.Task[Group]]) -> list[Group]:
        """Returns the finished groups of a running `fill` that it will keep, however the others turn out."""
        found = []
        for task in tasks:
            group = task.result() if task.done() and not (task.cancelled() or task.exception()) else None
            if wanted and (group is None or self._counts(group)):
                wanted -= 1
                found += [group] if group and has_a_reward(group) else []
        return found

    def _counts(self, group: Group) -> bool:
        return not self._filters or is_informative([each.sample for each in group])
