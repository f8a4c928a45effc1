"""Looks at a finished batch: what of it goes to the trainer, its figures, and what the user should hear of."""

from collections.abc import Callable
from dataclasses import replace
from itertools import groupby

from tandem.algorithms.advantages import is_informative
from tandem.algorithms.presets import Algorithm
from tandem.data.prompts import Prompts
from tandem.messages import count
from tandem.run.checkpoints import Position
from tandem.run.metrics import Metrics, count_tokens, summarize
from tandem.sample import Sample


class Reviewer:
    def __init__(self, algorithm: Algorithm, num_groups: int, tell: Callable[[str], None]) -> None:
        self._algorithm, self._wanted, self._tell = algorithm, num_groups, tell
        self._num_barren = self._num_short = 0
        self._dropped: dict[int, int] = {}
        """By step, since a new trainer asks for some again."""

    def review(self, drawn: list[Sample], after: Position, prompts: Prompts) -> tuple[list[Sample], Metrics]:
        """The figures are over all that was drawn, since dynamic sampling keeps only what is neither easy nor hard."""
        groups = [list(group) for _, group in groupby(drawn, lambda sample: sample.group)]
        metrics: Metrics = {"dropped_prompts": (dropped := drawn[-1].group + 1 - after.next_group - len(groups))}
        if dropped:
            before, self._dropped[after.step] = sum(self._dropped.values()), dropped
            if before.bit_length() < (total := sum(self._dropped.values())).bit_length():
                self._tell(f"Dropped {count(total, 'prompt')} so far for being {prompts.rule}.")
        if self._algorithm.supervised:
            return drawn, metrics | count_tokens(drawn)

        scored = [sample for sample in drawn if sample.reward is not None]
        self._warn_if_barren(scored)
        if self._algorithm.dynamic_sampling:
            kept = list(filter(is_informative, groups))
            metrics["filtered_groups"] = len(groups) - len(kept)
            self._warn_if_short(len(kept), len(groups))
            # With none kept, one sample that teaches nothing lets the step measure its log-prob gap.
            numbers, idle = {group[0].group for group in kept}, replace(scored[0], reward=None)
            scored = [sample for sample in scored if sample.group in numbers] or [idle]
        return scored, summarize(drawn) | metrics

    def _warn_if_barren(self, scored: list[Sample]) -> None:
        first = scored[0]
        barren = all(sample.reward == first.reward for sample in scored) and (first.reward or 0) <= 0
        self._num_barren = (self._num_barren + 1) * barren
        if self._num_barren.bit_count() == 1:
            batches = "this whole batch" if self._num_barren == 1 else f"{self._num_barren} whole batches in a row"
            cut = sum(sample.finish_reason == "length" for sample in scored) / len(scored)
            self._tell(
                f"WARNING: Every sample of {batches} scored {first.reward:g}, so nothing is learned. The reward may "
                f"want a form that the model never writes. {cut:.0%} were cut off by rollout.max_tokens. For the label "
                f"{_abridged(first.label, 60)}, one response was:\n  {_abridged(first.response, 300)}"
            )

    def _warn_if_short(self, num_kept: int, num_drawn: int) -> None:
        self._num_short = (self._num_short + 1) * (num_kept < self._wanted)
        if self._num_short.bit_count() == 1:
            self._tell(
                f"WARNING: Only {num_kept} of {num_drawn} groups had rewards that differ, and a step wants "
                f"{self._wanted}. It trains on those. The prompts are too easy or too hard, "
                "or algorithm.max_draws is too low."
            )


def _abridged(value: object, each_end: int) -> str:
    """The answer is mostly at the end."""
    text = repr(value)
    return text if len(text) <= 2 * each_end else f"{text[:each_end]} [...] {text[-each_end:]}"
