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
from dataclasses import asdict
from pathlib import Path
from string import Template

from tandem.report import seeds
from tandem.report.samples import SELECTION, Wanted
from tandem.report.summary import summarize
from tandem.run.fence import Fence, FenceLost
from tandem.run.folder import RunFolder
from tandem.run.status import status_of
from tandem.system.environment import python_path
from tandem.system.errors import InputError, RunError, reason_of
from tandem.system.messages import say
from tandem.system.paths import absolute
from tandem.system.publish import write_file

FILES = ("page.html", "page.css", "elements.js", "charts.js", "samples.js", "page.js")
REFRESH_SECONDS = 30
MAX_TIME_FRACTION = 0.02
"""The job spends at most this fraction of its time on the report."""


def render(folders: Sequence[RunFolder], wanted: Wanted = SELECTION, *, is_live: bool = False) -> str:
    """Returns the page. All users' and models' text is in one block of JSON, which the script never parses as HTML."""
    frame, style, *scripts = ((Path(__file__).parent / name).read_text("utf-8") for name in FILES)
    common, script = os.path.commonpath([folder.path.parent for folder in folders]), "".join(scripts)
    runs = [summarize(each, wanted, len(folders)) | {"name": str(each.path.relative_to(common))} for each in folders]
    whole = {"written": time.time(), "runs": runs, "seeds": seeds.over_seeds(folders), "wanted": asdict(wanted)}
    data = json.dumps(whole | {"refresh": REFRESH_SECONDS * is_live}, separators=(",", ":")).replace("<", "\\u003c")
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return Template(frame).substitute(style=style, script=script, script_hash=script_hash, data=data)


def write_report(
    folders: Sequence[RunFolder], target: Path | None = None, wanted: Wanted = SELECTION, *, is_live: bool = False
) -> Path:
    """Writes the page, by default into the run's folder, or as comparison.html for several runs."""
    target = target or (folders[0].path / wanted.file_name if len(folders) == 1 else absolute("comparison.html"))
    if target.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--output is {target}, but its name should end in .html.")
    is_rewritten = target == folders[0].report and bool(status_of(folders[0]).job_pid)
    page = render(folders, wanted, is_live=is_live or is_rewritten)
    try:
        write_file(target, page)
    except OSError as error:
        raise InputError(f"{target} can't be written: {error.strerror}. Name another file with --output.") from None
    return target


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
    sys.stdout.buffer.write(render([RunFolder(Path(sys.argv[1]))], is_live=True).encode())
