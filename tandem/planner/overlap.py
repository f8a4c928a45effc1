"""Decides whether the trainer starts on a batch's finished groups, while the servers generate the rest."""

from tandem.algorithms.presets import Algorithm
from tandem.config.schema import Config
from tandem.planner.layout import Layout
from tandem.system.errors import InputError


def overlaps(config: Config, layout: Layout) -> bool:
    """On a CPU, servers that we start use the trainer's cores, so there it gains nothing."""
    algorithm = Algorithm.of(config.algorithm, config.rollout.max_tokens)
    obstacles = {
        "a run that doesn't both generate and train": not (config.generates and layout.trains),
        "rollout.colocate, where the two take turns": layout.colocated,
        "rollout.max_staleness, which overlaps whole steps": config.rollout.max_staleness,
        "run.deterministic, since timing would set the order of the sums": config.run.deterministic,
        "several optimizer.updates": config.optimizer.updates > 1,
        "a critic": algorithm.has_critic,
        "algorithm.normalize batch, which needs every reward first": algorithm.normalize == "batch",
        "algorithm.router_loss": algorithm.router_loss,
    }
    obstacle = next((name for name, holds in obstacles.items() if holds), None)
    if config.trainer.overlap and obstacle:
        raise InputError(f"trainer.overlap can't go with {obstacle}.")
    if config.trainer.overlap is not None:
        return config.trainer.overlap
    return not obstacle and (layout.device == "cuda" or layout.engine == "attached")
