"""Fills a batch with groups. With dynamic sampling (DAPO), groups whose rewards are all equal don't count.

Extra groups are started early, according to the fraction that has counted so far. The batch is still the first groups
in the order of the prompts: a quick group never displaces a slow one, which would favour short responses.
"""

import asyncio
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

from actors.rollout.sampler import describe
from tandem.algorithms.advantages import is_informative
from tandem.algorithms.presets import Algorithm
from tandem.rewards.pool import Scored
from tandem.sample import Sample
from tandem.system.errors import RunError

Group = list[Scored]


class DynamicSampler:
    def __init__(self, num_groups: int, algorithm: Algorithm) -> None:
        self._wanted, self._filters = num_groups, algorithm.dynamic_sampling
        self._max_groups = num_groups * (algorithm.max_draws if self._filters else 1)
        self._keep_rate = 1.0

    async def fill(self, upcoming: Iterator[Callable[[], Coroutine[Any, Any, Group]]]) -> list[Sample]:
        """Returns the batch's samples, including those of the groups that were skipped on the way."""
        tasks: list[asyncio.Task[Group]] = []
        finished: asyncio.Queue[asyncio.Task[Group]] = asyncio.Queue()
        seen: list[Group] = []
        num_kept, batch, missing, rate = 0, list[Group](), self._wanted, self._keep_rate
        try:
            while missing and len(batch) < self._max_groups:
                while len(tasks) < self._max_groups and num_kept + rate * (len(tasks) - len(seen)) < self._wanted:
                    tasks.append(task := asyncio.create_task(next(upcoming)()))
                    task.add_done_callback(finished.put_nowait)
                seen.append((await finished.get()).result())
                if len(seen) == self._wanted:
                    require_a_reward([each for group in seen for each in group])
                num_kept += self._counts(seen[-1])
                rate = (num_kept + self._keep_rate * self._wanted) / (len(seen) + self._wanted)
                while missing and len(batch) < len(tasks) and tasks[len(batch)].done():
                    batch.append(tasks[len(batch)].result())
                    missing -= self._counts(batch[-1])
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        require_a_reward(scored := [each for group in batch for each in group])
        self._keep_rate = max(rate, self._wanted / self._max_groups)
        return [each.sample for each in scored]

    def _counts(self, group: Group) -> bool:
        return not self._filters or is_informative([each.sample for each in group])


def require_a_reward(scored: list[Scored]) -> None:
    if all(each.failure for each in scored):
        culprit = "agent" if scored[0].sample.finish_reason == "error" else "reward"
        raise RunError(f"The {culprit} failed on all {len(scored)} samples. The first was {describe(scored[0])}")
