"""The names of the journal's files, apart from their contents so that `tandem status` needs no pyarrow."""

from pathlib import Path


def path_of(folder: Path, step: int) -> Path:
    return folder / f"step_{step:07d}.parquet"


def steps_in(folder: Path) -> list[int]:
    return sorted(int(path.stem[5:]) for path in folder.glob("step_*.parquet") if path.stem[5:].isdigit())


def last_step(folder: Path) -> int:
    return max(steps_in(folder), default=0)
