"""Reviews a finished batch: picks the samples to train on, and computes its metrics."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from itertools import groupby
from statistics import fmean

from actors.rollout.review.warner import Warner
from tandem.algorithms.advantages import is_informative
from tandem.algorithms.presets import Algorithm
from tandem.batch.statistics import approx_entropy, by_source, count_tokens, rewards_differ, summarize
from tandem.config.schema import Config
from tandem.data.order import Mixture
from tandem.run.checkpoints import Position
from tandem.run.metrics import Metrics
from tandem.sample import Sample
from tandem.system.messages import count


class Reviewer:
    def __init__(self, algorithm: Algorithm, config: Config, notify: Callable[[str], None]) -> None:
        self._algorithm, self._notify, self._warner = algorithm, notify, Warner(algorithm, config, notify)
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
        metrics["equal_groups"] = fmean(not rewards_differ(group) for group in groups)
        self._warner.check(groups)
        if self._algorithm.dynamic_sampling:
            kept = list(filter(is_informative, groups))
            metrics["filtered_groups"] = len(groups) - len(kept)
            self._warner.check_kept(len(kept), groups)
            # If no group is kept, one sample without a reward still lets the step measure its log-prob gap.
            numbers, placeholder = {group[0].group for group in kept}, replace(scored[0], reward=None)
            scored = [sample for sample in scored if sample.group in numbers] or [placeholder]
        for name in {sample.source for sample in drawn} - {each.source for each in drawn if each.reward is not None}:
            metrics[f"source/{name}/reward_failures"] = number = sum(sample.source == name for sample in drawn)
            self._notify(f"WARNING: All {count(number, 'sample')} of the source {name} failed in this batch.")
        if any(sample.messages for sample in drawn):
            metrics["sequences"] = sum(len(sample.sequences) for sample in scored)
        return scored, summarize(drawn) | metrics | by_source(drawn, [s for s in scored if s.reward is not None])
