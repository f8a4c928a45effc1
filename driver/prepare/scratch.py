"""Where something is prepared before it gets its name."""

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
    """What a killed process had half prepared in the same folder is thrown away."""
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
