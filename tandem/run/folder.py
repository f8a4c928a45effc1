"""The run folder: where things are in it, and what it records about the run."""

import hashlib
import json
import os
import shlex
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from tandem.config.schema import Config
from tandem.run import heartbeat, metrics
from tandem.run.fence import Fence
from tandem.system.errors import InputError
from tandem.system.text import read_json

FORMAT = 1
ANOTHER_RUN = "To start another run, give another --run.dir, or none and --run.tag NAME."


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def key(self) -> str:
        """Names what the run has outside its folder."""
        return hashlib.sha256(os.fsencode(self.path)).hexdigest()[:16]

    @property
    def quoted(self) -> str:
        """For a command that a message suggests."""
        return shlex.quote(str(self.path))

    @property
    def record_file(self) -> Path:
        return self.path / "run.json"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def rollouts(self) -> Path:
        return self.path / "rollouts"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def hf(self) -> Path:
        return self.path / "hf"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def live(self) -> Path:
        return self.path / "live"

    @property
    def stop_request(self) -> Path:
        return self.live / "stop"

    @property
    def pause_request(self) -> Path:
        """Asks the job to leave, and the servers to stay."""
        return self.live / "pause"

    @property
    def uploads(self) -> Path:
        """Hugging Face models that have yet to reach `checkpoint.hub_repo`."""
        return self.path / "uploads"

    def upload(self, step: int) -> Path:
        return self.uploads / f"step-{step}"

    def profile(self, step: int, *, of_rank: bool = False) -> Path:
        return self.path / "profiles" / f"{'.rank-' * of_rank}step-{step}.json"

    def heartbeat(self, process: str) -> Path:
        return self.live / f"{process}.json"

    def record(self) -> dict[str, Any]:
        """`run.json`: the format, and the last attempt's number, state and settings."""
        if not self.record_file.exists():
            return {}
        record = read_json(self.record_file)
        if record.get("format") != FORMAT:
            raise InputError(
                f"{self.record_file} is in format {record.get('format')}, and this Tandem reads format {FORMAT}. "
                "Upgrade Tandem, or choose another run.dir."
            )
        return record

    def check_no_job(self) -> None:
        if job := heartbeat.wait_for_beat(self.heartbeat("job")):
            raise InputError(
                f"Another job is training {self.path}: process {job['pid']} on {job['host']}. Watch it with `tandem "
                f"logs -f {self.quoted}`, or end it with `tandem stop {self.quoted}`. {ANOTHER_RUN}"
            )

    def check_usable(self) -> None:
        """Refuses a place where the run would be lost, or would overwrite what isn't its own."""
        if "runtime_resources" in self.path.parts and "working_dir_files" in self.path.parts:
            raise InputError(
                f"run.dir {self.path} is inside Ray's temporary working directory, which Ray deletes after the job. "
                "Give --run.dir an absolute path on lasting storage."
            )
        nearest = next(path for path in (self.path, *self.path.parents) if os.path.lexists(path))
        if not nearest.is_dir():
            raise InputError(f"run.dir can't be {self.path}: {nearest} is not a folder.")
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise InputError(f"run.dir can't be {self.path}: {nearest} is not writable.")
        ours = (self.hf, self.checkpoints, self.rollouts, self.metrics, self.path / "config.yaml")
        if not self.record() and (taken := [path.name for path in ours if path.is_file() or any(path.glob("*"))]):
            raise InputError(
                f"run.dir {self.path} is not a Tandem run, and a run would overwrite its {', '.join(taken)}. "
                "Choose another folder."
            )


class RunWriter:
    """The owner's hand in a run folder. Once another job has taken the run, each call raises FenceLost."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self.fence = folder, Fence.take(folder.path)
        self._record: dict[str, Any] = {"format": FORMAT} | folder.record()
        self._num_earlier = len(self._record.get("attempts", []))

    @property
    def record(self) -> dict[str, Any]:
        return self._record

    def update(self, **changes: Any) -> None:
        self._record = self._record | changes
        self.fence.write(self._folder.record_file, json.dumps(self._record, indent=2) + "\n")

    def begin_attempt(self) -> int:
        number = self._record.get("attempt", 0) + 1
        attempts = [*self._record.get("attempts", []), {"number": number, "began": time.time()}]
        self.update(attempt=number, attempts=attempts, state="starting", error=None)
        return number

    def note_end(self, how: str) -> None:
        """Of the attempt that this job began last. One that was killed has none."""
        if (attempts := self._record.get("attempts", [])[self._num_earlier :]) and "end" not in attempts[-1]:
            attempts[-1]["end"] = how
            with suppress(OSError):  # A full disk may be how.
                self.update()

    def save_config(self, config: Config) -> None:
        text = yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
        self.fence.write(self._folder.path / "config.yaml", text)

    def add_metrics(self, line: dict[str, Any]) -> None:
        self.fence.check()
        metrics.append(self._folder.metrics, line | {"attempt": self._record["attempt"], "time": time.time()})
