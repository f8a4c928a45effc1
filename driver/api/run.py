"""Starts a run from Python, and follows, stops, resumes and reads any run by its folder."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from driver.api.process import execute_elsewhere, print_line
from driver.api.state import full_status, has_job, stop_run
from driver.display.tail import tail_lines
from driver.launchers.base import LaunchRecord, Show
from tandem.run.folder import RunFolder
from tandem.run.status import Status
from tandem.system.errors import InputError, RunError
from tandem.system.messages import STARTED, printable
from tandem.system.paths import absolute

if TYPE_CHECKING:  # `tandem status` would wait for these, so the methods import what they need.
    from pandas import DataFrame

    from driver.api.inputs import Experiment, Settings


class Run:
    """A run's folder. The run goes on if this object, or its whole process, is gone."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path, self._log_offset = absolute(path), 0
        self._launched: tuple[Sequence[str], str, Path | None] | None = None

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def folder(self) -> RunFolder:
        """The folder in which the job writes. For Modal and Lepton, that is on their storage."""
        launch = LaunchRecord.of(self.path)
        if not (folder := RunFolder(Path(launch.run_dir or "") if launch else self.path)).record():
            elsewhere = f"Its files are in {folder.path} on {launch.service.title()}'s nodes." if launch else None
            raise InputError(f"{self.path} holds no Tandem run. {elsewhere or 'Give the folder that has run.json.'}")
        return folder

    def status(self) -> Status:
        return full_status(RunFolder(self.path))

    @property
    def is_going(self) -> bool:
        """Whether a job is training the run, or waits in a queue to."""
        with suppress(InputError):  # It has not begun.
            return (status := self.status()).on_cluster and status.state in ("starting", "running")
        return False

    def follow(self, show: Show = print_line) -> Status:
        """Shows the job's messages until it ends, and raises RunError if it failed. An interrupt leaves it running."""

        def show_printable(line: str) -> None:
            show(printable(line))

        if launch := LaunchRecord.of(self.path):
            launch.job().follow(show_printable)
        else:
            log = (folder := self.folder).logs / "job.log"
            if not self._log_offset and log.exists():  # Earlier jobs' messages are left out.
                text = log.read_bytes()
                self._log_offset = text.rfind(b"\n", 0, max(0, text.rfind(STARTED.encode()))) + 1
            self._log_offset = tail_lines(log, self._log_offset, lambda: has_job(folder), show_printable)
        if (status := self.status()).state == "failed":
            raise RunError(f"The run in {self.path} has failed at step {status.step}. {status.error or ''}".strip())
        return status

    def stop(self, *, keep: bool = False, wait_minutes: float = 30, show: Show = print_line) -> Status:
        """Has the job save a checkpoint and exit. `keep` leaves the servers up for `resume`."""
        if (status := self.status()).on_cluster:
            status = stop_run(RunFolder(self.path), show, keep=keep, wait_minutes=wait_minutes)
        return status

    def resume(
        self, changes: "Settings | None" = None, *, accept_changes: bool = False, show: Show = print_line
    ) -> "Run":
        """Starts the run again with its saved settings. A change to what it learns needs `accept_changes`."""
        from driver.api.inputs import flags_of

        more = [*flags_of(changes or {}, RunFolder(self.path).inputs), *["--resume"] * accept_changes]
        if LaunchRecord.of(self.path):  # Its config.yaml names staged copies, and lacks the site's settings.
            if not self._launched:
                raise InputError(f"A launcher has run {self.path}. To resume it, repeat its `start` or its command.")
            arguments, on, site = self._launched
            return self.submit([*(each for each in arguments if each != "--resume"), *more], on, site, show)
        if not (saved := self.folder.config_file).exists():
            raise InputError(f"The run in {self.path} ended before it saved its settings. Call `start` again.")
        return self.submit([str(saved), *more, f"--run.dir={self.path}"], None, None, show)

    def metrics(self) -> "DataFrame":
        """Returns a row for each step, indexed by `step`, with that step's evaluation in the `eval/...` columns."""
        from driver.api import tables

        return tables.metrics_of(self.folder)

    def samples(
        self, steps: int | Iterable[int] | None = None, *, evaluation: str | None = None, tokens: bool = False
    ) -> "DataFrame":
        """Returns a row for each sample of these steps, or of all. `tokens` adds the per-token columns.

        `evaluation` names a set to read in place of the training batches. That of `data.eval` is "".
        """
        from driver.api import tables

        return tables.samples_of(self.folder, [steps] if isinstance(steps, int) else steps, evaluation, tokens)

    def report(self, *others: "Run | str | os.PathLike[str]", output: str | os.PathLike[str] | None = None) -> Path:
        """Writes the report, or one that compares this run with `others`, and returns its path."""
        from tandem.report.page import write_report

        folders = [(each if isinstance(each, Run) else Run(each)).folder for each in (self, *others)]
        return write_report(folders, None if output is None else absolute(output))

    def submit(self, arguments: Sequence[str], on: str | None, site: Path | None, show: Show) -> "Run":
        """Submits a job with `tandem run`'s arguments, which must name this folder, and returns once it runs."""
        try:
            execute_elsewhere(arguments, show, detach=True, until_started=True, on=on, site=site)
        except InputError as error:
            raise InputError(str(error).replace("add --resume.", "give accept_changes=True (--resume).")) from None
        log, self._launched = RunFolder(self.path).logs / "job.log", (arguments, on, site) if on else None
        self._log_offset = log.stat().st_size if log.exists() else 0
        return self


def start(
    settings: "Settings",
    *,
    experiment: "Experiment" = None,
    on: str | None = None,
    site: Path | None = None,
    accept_changes: bool = False,
    show: Show = print_line,
) -> Run:
    """Checks a run, submits it, and returns once its job runs. The same call again finds or resumes it.

    `settings` override the `experiment`, which is a recipe's name or a YAML file. A reward, an agent or another
    plug-in may be a function, and data may be a list of dicts, a `datasets.Dataset` or a DataFrame.
    """
    from driver.api.inputs import config_of, flags_of

    source = [os.fspath(experiment)] if experiment else []
    run = Run(config_of([*source, *flags_of(settings, None)]).run.dir)
    arguments = [*source, *flags_of(settings, RunFolder(run.path).inputs), *["--resume"] * accept_changes]
    if not run.is_going:
        return run.submit(arguments, on, site, show)
    execute_elsewhere(
        [each for each in arguments if each != "--resume"], lambda _: None, dry_run=True, on=on, site=site
    )
    show(f"The run in {run.path} is going already. For other settings to take effect, stop it first.")
    return run
