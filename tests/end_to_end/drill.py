"""A short run that a test can hold at a chosen moment, damage, and start again."""

import os
import signal
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pyarrow.parquet as pq

from tandem.run.folder import RunFolder
from tandem.run.status import status_of
from tests.commands import finish, flags, succeeded, wait_for

FINAL = "hf/model.safetensors"


class Drill:
    """Gates and faults, such as `push-3` and `nan-3`, are described in faults/sitecustomize.py."""

    def __init__(self, user, settings):
        self.user, self.task = user, settings["run.dir"].parent
        self.faults = self.task / "faults"
        self.faults.mkdir()
        self.settings = settings | {"env.FAULTS": self.faults, "env.PYTHONPATH": Path(__file__).parent / "faults"}
        self.settings["public"] = "FAULTS"  # It is read as Python starts.
        self.command, self.env = ["tandem", "run"], {}
        self.driver, self._output = None, self.task / "output.txt"

    @property
    def dir(self):
        return self.settings["run.dir"]

    @property
    def status(self):
        return status_of(RunFolder(self.dir))

    @property
    def server_pids(self):
        return [server["pid"] for server in self.status.servers]

    @property
    def output(self):
        """What the last command has printed so far."""
        return self._output.read_text()

    def start(self, *words):
        (self.faults / "run-dir").write_text(str(self.dir))
        with self._output.open("w") as file:
            self.driver = self.user.start(*self.command, *flags(self.settings), *words, output=file, **self.env)

    def follow(self):
        """Runs `tandem logs -f` in the place of a driver that is gone."""
        with self._output.open("w") as file:
            self.driver = self.user.start("tandem", "logs", "-f", self.dir, output=file)

    def ends(self, code):
        assert finish(self.driver, 300).returncode == code, self.output
        return self.output

    def run(self, *words, code=0):
        self.start(*words)
        return self.ends(code)

    def arm(self, *names):
        for name in names:
            (self.faults / name).touch()

    def disarm(self, name):
        (self.faults / name).unlink()

    def until(self, condition):
        wait_for(lambda: condition() or self.driver.poll() is not None, 400)
        assert condition(), self.output

    def says(self, text):
        self.until(lambda: text in self.output)

    @contextmanager
    def at(self, gate):
        """Waits until the run reaches the gate, and holds it there while the block runs."""
        reached = self.faults / f"{gate}.reached"
        self.until(reached.exists)
        try:
            yield
        finally:
            reached.unlink()

    def pid_of(self, victim, index=0):
        status = self.status
        several = {"rank": status.trainer_pids, "server": self.server_pids}
        return several[victim][index] if victim in several else getattr(status, f"{victim}_pid")

    def send(self, victim, number=signal.SIGKILL, index=0):
        os.kill(pid := self.pid_of(victim, index), number)
        return pid

    def kill_head(self, part):
        """`part` is `machine`, `ray start`, or the name of one of Ray's programs."""
        processes = self.user.processes()
        chosen = {"machine": processes, "ray start": processes[:1]}.get(part)
        for process in chosen or [next(each for each in processes if each.name() == part)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def log(self, name):
        return [line.split() for line in (self.faults / f"{name}.log").read_text().splitlines()]

    def journal(self, column):
        """Maps each journalled step to the distinct values of that column."""
        table = pq.read_table(self.dir / "rollouts").to_pydict()
        found = {}
        for step, value in zip(table["step"], table[column], strict=True):
            found.setdefault(step, {})[value] = None
        return {step: list(values) for step, values in sorted(found.items())}

    def same_bits_as(self, run_dir):
        return (self.dir / FINAL).read_bytes() == (run_dir / FINAL).read_bytes()

    def clean_up(self):
        for reached in self.faults.glob("*.reached"):
            reached.unlink()
        if (self.dir / "run.json").exists() and self.status.on_cluster:
            succeeded(self.user.tandem("stop", self.dir, "--wait-minutes", 2))
        if self.driver:
            self.driver.kill()
