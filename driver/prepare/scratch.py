"""Scratch folders under TANDEM_HOME, in which a result is built before it is renamed into place."""

import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from tandem.run import heartbeat

PREFIX, HEARTBEAT_FILE = ".preparing-", "pulse"


@contextmanager
def scratch_beside(target: Path) -> Iterator[Path]:
    """Yields a temporary folder next to `target`, and deletes those that killed processes have left there."""
    target.parent.mkdir(parents=True, exist_ok=True)
    for other in target.parent.glob(f"{PREFIX}*"):
        with suppress(OSError):
            is_new = time.time() - other.stat().st_mtime < heartbeat.FRESH_SECONDS
            if not (heartbeat.read(file) if (file := other / HEARTBEAT_FILE).exists() else is_new):
                shutil.rmtree(other)
    with (
        tempfile.TemporaryDirectory(prefix=PREFIX, dir=target.parent, ignore_cleanup_errors=True) as scratch,
        closing(heartbeat.Heartbeat(Path(scratch) / HEARTBEAT_FILE)),
    ):
        yield Path(scratch)


@contextmanager
def building(target: Path, is_complete: Callable[[Path], bool] = Path.is_dir) -> Iterator[Path]:
    """Yields a path to create, and then renames it to `target`, unless another process has completed that meanwhile."""
    with scratch_beside(target) as scratch:
        yield scratch / "draft"
        if not is_complete(target):
            with suppress(FileNotFoundError):
                target.rename(scratch / "damaged")
            (scratch / "draft").rename(target)
