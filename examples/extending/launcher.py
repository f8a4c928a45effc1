"""A launcher that runs the job as a background process of this machine, with a Ray head of its own.

Copy this file to `driver/launchers/local.py`, and add the line `"local",` to `driver/settings/launchers.py`. Then:

    tandem run --model smollm2 --on local --local.nice 5 --detach
    tandem status runs/smollm2        # `tandem logs` and `tandem stop` work too
"""

import os
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import psutil
from pydantic import Field

from driver.display.tail import tail_lines
from driver.launchers.base import JobHandle, JobStatus, Launcher, LaunchRecord, Show, state_after
from driver.launchers.control_dir import ControlDir
from driver.launchers.job_spec import NODE_ARGUMENTS, JobSpec
from driver.launchers.site import SiteSettings
from driver.staging.snapshot import Snapshot
from tandem.config.schema import Config
from tandem.run.secrets import store
from tandem.system.errors import InputError
from tandem.system.hardware import Node, this_node


class LocalSettings(SiteSettings):
    """Each field is a flag `--local.KEY`, a key under `local:` in site.yaml, and a row of `tandem settings`."""

    nice: int = Field(10, ge=0, le=19)
    """How far the job's CPU priority is lowered."""


class LocalLauncher(Launcher):
    site: LocalSettings
    shares_disk = True

    def node(self) -> Node:
        return this_node()

    def adapt(self, spec: JobSpec, config: Config | None) -> JobSpec:
        if spec.nodes > 1:
            raise InputError(f"cluster.nodes is {spec.nodes}, but --on local has only this machine.")
        return replace(spec, goes_on=False)  # Nothing here would start the job again.

    def submit(self, spec: JobSpec, snapshot: Snapshot, secrets: Mapping[str, str]) -> LaunchRecord:
        snapshot.write(spec.staged_dir)
        control = ControlDir.of(spec.name)
        control.create()
        store(control.secrets, secrets)  # The node reads them from this private file.
        # With several nodes, each would also need RANK_VARIABLE and HOSTS_VARIABLE of job_spec.py.
        command = ["nice", f"-n{self.site.nice}", sys.executable, *NODE_ARGUMENTS, spec.text()]
        env = os.environ | {"PYTHONPATH": spec.code}
        with (control.path / "job.log").open("wb") as log:
            process = subprocess.Popen(
                command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
        return LaunchRecord(spec.service, str(process.pid), spec.name, spec.id, spec.run_dir)


class LocalJob(JobHandle):
    def __init__(self, launch: LaunchRecord) -> None:
        super().__init__(launch)
        self._control = ControlDir.of(launch.name)

    def status(self) -> JobStatus:
        with suppress(psutil.Error):  # The job's name tells its process from a later one with the same id.
            if self.launch.name in " ".join(psutil.Process(int(self.launch.id)).cmdline()):
                return JobStatus("starting", "running", alive=True)  # The run's folder says when it is "running".
        self._control.secrets.unlink(missing_ok=True)
        return JobStatus(state_after(self._exit_code()), "ended", alive=False)

    def show_log(self, show: Show, *, follow: bool) -> None:
        tail_lines(self._control.path / "job.log", 0, lambda: follow and self.status().alive, show)

    def follow(self, show: Show) -> int:
        self.show_log(show, follow=True)
        return self._exit_code()

    def stop(self) -> None:
        self._control.stop_request.touch()

    def _exit_code(self) -> int:
        """The node records its exit status, unless it is killed."""
        exit_code = self._control.exit_code(self.launch.order_id)
        return 1 if exit_code is None else exit_code


SETTINGS, LAUNCHER, JOB = LocalSettings, LocalLauncher, LocalJob
