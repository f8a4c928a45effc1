"""The names in a `checkpoints/` folder. A checkpoint gets its name when it is whole, so a name can be trusted."""

import re
from pathlib import Path

from tandem.errors import InputError
from tandem.publish import remove_folder, write_file

TRACKER = "latest_checkpointed_iteration.txt"
RELEASE = "release"
"""Megatron's name for a converted model: weights, and no optimizer."""


def path_of(folder: Path, step: int) -> Path:
    return folder / f"iter_{step:07d}"


def saved_steps(folder: Path) -> list[int]:
    return sorted(int(path.name[5:]) for path in folder.glob("iter_*") if re.fullmatch(r"iter_\d+", path.name))


def latest_step(folder: Path) -> int:
    """0 if there is no checkpoint."""
    return max(saved_steps(folder), default=0)


def announce(folder: Path, step: int, keep: int) -> None:
    """Points Megatron's tools at a new checkpoint, and then drops the oldest."""
    write_file(folder / TRACKER, str(step))
    for old in saved_steps(folder)[:-keep]:
        remove_folder(path_of(folder, old))


def is_checkpoint(path: Path) -> bool:
    return all((path / name).is_file() for name in (".metadata", "metadata.json"))


def find(path: Path) -> Path:
    """The checkpoint meant by a run folder, its `checkpoints/`, a converted model, or a checkpoint's own path."""
    if not path.exists():
        raise InputError(f"checkpoint.load: {path} does not exist.")
    newest = [path_of(folder, latest_step(folder)) for folder in (path, path / "checkpoints")]
    for candidate in (path, *newest, path / RELEASE):
        if is_checkpoint(candidate):
            return candidate
    raise InputError(f"checkpoint.load: {path} holds no torch_dist checkpoint. A Hugging Face folder goes to --model.")
