"""The limits of what a job mends by itself: how often it replaces a trainer, and which batches it skips."""

from tandem.config.schema import Config
from tandem.run.folder import RunWriter
from tandem.system.errors import BadBatch

STEPS_PER_RESTART = 5
STEPS_BETWEEN_SKIPS = 20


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

    def add(self, step: int, error: BadBatch) -> None:
        """Records a step whose gradient was not finite. Raises if that happened shortly before too."""
        if earlier := [each for each in self._recorded if 0 < step - each <= STEPS_BETWEEN_SKIPS]:
            raise BadBatch(
                f"Step {step}: {error} Step {earlier[-1]} was skipped for that already. To go on without this batch "
                f"too, add --trainer.skip_steps {','.join(map(str, [*self._given, step]))} --resume, or lower "
                "optimizer.lr."
            ) from None
        self._writer.update(skipped_steps=sorted([*self._recorded, step]))

    def forget_after(self, step: int) -> None:
        """Gives later steps another chance, for when they will be trained in another way."""
        self._writer.update(skipped_steps=[each for each in self._recorded if each <= step])

    @property
    def _recorded(self) -> list[int]:
        return self._writer.record.get("skipped_steps", [])
