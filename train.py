"""The training loop, and the entrypoint of the Ray job: `ray job submit -- python train.py --model qwen ...`."""

import sys

from actors.job import Job, running
from driver.entry import enter_job
from tandem.run.metrics import Stopwatch


def train(job: Job) -> None:
    config, rollout, trainer = job.config, job.rollout, job.trainer

    if job.caught_up:
        job.sync_weights()
        if trainer.step == 0 or job.due(config.eval.every):
            job.evaluate()

    while trainer.step < config.run.steps:
        timed = Stopwatch()
        with timed("generate"):
            batch = rollout.batch(trainer.step + 1)
        with timed("train"):
            learned = trainer.train(batch.samples)
        with timed("sync"):
            if job.caught_up:
                job.sync_weights()
        job.record_step(batch.metrics | learned | timed.read())

        if job.due(config.checkpoint.every):
            trainer.save()
        if job.due(config.eval.every) and job.caught_up:
            job.evaluate()

    trainer.export(job.folder.hf)


if __name__ == "__main__":
    with enter_job(sys.argv[1:]) as plan, running(plan) as job:
        train(job)
