"""Scratch folders under TANDEM_HOME, in which a result is built before it is renamed into place."""

import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from tandem.run import heartbeat

PREFIX = ".preparing-"


@contextmanager
def scratch_beside(target: Path) -> Iterator[Path]:
    """Yields a temporary folder next to `target`, and deletes those that killed processes have left there."""
    target.parent.mkdir(parents=True, exist_ok=True)
    for other in target.parent.glob(f"{PREFIX}*"):
        with suppress(OSError):
            is_new = time.time() - other.stat().st_mtime < heartbeat.FRESH_SECONDS and not (other / "pulse").exists()
            if not (is_new or heartbeat.read(other / "pulse")):
                shutil.rmtree(other)
    with (
        tempfile.TemporaryDirectory(prefix=PREFIX, dir=target.parent, ignore_cleanup_errors=True) as scratch,
        closing(heartbeat.Heartbeat(Path(scratch) / "pulse")),
    ):
        yield Path(scratch)


@contextmanager
def building(target: Path) -> Iterator[Path]:
    """Yields an empty folder that is renamed to `target` after the block, unless another process was quicker."""
    with scratch_beside(target) as scratch:
        (draft := scratch / "draft").mkdir()
        yield draft
        if not target.is_dir():
            draft.rename(target)
