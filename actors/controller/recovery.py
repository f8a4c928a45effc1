"""The limits of what a job mends by itself: how often it replaces a trainer, and which batches it skips."""

import statistics
from collections.abc import Sequence

from tandem.config.schema import Config
from tandem.plan import Plan
from tandem.run import metrics
from tandem.run.folder import RunWriter
from tandem.run.metrics import Metrics
from tandem.system.errors import BadBatch

STEPS_PER_RESTART = 5
STEPS_BETWEEN_SKIPS = 20
RECENT_STEPS, MIN_RECENT_STEPS, RECENT_BYTES = 20, 5, 1 << 18


class RestartBudget:
    """`run.max_restarts` restarts. New steps earn them back, so only deaths in quick succession end a job."""

    def __init__(self, limit: int) -> None:
        self._limit = self.left = limit
        self._counted_step: int | None = None

    def spend(self, step: int) -> bool:
        """Takes a restart for a trainer that was lost after this step. Returns whether there was one."""
        if self._counted_step is None:
            self._counted_step = step
        earned = max(0, step - self._counted_step) // STEPS_PER_RESTART  # Retrained steps earn nothing.
        self._counted_step += earned * STEPS_PER_RESTART
        if not (available := min(self._limit, self.left + earned)):
            return False
        self.left = available - 1
        return True


class SkippedSteps:
    """The steps whose batches are not trained on. `run.json` keeps them, so that a replay skips the same ones."""

    def __init__(self, config: Config, writer: RunWriter) -> None:
        self._given, self._writer = config.trainer.skip_steps, writer

    def __contains__(self, step: int) -> bool:
        return step in self._given or step in self._recorded

    def add(self, steps: Sequence[int], problem: str) -> None:
        """Records the steps that are to blame for a problem. Raises if one was skipped shortly before too."""
        if earlier := [each for each in self._recorded if 0 <= steps[-1] - each <= STEPS_BETWEEN_SKIPS]:
            every = sorted({*self._given, *self._recorded, *steps})
            raise BadBatch(
                f"{problem} Step {earlier[-1]} was skipped already. To skip another, add --trainer.skip_steps "
                f"{','.join(map(str, every))} --resume, or lower optimizer.lr."
            ) from None
        self._writer.update(skipped_steps=sorted({*self._recorded, *steps}))

    def forget_after(self, step: int) -> None:
        """Gives later steps another chance, for when they will be trained in another way."""
        self._writer.update(skipped_steps=[each for each in self._recorded if each <= step])

    @property
    def _recorded(self) -> list[int]:
        return self._writer.record.get("skipped_steps", [])


class SpikeDetector:
    """Compares a step with those before it. It starts from `metrics.jsonl`, so a restart changes no verdict."""

    def __init__(self, plan: Plan, since: int) -> None:
        """Steps up to `since` were trained with other settings, and don't count."""
        self._config, file = plan.config, plan.folder.metrics
        lines, _ = metrics.read_from(file, max(0, file.stat().st_size - RECENT_BYTES) if file.exists() else 0)
        self._steps = {line["step"]: line for line in lines if metrics.is_step(line) and line["step"] > since}

    def add(self, step: int, values: Metrics) -> None:
        self._steps[step] = values
        self._steps.pop(step - RECENT_STEPS, None)

    def find(self, step: int, values: Metrics) -> str | None:
        """Describes a value that has blown up, if there is one."""
        if not self._config.trainer.skip_spikes:
            return None
        before = [self._steps.get(each, {}) for each in range(step - RECENT_STEPS, step)]
        for key, name in {"grad_norm": "gradient's norm", "loss": "loss", "approx_entropy": "entropy"}.items():
            recent = [abs(each[key]) for each in before if each.get(key) and "skipped" not in each]
            if key in values and len(recent) >= MIN_RECENT_STEPS and abs(values[key]) > self._limit(key, recent):
                return f"the {name} is {values[key]:.3g}, and was at most {max(recent):.3g} in the steps before."
        return None

    def _limit(self, key: str, recent: list[float]) -> float:
        if key == "approx_entropy":  # It can't pass the log of the vocabulary's size, and may climb there in steps.
            return max(4 * (usual := statistics.median(recent)), usual + 2)
        return 100 * max(*recent, self._config.optimizer.clip_grad if key == "grad_norm" else 1)
