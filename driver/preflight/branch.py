"""Decides where a run with `checkpoint.load` starts: from which checkpoint, and at which step and rows."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tandem.config.schema import CheckpointConfig, Config
from tandem.run import checkpoints
from tandem.run.checkpoints import Position
from tandem.run.folder import ANOTHER_RUN, RunFolder
from tandem.system.errors import InputError

KEY = "checkpoint.load_position"


@dataclass(frozen=True)
class BranchPoint:
    continues: bool = False
    position: Position = field(default_factory=Position)
    notes: tuple[str, ...] = ()


def origin(settings: CheckpointConfig, folder: RunFolder) -> str | None:
    """Returns the checkpoint that the run starts from. Once the run has its own, that one need no longer exist."""
    asked, loaded = settings.load, "" if settings.load_optimizer else " without its optimizer"
    if not checkpoints.latest_step(folder.checkpoints):
        return f"{checkpoints.find(asked)}{loaded}" if asked else None
    recorded = folder.record().get("learning", {}).get("checkpoint.load")
    if asked and not Path((recorded or "").removesuffix(loaded)).is_relative_to(asked):
        raise InputError(
            f"checkpoint.load starts a new run, but {folder.path} holds one that did not start from {asked}. "
            f"{ANOTHER_RUN}"
        )
    return recorded


def start_of(config: Config, learning: Mapping[str, Any]) -> BranchPoint:
    """A run that has begun keeps what was decided for it."""
    settings, folder = config.checkpoint, RunFolder(config.run.dir)
    recorded = folder.record().get("learning", {}).get(KEY, False)
    if not settings.load or checkpoints.latest_step(folder.checkpoints):
        return BranchPoint(recorded)
    source, wanted = checkpoints.find(settings.load), settings.load_position
    if not (source / checkpoints.MANIFEST).exists():
        if wanted:
            raise InputError(f"{KEY} needs a checkpoint that Tandem has trained, and {source} is not one.")
        return BranchPoint()
    if damage := checkpoints.damage(source, slice(0)):
        raise InputError(f"checkpoint.load: {source} is damaged: {damage}.")
    if wanted is None and any(folder.rollouts.glob("*.parquet")):
        wanted = recorded
    if wanted is None and (reason := _why_afresh(settings, source, learning)):
        note = f"The steps, the schedule and the data start from the beginning, since {reason}. See {KEY}."
        return BranchPoint(notes=(note,))
    if wanted is False:
        return BranchPoint()
    if (position := checkpoints.position_of(source)).step >= config.run.steps:
        raise InputError(
            f"The branch goes on after step {position.step} of checkpoint.load, and run.steps is {config.run.steps}. "
            f"Raise run.steps, or count from 0 again with --{KEY} false."
        )
    note = f"The branch goes on after step {position.step}, in the data and in the learning rate's schedule."
    return BranchPoint(True, position, (note,))


def _why_afresh(settings: CheckpointConfig, source: Path, learning: Mapping[str, Any]) -> str | None:
    if not settings.load_optimizer:
        return "the optimizer does"
    if not (theirs := RunFolder(source.parent.parent).record().get("learning")):
        return "checkpoint.load is outside its run's folder, so its data is unknown"
    return None if _data_of(theirs) & _data_of(learning) else "checkpoint.load was trained on other data"


def _data_of(learning: Mapping[str, Any]) -> set[tuple[str, str]]:
    """Returns the name and the digest of each training source."""
    named = {(name, each["data"]) for name, each in learning.get("data.sources", {}).items()}
    return named or {("", learning.get("data.train", ""))}
