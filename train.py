"""The training loop, and the entrypoint of the Ray job: `ray job submit -- python train.py --model qwen ...`."""

import sys

from actors.controller.attempt import Attempt
from actors.controller.supervisor import supervise
from driver.entry import enter_job
from tandem.run.metrics import Stopwatch


def train(job: Attempt) -> None:
    """Goes on from the trainer's checkpoint. It is called again with a new trainer if this one dies."""
    config, trainer = job.config, job.trainer

    job.sync_weights()
    if trainer.step == 0 or job.due(config.eval.every):
        job.evaluate()

    while trainer.step < config.run.steps:
        timed = Stopwatch()
        with timed("generate"):
            batch = job.next_batch()
        with timed("train"):
            learned = job.train_on(batch)
        with job.recording(batch.metrics | learned, timed), timed("sync"):
            job.sync_weights()

        if job.due(config.checkpoint.every):
            trainer.save(wait=trainer.step == config.run.steps)
        if job.due(config.eval.every):
            job.evaluate()

    job.export()


if __name__ == "__main__":
    with enter_job(sys.argv[1:]) as plan:
        supervise(plan, train)
