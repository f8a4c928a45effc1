"""The learning rate follows from the step's number, so a resumed run has no scheduler's state to lose."""

import math

from tandem.config.schema import OptimizerConfig


def learning_rate(settings: OptimizerConfig, total_steps: int, step: int, update: int = 0) -> float:
    """Returns the rate for one optimizer update. Steps count from 1, and a step's updates from 0."""
    done = (step - 1) * settings.updates + update
    total = (settings.decay_steps or total_steps) * settings.updates
    warmup = settings.warmup_steps * settings.updates or round(settings.warmup_share * total)
    if done < warmup:
        return settings.lr * (done + 1) / warmup
    if settings.schedule == "constant":
        return settings.lr
    progress = min(1.0, (done - warmup) / max(1, total - warmup))
    left = 1 - progress if settings.schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return settings.min_lr + (settings.lr - settings.min_lr) * left
