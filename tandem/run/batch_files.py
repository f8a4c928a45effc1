"""Names the journal's files. It is separate from journal.py so that `tandem status` needn't import pyarrow."""

from collections.abc import Iterable
from pathlib import Path

from tandem.system.errors import InputError


def path_of(folder: Path, step: int) -> Path:
    return folder / f"step_{step:07d}.parquet"


def steps_in(folder: Path) -> list[int]:
    return sorted(int(path.stem[5:]) for path in folder.glob("step_*.parquet") if path.stem[5:].isdigit())


def last_step(folder: Path) -> int:
    return max(steps_in(folder), default=0)


def require_steps(folder: Path, wanted: Iterable[int] | None) -> list[int]:
    """Returns the wanted steps, or without any all that are kept. Raises if one is missing."""
    kept = steps_in(folder)
    steps = kept if wanted is None else list(wanted)
    if missing := sorted(set(steps) - set(kept)):
        has = f"steps {kept[0]} to {kept[-1]}" if kept else "no step"
        raise InputError(f"{folder} has no step {missing[0]}. It has {has}.")
    return steps


def evaluation_sets(folder: Path) -> dict[str, Path]:
    """Returns the folder of each evaluation set that has samples. That of `data.eval` has the empty name."""
    found = {"": folder / "_eval"} | {each.name: each for each in sorted(folder.glob("_eval/*/"))}
    return {name: each for name, each in found.items() if steps_in(each)}
