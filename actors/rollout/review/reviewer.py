"""Reviews a finished batch: picks the samples to train on, computes metrics, and warns if nothing can be learned."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace
from itertools import groupby
from statistics import fmean

from tandem.algorithms.advantages import is_informative
from tandem.algorithms.presets import Algorithm
from tandem.batch.statistics import approx_entropy, by_source, count_tokens, summarize
from tandem.data.order import Mixture
from tandem.run.checkpoints import Position
from tandem.run.metrics import Metrics
from tandem.sample import Sample
from tandem.system.messages import count

FLAT_BATCHES = 3
"""So many batches in a row must have equal rewards in every group before a warning, since one may be chance."""


class Reviewer:
    def __init__(
        self, algorithm: Algorithm, num_groups: int, notify: Callable[[str], None], muted: Collection[str] = ()
    ) -> None:
        self._algorithm, self._wanted, self._notify, self._muted = algorithm, num_groups, notify, muted
        self._num_unrewarded = self._num_flat = self._num_cut = self._num_short = 0
        self._dropped: dict[int, int] = {}
        """The number of dropped prompts by step, so that a retrained step is not counted twice."""

    def review(self, drawn: list[Sample], after: Position, mixture: Mixture) -> tuple[list[Sample], Metrics]:
        """Returns the samples to train on. The metrics cover all samples, since dynamic sampling would bias them."""
        groups = [list(group) for _, group in groupby(drawn, lambda sample: sample.group)]
        moved = Counter(mixture.advanced(after.cursors, drawn)) - Counter(after.cursors)
        by_name = moved - Counter(group[0].source for group in groups)
        metrics: Metrics = {"dropped_prompts": (dropped := by_name.total())}
        if dropped:
            before, self._dropped[after.step] = sum(self._dropped.values()), dropped
            if before.bit_length() < (total := sum(self._dropped.values())).bit_length():
                self._notify(f"Dropped {count(total, 'prompt')} so far: {mixture.prompts[max(by_name)].why_dropped}.")
        if self._algorithm.supervised:
            return drawn, metrics | count_tokens(drawn) | by_source(drawn, drawn)

        scored = [sample for sample in drawn if sample.reward is not None]
        metrics["approx_entropy"] = approx_entropy(drawn)
        if self._algorithm.name == "distill":
            metrics |= summarize(drawn) | by_source(drawn, scored)
            return scored, {k: v for k, v in metrics.items() if k.rpartition("/")[2] not in ("reward", "accuracy")}
        metrics["equal_groups"] = fmean(len({each.reward for each in group} - {None}) < 2 for group in groups)
        if "equal_rewards" not in self._muted and not self._algorithm.distill:
            self._warn_if_unrewarded(scored)
            self._warn_if_flat(groups, metrics["equal_groups"])
        if "cut_off" not in self._muted and not self._num_unrewarded:
            self._warn_if_cut_off(scored)
        if self._algorithm.dynamic_sampling:
            kept = list(filter(is_informative, groups))
            metrics["filtered_groups"] = len(groups) - len(kept)
            self._warn_if_short(len(kept), len(groups))
            # If no group is kept, one sample without a reward still lets the step measure its log-prob gap.
            numbers, placeholder = {group[0].group for group in kept}, replace(scored[0], reward=None)
            scored = [sample for sample in scored if sample.group in numbers] or [placeholder]
        for name in {sample.source for sample in drawn} - {each.source for each in drawn if each.reward is not None}:
            metrics[f"source/{name}/reward_failures"] = number = sum(sample.source == name for sample in drawn)
            self._notify(f"WARNING: All {count(number, 'sample')} of the source {name} failed in this batch.")
        if any(sample.messages for sample in drawn):
            metrics["sequences"] = sum(len(sample.sequences) for sample in scored)
        return scored, summarize(drawn) | metrics | by_source(drawn, [s for s in scored if s.reward is not None])

    def _warn_if_unrewarded(self, scored: list[Sample]) -> None:
        first = scored[0]
        unrewarded = all(sample.reward == first.reward for sample in scored) and (first.reward or 0) <= 0
        self._num_unrewarded = (self._num_unrewarded + 1) * unrewarded
        if (number := self._num_unrewarded).bit_count() == 1:
            batches = "this whole batch" if number == 1 else f"{number} whole batches in a row"
            cut = sum(sample.finish_reason == "length" for sample in scored) / len(scored)
            self._notify(
                f"WARNING: Every sample of {batches} scored {first.reward:g}, so nothing is learned. The reward may "
                f"want a form that the model never writes. {cut:.0%} were cut off by rollout.max_tokens. For the label "
                f"{_abridged(first.label, 60)}, one response was:\n  {_abridged(first.response, 300)}"
            )

    def _warn_if_flat(self, groups: list[list[Sample]], fraction: float) -> None:
        flat = fraction == 1 and self._algorithm.compares_samples and not self._num_unrewarded
        has_pair = any(sum(each.reward is not None for each in group) > 1 for group in groups)  # The rest failed.
        self._num_flat = (self._num_flat + 1) * (flat and has_pair)
        if self._num_flat % FLAT_BATCHES or (self._num_flat // FLAT_BATCHES).bit_count() != 1:
            return
        if len({each.reward for group in groups for each in group} - {None}) == 1:
            cause = "All samples scored the same: the task is solved, or the reward doesn't look at the response."
        elif all(len({each.response for each in group}) == 1 for group in groups):
            cause = "A prompt's responses are all the same: rollout.temperature is too low, or the model has collapsed."
        else:
            cause = "Each prompt is always solved or never: try more rollout.samples, or prompts of medium difficulty."
        problem = f"In {self._num_flat} batches, no group's rewards differed, so nothing is learned."
        self._notify(f"WARNING: {problem} {cause}")

    def _warn_if_cut_off(self, scored: list[Sample]) -> None:
        if (fraction := fmean(each.finish_reason == "length" for each in scored)) > 0.5:
            self._num_cut += 1
            if self._num_cut in (1, 10, 100, 1000):
                cause = "the model loops or never writes its end token, as a base model under a chat template does"
                problem = f"{fraction:.0%} of the responses were cut off."
                self._notify(f"WARNING: {problem} rollout.max_tokens is too low, or {cause}.")

    def _warn_if_short(self, num_kept: int, num_drawn: int) -> None:
        self._num_short = (self._num_short + 1) * (num_kept < self._wanted)
        if self._num_short.bit_count() == 1:
            self._notify(
                f"WARNING: Only {num_kept} of {num_drawn} groups had rewards that differ, and a step wants "
                f"{self._wanted}. It trains on those. The prompts are too easy or too hard, "
                "or algorithm.max_draws is too low."
            )


def _abridged(value: object, each_end: int) -> str:
    """Cuts out the middle of a long text, since the answer is usually at the end."""
    text = repr(value)
    return text if len(text) <= 2 * each_end else f"{text[:each_end]} [...] {text[-each_end:]}"
