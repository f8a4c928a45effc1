"""Runs two small steps that learn nothing, to show what a run would see and how long its steps would take."""

import os
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from driver.api.inputs import Experiment, Settings, config_of, flags_of
from driver.api.process import execute_elsewhere, print_line
from driver.api.run import Run
from driver.launchers.base import Show
from driver.settings.load import RunRequest
from tandem.algorithms.presets import Algorithm
from tandem.batch.statistics import rewards_differ, summarize
from tandem.config.schema import Config
from tandem.report.preview_text import describe
from tandem.run import metrics
from tandem.run.folder import RunFolder
from tandem.run.journal import read_batch
from tandem.system.errors import InputError

GROUPS = 8
STEPS = (1, 2)
"""Only the second is timed, since the first warms up the kernels."""


@dataclass(frozen=True)
class Preview:
    run: Run
    """The two steps, for their samples and their report."""
    figures: dict[str, Any]

    def __str__(self) -> str:
        return describe(self.run.folder, self.figures)


def preview(
    settings: Settings,
    *,
    experiment: Experiment = None,
    groups: int = GROUPS,
    on: str | None = None,
    site: Path | None = None,
    show: Show = print_line,
) -> Preview:
    """Samples and scores two batches of `groups` prompts at most. It takes what `start` takes. Print the result."""
    source = [os.fspath(experiment)] if experiment else []
    folder = preview_folder([*source, *flags_of(settings, None)])
    return preview_in(folder, [*source, *flags_of(settings, RunFolder(folder).inputs)], groups, on, site, show)


def preview_folder(arguments: Sequence[str]) -> Path:
    if not (config := config_of(arguments)).generates or config.eval.only:
        raise InputError("A preview shows what RL would sample. For SFT's and DPO's rows, run `tandem data`.")
    return config.run.dir.with_name(f"{config.run.dir.name}-preview") / time.strftime("%y%m%d-%H%M%S")


def preview_in(
    folder: Path, arguments: Sequence[str], groups: int, on: str | None, site: Path | None, show: Show
) -> Preview:
    if groups < 1:
        raise InputError(f"A preview needs at least one group, and not {groups}.")
    execute_elsewhere(arguments, show, on=on, site=site, adapt=partial(_as_preview, folder, groups))
    return Preview(run := Run(folder), figures_of(config_of(arguments), run.folder))


def figures_of(config: Config, folder: RunFolder) -> dict[str, Any]:
    """`config` is that of the real run."""
    batches = [read_batch(folder.rollouts, step) for step in STEPS]
    samples = [each for batch in batches for each in batch]
    groups = [list(group) for _, group in groupby(samples, lambda each: each.group)]
    lengths, signal = [each.num_trained_in_episode for each in samples], statistics.fmean(map(rewards_differ, groups))
    timed = [line for line in metrics.read(folder.metrics) if metrics.is_step(line)][-1]
    figures = summarize(samples) | {"groups": len(groups), "samples": len(samples), "groups_with_signal": signal}
    figures |= {"median_length": statistics.median(lengths), "longest_length": max(lengths)}
    scale = config.rollout.prompts / len({each.group for each in batches[-1]})
    steps = None if config.run.epochs else config.run.steps
    return figures | {"entropy": timed.get("entropy"), "steps": steps} | expected_seconds(config, timed, scale, signal)


def expected_seconds(config: Config, timed: metrics.Metrics, scale: float, signal: float) -> dict[str, Any]:
    """Scales a step of `scale` times fewer groups to a whole one, of whose groups `signal` would teach anything.

    Servers with room to spare take no longer for more groups, and full ones take longer in proportion: hence a range.
    """
    algorithm, staleness = Algorithm.of(config.algorithm, 1), config.rollout.max_staleness
    draws = min(1 / (signal or 1e-9), algorithm.max_draws) if algorithm.dynamic_sampling else 1
    skips = config.trainer.skip_zero_advantage and algorithm.compares_samples and not algorithm.learns_without_advantage
    trained = min(1, signal * draws) if skips or algorithm.dynamic_sampling else 1
    generate = [timed["generate_seconds"], timed["generate_seconds"] * scale * draws]
    train, sync = timed["train_seconds"] * scale * trained, timed["sync_seconds"]
    if staleness:
        step = [max(generate[0] / (1 + staleness), train) + sync, max(generate[1], train) + sync]
    else:
        step = [each + train + sync for each in generate]
    times = {"step_seconds": step, "generate_seconds": generate, "train_seconds": train, "sync_seconds": sync}
    return times | {"draws": draws}


def _as_preview(folder: Path, groups: int, request: RunRequest) -> RunRequest:
    """Keeps the model, data, reward and layout. Every sample is trained on, in turn, so that each phase is timed."""
    config, size = request.config, min(groups, request.config.rollout.prompts)
    run = {"dir": folder, "steps": len(STEPS), "epochs": None, "preview": True, "on_failure": "free"}
    changes: dict[str, dict[str, Any]] = {
        "run": run | {"webhook": None, "profile": (), "hours": None},
        "rollout": {"prompts": size, "max_staleness": 0, "keep": None},
        "algorithm": {"dynamic_sampling": None if config.algorithm.name == "distill" else False, "filter": None},
        "optimizer": {"lr": 0.0, "min_lr": 0.0, "updates": min(size, config.optimizer.updates)},
        "critic": {"warmup_steps": 0} if config.algorithm.has_critic else {},
        "trainer": {"skip_zero_advantage": False, "overlap": False, "skip_steps": (), "standby_seconds": None},
        "checkpoint": {"load_position": False, "in_memory": False, "export": None, "hub_repo": None},
        "data": {"eval": None},
        "eval": {"sets": {}},
        "wandb": {"mode": "disabled"},
        "tensorboard": {"enabled": False},
        "mlflow": {"uri": None},
    }
    for section, own in changes.items():
        config = config.with_changes(section, **own)
    return replace(request, config=config)
