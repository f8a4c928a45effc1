"""Keeps count of the parts of a batch whose gradient is computed while the rest is still being generated.

The loss is a mean whose denominator is known only at the end. Until then, all parts are divided by the first one's.
"""

from dataclasses import dataclass, field, replace

from actors.trainer.objective import Objective
from tandem.algorithms.advantages import GroupMetrics
from tandem.batch.shard import TrainingShard


@dataclass
class Accumulation:
    first_denominator: int
    denominator: int = 0
    num_samples: int = 0
    num_tokens: int = 0
    metrics: GroupMetrics = field(default_factory=dict)
    objective: Objective | None = None
    """That of the newest part which had something to learn. It includes those before it."""

    @property
    def correction(self) -> float:
        """What the gradient so far must be multiplied by, once the last part has been added."""
        return self.first_denominator / self.denominator

    def add(self, part: TrainingShard, *, is_last: bool) -> TrainingShard:
        """Returns the part with the weights to use, and with the counts and metrics of all parts so far."""
        [update] = part.updates
        self.denominator += part.denominator
        self.num_samples += update.num_samples
        self.num_tokens += update.num_tokens * bool(update.num_samples or is_last)
        for name, values in part.metrics.items():
            self.metrics.setdefault(name, []).extend(values)
        factor = part.denominator / (self.denominator if is_last else self.first_denominator)
        counted = replace(update, num_samples=self.num_samples, num_tokens=self.num_tokens)
        return replace(part, weights=part.weights * factor, updates=[counted], metrics=self.metrics)
