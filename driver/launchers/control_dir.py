"""A launched job's folder under TANDEM_HOME, through which the submitting machine and the first node communicate."""

import json
import secrets
from contextlib import suppress
from pathlib import Path

from driver.launchers.job_spec import JobSpec
from tandem.system import paths
from tandem.system.publish import write_file


class ControlDir:
    def __init__(self, path: Path) -> None:
        self.path, self._inbox = path, path / "inbox"
        self.spec, self.secrets = path / "order.json", path / "secrets.json"
        self.key = path / "key"  # The nodes authenticate each other with it.
        self.stop_request, self.time_is_up = path / "stop", path / "time-is-up"
        self.unfinished = path / "unfinished"  # Asks for a requeue. A killed node would hide that in srun's status.
        self.failed = path / "failed"  # The run itself failed, so a retry would fail too.
        self.ended = path / "ended"  # Slurm doesn't show the end of a job inside the user's own allocation.

    @classmethod
    def of(cls, job_name: str) -> "ControlDir":
        return cls(paths.home() / "launches" / job_name)

    @property
    def waiting(self) -> bool:
        """Whether the nodes are idle and waiting for a new spec."""
        return self._inbox.is_dir()

    def create(self) -> None:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not self.key.exists():
            write_file(self.key, secrets.token_hex(32), mode=0o600)

    def record_exit(self, spec: JobSpec, exit_code: int) -> None:
        write_file(self.path / f"outcome-{spec.id}", json.dumps(exit_code))

    def clear_exit(self, spec: JobSpec) -> None:
        """Forgets the last exit status, since a requeued job runs the same spec again."""
        (self.path / f"outcome-{spec.id}").unlink(missing_ok=True)

    def exit_code(self, spec_id: str) -> int | None:
        with suppress(OSError, ValueError):
            [found] = self.path.glob(f"outcome-{spec_id}*")  # Listing bypasses NFS's cache of missing files.
            return json.loads(found.read_text())
        return None

    def count_ends_at(self, step: int) -> int:
        """Records that an allocation ended at this step, and returns how many have."""
        with (self.path / "progress").open("a+") as file:
            print(step, file=file)
            file.seek(0)
            return file.read().split().count(str(step))

    def open_inbox(self) -> None:
        self._inbox.mkdir(exist_ok=True)

    def deliver(self, spec: JobSpec) -> bool:
        """Gives the waiting nodes a new spec. Returns False if they have stopped waiting."""
        with suppress(FileNotFoundError):
            write_file(self._inbox / "order.json", spec.text(indent=2), drafts=self.path)
            return True
        return False

    def has_new_spec(self) -> bool:
        return any(self._inbox.glob("order.json"))

    def close_inbox(self) -> JobSpec | None:
        """Returns a spec that came in time, which one rename decides. It stays the job's spec after a requeue."""
        with suppress(FileNotFoundError):
            closed = self._inbox.rename(self.path / f".inbox-{secrets.token_hex(4)}")
            try:
                return JobSpec.read((closed / "order.json").replace(self.spec).read_text())
            finally:
                closed.rmdir()
        return None
