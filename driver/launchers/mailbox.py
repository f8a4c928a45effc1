"""A launched job's folder under TANDEM_HOME. On Slurm, the login node and the first node talk through it."""

import json
import secrets
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from driver.launchers.order import JobSpec
from tandem.system import paths
from tandem.system.publish import write_file


@dataclass(frozen=True)
class ControlDir:
    path: Path

    @classmethod
    def of(cls, job_name: str) -> "ControlDir":
        return cls(paths.home() / "launches" / job_name)

    @property
    def order(self) -> Path:
        return self.path / "order.json"

    @property
    def secrets(self) -> Path:
        return self.path / "secrets.json"

    @property
    def key(self) -> Path:
        """By which the nodes know each other."""
        return self.path / "key"

    @property
    def stop_request(self) -> Path:
        return self.path / "stop"

    @property
    def time_is_up(self) -> Path:
        return self.path / "time-is-up"

    @property
    def unfinished(self) -> Path:
        """The job should be requeued. srun's exit status can't say so, since a killed node's would hide it."""
        return self.path / "unfinished"

    @property
    def failed(self) -> Path:
        """The run itself failed, and would again."""
        return self.path / "failed"

    @property
    def ended(self) -> Path:
        """Written by a job that runs in the user's own allocation, whose end Slurm doesn't show."""
        return self.path / "ended"

    @property
    def waiting(self) -> bool:
        """The nodes are idle, and take another order."""
        return self._inbox.is_dir()

    def create(self) -> None:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not self.key.exists():
            write_file(self.key, secrets.token_hex(32), mode=0o600)

    def report(self, order: JobSpec, exit_code: int) -> None:
        write_file(self.path / f"outcome-{order.id}", json.dumps(exit_code))

    def forget(self, order: JobSpec) -> None:
        """A requeued job carries out the same order again."""
        (self.path / f"outcome-{order.id}").unlink(missing_ok=True)

    def outcome(self, order_id: str) -> int | None:
        with suppress(OSError, ValueError):
            [found] = self.path.glob(f"outcome-{order_id}*")  # Listing gets past NFS's memory of a missing file.
            return json.loads(found.read_text())
        return None

    def note_progress(self, step: int) -> int:
        """At the end of an allocation. Returns how many in a row have ended at this step."""
        with (self.path / "progress").open("a+") as file:
            print(step, file=file)
            file.seek(0)
            return file.read().split().count(str(step))

    def open_inbox(self) -> None:
        self._inbox.mkdir(exist_ok=True)

    def deliver(self, order: JobSpec) -> bool:
        """False if the nodes have stopped waiting."""
        with suppress(FileNotFoundError):
            write_file(self._inbox / "order.json", order.text(indent=2), drafts=self.path)
            return True
        return False

    def has_mail(self) -> bool:
        return any(self._inbox.glob("order.json"))

    def close_inbox(self) -> JobSpec | None:
        """One rename decides whether a delivery came in time. That order is then the job's, also after a requeue."""
        with suppress(FileNotFoundError):
            closed = self._inbox.rename(self.path / f".inbox-{secrets.token_hex(4)}")
            try:
                return JobSpec.read((closed / "order.json").replace(self.order).read_text())
            finally:
                closed.rmdir()
        return None

    @property
    def _inbox(self) -> Path:
        return self.path / "inbox"
