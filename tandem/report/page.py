"""Renders the report, and rewrites a run's own report while it trains."""

import base64
import hashlib
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from string import Template

from tandem.report.summary import summarize
from tandem.run.fence import Fence, FenceLost
from tandem.run.folder import RunFolder
from tandem.system.environment import python_path
from tandem.system.errors import RunError, reason_of
from tandem.system.messages import say

REFRESH_SECONDS = 30
MAX_TIME_FRACTION = 0.01
"""The job spends at most this fraction of its time on the report."""


def render(folders: Sequence[RunFolder], steps: Sequence[int] = ()) -> str:
    """Returns the page. All users' and models' text is in one block of JSON, which the script never parses as HTML."""
    frame, style, script = (Path(__file__).with_suffix(kind).read_text("utf-8") for kind in (".html", ".css", ".js"))
    common = os.path.commonpath([folder.path.parent for folder in folders])
    runs = [summarize(folder, steps) | {"name": str(folder.path.relative_to(common))} for folder in folders]
    data = json.dumps({"written": time.time(), "runs": runs}, separators=(",", ":")).replace("<", "\\u003c")
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return Template(frame).substitute(style=style, script=script, script_hash=script_hash, data=data)


@contextmanager
def reporting(folder: RunFolder, fence: Fence) -> Iterator[None]:
    """Rewrites the run's report periodically while the block runs, and once more after it."""
    ended = threading.Event()

    def render_elsewhere() -> bytes:
        """Reading a long run's metrics takes much memory, which the job would never give back."""
        command, env = [sys.executable, "-P", "-m", __name__, str(folder.path)], os.environ | python_path(os.environ)
        if (done := subprocess.run(command, capture_output=True, env=env)).returncode:
            raise RunError(done.stderr.decode(errors="replace").strip().rpartition("\n")[2])
        return done.stdout

    def write(page: Callable[[], str | bytes]) -> None:
        try:
            with suppress(FenceLost):
                fence.write(folder.report, page(), durable=False)
        except Exception as error:  # A broken report must not stop the run.
            say(f"WARNING: {folder.report} could not be written: {reason_of(error)}")

    def refresh() -> None:
        seconds = 0.0
        while not ended.wait(max(REFRESH_SECONDS, seconds / MAX_TIME_FRACTION)):
            started = time.monotonic()
            write(render_elsewhere)
            seconds = time.monotonic() - started

    (thread := threading.Thread(target=refresh, daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        write(lambda: render([folder]))


if __name__ == "__main__":
    sys.stdout.buffer.write(render([RunFolder(Path(sys.argv[1]))]).encode())
