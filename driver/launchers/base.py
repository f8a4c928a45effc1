"""What a launcher implements. `examples/extending/launcher.py` is a whole one.

A launcher is a module `driver.launchers.NAME` that defines SETTINGS, LAUNCHER and JOB: subclasses of SiteSettings,
Launcher and JobHandle. It may also be a package, with SETTINGS in `settings.py` and the others in `launcher.py`, so
that listing its settings needs no SDK. Its name goes into `driver/settings/launchers.py`.
"""

import json
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from driver.launchers.job_spec import JobSpec
from tandem.run.folder import RunFolder
from tandem.system import paths
from tandem.system.errors import STOPPED, InputError, RunError, install_command
from tandem.system.publish import write_file

if TYPE_CHECKING:  # `tandem status` would wait for these.
    from driver.staging.snapshot import Snapshot
    from tandem.config.schema import ClusterConfig, Config
    from tandem.system.hardware import Node

Show = Callable[[str], None]


@dataclass(frozen=True)
class LaunchRecord:
    """Identifies a submitted job. It is saved under TANDEM_HOME, so that a run's folder leads to its job."""

    service: str
    id: str
    name: str
    order_id: str
    """The id of the JobSpec that the job was last given."""
    run_dir: str | None
    """The run's folder, as the nodes see it."""
    details: dict[str, Any] = field(default_factory=dict)
    """Whatever else the JobHandle needs. The user sees the keys that have no leading underscore."""

    @classmethod
    def of(cls, run_dir: Path) -> "LaunchRecord | None":
        """Returns the run's last launch, unless the folder has since been used for a run on this machine."""
        with suppress(OSError, ValueError, TypeError):
            launch, record = cls(**json.loads(_file(run_dir).read_text())), RunFolder(run_dir).record_file
            elsewhere = launch.run_dir != str(run_dir) and record.exists()
            return None if elsewhere and record.stat().st_mtime > _file(run_dir).stat().st_mtime else launch
        return None

    def save(self, run_dir: Path) -> None:
        _file(run_dir).parent.mkdir(parents=True, exist_ok=True)
        write_file(_file(run_dir), json.dumps(asdict(self)))

    def job(self) -> "JobHandle":
        return launcher_module(self.service).JOB(self)


@dataclass(frozen=True)
class JobStatus:
    state: str
    """starting, running, finished, stopped or failed, as in `tandem status`."""
    detail: str
    """The state in the service's own words."""
    alive: bool
    run: Mapping[str, Any] = field(default_factory=dict)
    """Fields of the run's status, for when this machine can't see the run's folder."""


class JobHandle(ABC):
    """Watches and stops a submitted job. Any later command may create one, from the record alone."""

    can_keep_nodes = False
    """Whether `tandem stop --keep` works, which takes `Launcher.attach`."""

    def __init__(self, launch: LaunchRecord) -> None:
        self.launch = launch

    @abstractmethod
    def status(self) -> JobStatus: ...

    @abstractmethod
    def show_log(self, show: Show, *, follow: bool) -> None: ...

    @abstractmethod
    def follow(self, show: Show) -> int:
        """Shows the log until the run or script ends, and returns its exit status."""

    @abstractmethod
    def stop(self) -> None:
        """Asks the job to checkpoint and exit, and doesn't wait for that."""


class Launcher(ABC):
    """Gets nodes from a service, and starts `python -m driver.launchers.node SPEC` on each."""

    shares_disk = False
    """Whether the nodes see the submitting machine's files. If not, set `home`, `persistent_dirs` and `runs`."""
    max_name_length = 60
    persistent_dirs: tuple[Path, ...] = ()
    """Where the nodes mount the service's storage. Paths under these are never staged."""
    runs: Path
    """The folder for runs whose `run.dir` is not on that storage."""

    def __init__(self, site: Any, cluster: "ClusterConfig") -> None:
        """`site` is an instance of the module's SETTINGS. `home` is TANDEM_HOME on the nodes."""
        self.site, self.cluster, self.home = site, cluster, paths.home()

    @abstractmethod
    def node(self) -> "Node":
        """Returns the hardware that each node will have, so that the run can be checked before it is submitted."""

    def staged_at(self, snapshot: "Snapshot") -> Path:
        return self.home / "staged" / snapshot.key()

    @abstractmethod
    def adapt(self, spec: JobSpec, config: "Config | None") -> JobSpec:
        """Adds what this service needs to the spec, and refuses what it can't do. A script has no config."""

    def files(self, spec: JobSpec, snapshot: "Snapshot", secrets: Mapping[str, str]) -> dict[str, str]:
        """Returns what `submit` would send, by file name. A dry run prints it."""
        return {"order.json": spec.text(indent=2)}

    @abstractmethod
    def submit(self, spec: JobSpec, snapshot: "Snapshot", secrets: Mapping[str, str]) -> LaunchRecord:
        """Puts the snapshot at `spec.staged_dir`, gets the secrets to the nodes, and starts the job."""

    def attach(
        self, launch: LaunchRecord, spec: JobSpec, snapshot: "Snapshot", secrets: Mapping[str, str]
    ) -> LaunchRecord | None:
        """Gives the spec to an earlier job of the run, if that job's nodes are waiting for one."""
        return None

    def summary(self) -> dict[str, object]:
        """Returns the rows to show the user after submission."""
        return {}


def state_after(exit_code: int) -> str:
    return {0: "finished", STOPPED: "stopped"}.get(exit_code, "failed")


@contextmanager
def polling(show: Show, seconds: float) -> Iterator[None]:
    """Wraps one poll of a service, and sleeps after it. An outage is only a warning, since the job may be fine."""
    try:
        yield
    except RunError as error:
        show(f"WARNING: {error}")
    time.sleep(seconds)


def launcher_module(service: str, part: str = "launcher") -> ModuleType:
    """Imports a launcher's module or, if it is a package, the given part of it."""
    try:
        module = import_module(f"driver.launchers.{service}")
        return import_module(f"{module.__name__}.{part}") if hasattr(module, "__path__") else module
    except ModuleNotFoundError as error:
        remedy = "write that module" if "driver." in str(error.name) else install_command(service)
        raise InputError(f"{service.title()} needs {error.name}: {remedy}") from None


def _file(run_dir: Path) -> Path:
    return paths.home() / "launches" / f"{RunFolder(run_dir).key}.json"
