"""Fills a batch with groups. With dynamic sampling (DAPO), groups whose rewards are all equal don't count.

Extra groups are started early, according to the fraction that has counted so far. The batch is still the first groups
in the order of the prompts: a quick group never displaces a slow one, which would favour short responses.
"""

import asyncio
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

from actors.rollout.failures import Group, has_a_reward, require_a_reward
from tandem.algorithms.advantages import is_informative
from tandem.algorithms.presets import Algorithm


class DynamicSampler:
    """Fills one training source's part of each batch."""

    def __init__(self, batch_size: int, algorithm: Algorithm) -> None:
        self._batch_size, self._filters = batch_size, algorithm.dynamic_sampling
        self._max_draws = algorithm.max_draws if self._filters else 1
        self._keep_rate = 1.0
        self._failed: list[Group] = []
        """The groups of the last fills, as long as none of their samples got a reward."""

    async def fill(self, wanted: int, upcoming: Iterator[Callable[[], Coroutine[Any, Any, Group]]]) -> list[Group]:
        """Returns `wanted` groups that count, with those that were skipped on the way."""
        tasks: list[asyncio.Task[Group]] = []
        finished: asyncio.Queue[asyncio.Task[Group]] = asyncio.Queue()
        seen: list[Group] = []
        num_kept, batch, missing, rate, max_groups = 0, list[Group](), wanted, self._keep_rate, wanted * self._max_draws
        try:
            while missing and len(batch) < max_groups:
                while len(tasks) < max_groups and num_kept + rate * (len(tasks) - len(seen)) < wanted:
                    tasks.append(task := asyncio.create_task(next(upcoming)()))
                    task.add_done_callback(finished.put_nowait)
                seen.append((await finished.get()).result())
                if len(seen) == self._batch_size:
                    require_a_reward(seen)
                num_kept += self._counts(seen[-1])
                rate = (num_kept + self._keep_rate * wanted) / (len(seen) + wanted)
                while missing and len(batch) < len(tasks) and tasks[len(batch)].done():
                    batch.append(tasks[len(batch)].result())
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

    def _counts(self, group: Group) -> bool:
        return not self._filters or is_informative([each.sample for each in group])
