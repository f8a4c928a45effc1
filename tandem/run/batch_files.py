"""Names the journal's files. It is separate from journal.py so that `tandem status` needn't import pyarrow."""

from pathlib import Path


def path_of(folder: Path, step: int) -> Path:
    return folder / f"step_{step:07d}.parquet"


def steps_in(folder: Path) -> list[int]:
    return sorted(int(path.stem[5:]) for path in folder.glob("step_*.parquet") if path.stem[5:].isdigit())


def last_step(folder: Path) -> int:
    return max(steps_in(folder), default=0)
