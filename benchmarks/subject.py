"""A run that a benchmark starts, kills and starts again, in a home of its own."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from driver.cluster import head
from tandem.run.folder import RunFolder
from tandem.run.status import Status, status_of
from tandem.system.paths import tail

PATIENCE_SECONDS = 600


@contextmanager
def scratch_home() -> Iterator[Path]:
    """Yields a folder. It is kept if the block fails, for its logs."""
    scratch = tempfile.TemporaryDirectory(prefix="benchmark-")
    os.environ["TANDEM_HOME"] = f"{scratch.name}/home"
    os.environ.pop("RAY_ADDRESS", None)
    try:
        yield Path(scratch.name)
    except BaseException:
        head.down()
        print(f"The logs are in {Path(scratch.name).rename(f'{scratch.name}-failed')}.", file=sys.stderr)
        raise
    head.down()
    scratch.cleanup()


class Subject:
    def __init__(self, folder: Path, settings: dict[str, object]) -> None:
        self.folder, self._log = RunFolder(folder), folder.with_suffix(".log")
        self.settings = settings | {"run.dir": folder}

    def start(self) -> None:
        flags = [f"--{key}={value}" for key, value in self.settings.items()]
        with self._log.open("ab") as log:
            self._driver = subprocess.Popen([sys.executable, "-m", "driver.execute", *flags], stdout=log, stderr=log)

    @property
    def pid(self) -> int:
        return self._driver.pid

    @property
    def running(self) -> bool:
        return self._driver.poll() is None

    @property
    def status(self) -> Status | None:
        return status_of(self.folder) if self.folder.record() else None

    def until(self, condition: Callable[[Status], object]) -> Status | None:
        """None if the command ends first."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self.running:
            if (status := self.status) and condition(status):
                return status
            if time.monotonic() > deadline:
                raise self.failure(f"stood still for {PATIENCE_SECONDS} seconds")
            time.sleep(0.1)
        return None

    def wait(self) -> int:
        return self._driver.wait()

    def finish(self) -> None:
        self.start()
        if self.wait():
            raise self.failure("failed")

    def failure(self, what: str) -> SystemExit:
        return SystemExit(f"The run {what}:\n{tail(self._log)}")
