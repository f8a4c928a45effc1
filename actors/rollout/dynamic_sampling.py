"""Fills a batch with the first groups, in the order of their drawing, that are worth training on.

Groups are begun ahead of need, by the share that has been worth it. That changes how long a batch takes, and never
what is in it: a quick group doesn't displace a slow one, which would favour short responses.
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
        self._wanted, self._picky = num_groups, algorithm.dynamic_sampling
        self._most = num_groups * (algorithm.max_draws if self._picky else 1)
        self._share = 1.0

    async def fill(self, upcoming: Iterator[Callable[[], Coroutine[Any, Any, Group]]]) -> list[Sample]:
        """With those that were passed over on the way."""
        tasks: list[asyncio.Task[Group]] = []
        finished: asyncio.Queue[asyncio.Task[Group]] = asyncio.Queue()
        seen: list[Group] = []
        num_worthy, batch, missing, share = 0, list[Group](), self._wanted, self._share
        try:
            while missing and len(batch) < self._most:
                while len(tasks) < self._most and num_worthy + share * (len(tasks) - len(seen)) < self._wanted:
                    tasks.append(task := asyncio.create_task(next(upcoming)()))
                    task.add_done_callback(finished.put_nowait)
                seen.append((await finished.get()).result())
                if len(seen) == self._wanted:
                    require_a_reward([each for group in seen for each in group])
                num_worthy += self._worthy(seen[-1])
                share = (num_worthy + self._share * self._wanted) / (len(seen) + self._wanted)
                while missing and len(batch) < len(tasks) and tasks[len(batch)].done():
                    batch.append(tasks[len(batch)].result())
                    missing -= self._worthy(batch[-1])
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        require_a_reward(scored := [each for group in batch for each in group])
        self._share = max(share, self._wanted / self._most)
        return [each.sample for each in scored]

    def _worthy(self, group: Group) -> bool:
        return not self._picky or is_informative([each.sample for each in group])


def require_a_reward(scored: list[Scored]) -> None:
    if all(each.failure for each in scored):
        culprit = "agent" if scored[0].sample.finish_reason == "error" else "reward"
        raise RunError(f"The {culprit} failed on all {len(scored)} samples. The first was {describe(scored[0])}")
