"""The training loop, and the entrypoint of the Ray job: `ray job submit -- python train.py --model qwen ...`."""

import sys

from actors.controller.attempt import Attempt
from actors.controller.supervisor import supervise
from driver.entry import enter_job
from tandem.run.metrics import Stopwatch


def train(attempt: Attempt) -> None:
    """Trains from the newest saved step on. If the trainer dies, this is called again with a new attempt."""
    config, trainer = attempt.config, attempt.trainer

    attempt.sync_weights()
    attempt.save()
    if trainer.is_at_start or attempt.due(config.eval.every):
        attempt.evaluate()

    while trainer.step < config.run.steps:
        timed = Stopwatch()
        with timed("generate"):
            batch = attempt.next_batch()
        with timed("train"):
            metrics = attempt.train_on(batch)
        with attempt.recording(batch.metrics | metrics, timed), timed("sync"):
            attempt.sync_weights()

        attempt.save()
        if attempt.due(config.eval.every):
            attempt.evaluate()

    attempt.export()


if __name__ == "__main__":
    with enter_job(sys.argv[1:]) as plan:
        supervise(plan, train)
