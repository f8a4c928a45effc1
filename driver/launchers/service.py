"""What each launcher provides, and the record by which a run's folder leads to its job."""

import json
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tandem.run.folder import RunFolder
from tandem.system import paths
from tandem.system.errors import InputError, RunError
from tandem.system.publish import write_file

if TYPE_CHECKING:
    from driver.launchers.order import JobSpec
    from driver.staging.snapshot import Snapshot
    from tandem.config.schema import Config
    from tandem.system.hardware import Node

Show = Callable[[str], None]


@dataclass(frozen=True)
class Launch:
    """A submitted job."""

    service: str
    id: str
    name: str
    order_id: str
    run_dir: str | None
    """As the nodes see it."""
    details: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, run_dir: Path) -> "Launch | None":
        """The run's last, unless the folder has since been used for a run on this machine."""
        with suppress(OSError, ValueError, TypeError):
            launch, record = cls(**json.loads(_file(run_dir).read_text())), RunFolder(run_dir).record_file
            elsewhere = launch.run_dir != str(run_dir) and record.exists()
            return None if elsewhere and record.stat().st_mtime > _file(run_dir).stat().st_mtime else launch
        return None

    def save(self, run_dir: Path) -> None:
        _file(run_dir).parent.mkdir(parents=True, exist_ok=True)
        write_file(_file(run_dir), json.dumps(asdict(self)))

    def job(self) -> "JobHandle":
        return module_of(self.service).JOB(self)


@dataclass(frozen=True)
class Standing:
    state: str
    """As in `tandem status`."""
    words: str
    """The service's own."""
    alive: bool
    run: Mapping[str, Any] = field(default_factory=dict)
    """Fields of the run's status, where its folder is out of sight."""


class JobHandle(ABC):
    def __init__(self, launch: Launch) -> None:
        self.launch = launch

    @abstractmethod
    def standing(self) -> Standing: ...

    @abstractmethod
    def show_log(self, show: Show, *, follow: bool) -> None: ...

    @abstractmethod
    def follow(self, show: Show) -> int:
        """Shows the log until the order is carried out, and returns its exit status."""

    @abstractmethod
    def stop(self) -> None:
        """Asks for a checkpoint where there is anything to save, and doesn't wait."""


class Launcher(ABC):
    shares_disk = False
    """With the submitting machine."""
    longest_name = 60
    home: Path
    """TANDEM_HOME on the nodes."""
    lasting: tuple[Path, ...] = ()
    """Where the nodes have the service's storage."""
    runs: Path
    """Where a run goes whose folder is not on that storage."""

    @abstractmethod
    def node(self) -> "Node":
        """What is known of one before it is there."""

    def staged_at(self, snapshot: "Snapshot") -> Path:
        return self.home / "staged" / snapshot.key()

    @abstractmethod
    def adapt(self, order: "JobSpec", config: "Config | None") -> "JobSpec":
        """Adds what this service needs, and refuses what it can't do. A script has no config."""

    @abstractmethod
    def files(self, order: "JobSpec", snapshot: "Snapshot", secrets: Mapping[str, str]) -> dict[str, str]:
        """What `submit` would hand in, by name."""

    @abstractmethod
    def submit(self, order: "JobSpec", snapshot: "Snapshot", secrets: Mapping[str, str]) -> Launch: ...

    def attach(
        self, launch: Launch, order: "JobSpec", snapshot: "Snapshot", secrets: Mapping[str, str]
    ) -> Launch | None:
        """Hands the order to a job whose nodes are waiting for one."""
        return None

    @abstractmethod
    def summary(self) -> dict[str, object]:
        """For the user, at submission."""


@contextmanager
def riding_out(show: Show, seconds: float) -> Iterator[None]:
    """For one look at a job. If the service doesn't answer, the job may well go on. Either way, a pause follows."""
    try:
        yield
    except RunError as error:
        show(f"WARNING: {error}")
    time.sleep(seconds)


def module_of(service: str) -> Any:
    """It has LAUNCHER and JOB."""
    try:
        return import_module(f"driver.launchers.{service}")
    except ModuleNotFoundError as error:
        raise InputError(f"{service.title()} needs {error.name}: pip install 'tandem-rl[{service}]'") from None


def _file(run_dir: Path) -> Path:
    return paths.home() / "launches" / f"{RunFolder(run_dir).key}.json"
