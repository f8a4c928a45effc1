"""Stops a run whose reward or agent fails on every sample, or keeps failing on most."""

from actors.rollout.sampler import describe
from tandem.rewards.pool import Scored
from tandem.system.errors import RunError

Group = list[Scored]
FAILED_BATCHES = 3


class FailureLimit:
    """Counts the batches in a row that lost more than `reward.max_left_out` of their samples."""

    def __init__(self, max_left_out: float) -> None:
        self._max_left_out, self._num_batches = max_left_out, 0

    def check(self, groups: list[Group]) -> None:
        left_out = [each for group in groups for each in group if each.sample.reward is None]
        size = sum(map(len, groups))
        self._num_batches = (self._num_batches + 1) * (len(left_out) > self._max_left_out * size)
        if self._num_batches >= FAILED_BATCHES:
            first = next((each for each in left_out if each.failure), left_out[0])  # The journal keeps no reason.
            raise RunError(
                f"The {_culprit(first)} failed on {len(left_out)} of {size} samples, which is more than "
                f"reward.max_left_out for {FAILED_BATCHES} batches in a row. One was {describe(first)}"
            )


def has_a_reward(group: Group) -> bool:
    return any(each.sample.reward is not None for each in group)


def require_a_reward(groups: list[Group]) -> None:
    if not any(map(has_a_reward, groups)):
        first, size = groups[0][0], sum(map(len, groups))
        raise RunError(f"The {_culprit(first)} failed on all {size} samples. The first was {describe(first)}")


def _culprit(failed: Scored) -> str:
    named = (each for each in ("teacher", "filter") if (failed.failure or "").startswith(f"The {each}"))
    return next(named, "agent" if failed.sample.finish_reason == "error" else "reward")
