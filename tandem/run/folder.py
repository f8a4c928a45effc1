"""The run folder: the paths inside it, and its record, `run.json`."""

import hashlib
import json
import os
import shlex
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from tandem.config.schema import Config
from tandem.run import heartbeat, metrics
from tandem.run.fence import Fence
from tandem.system.errors import InputError
from tandem.system.text import read_json

FORMAT = 5
"""Each format only adds to the one before, so an older folder opens unchanged."""
RESERVE_BYTES = 16 << 10
"""Disk space that a job holds, beyond the record's own size, so that it can still record that the disk is full."""
FAULTS_KEPT = 200
ANOTHER_RUN = "To start another run, give another --run.dir, or none and --run.tag NAME."


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.record_file = path / "run.json"
        self.record_backup = path / ".run.json"
        self.config_file = path / "config.yaml"
        self.metrics = path / "metrics.jsonl"
        self.report = path / "report.html"
        self.rollouts = path / "rollouts"
        self.images = path / "images"
        self.checkpoints = path / "checkpoints"
        self.hf = path / "hf"
        self.adapter = path / "adapter"
        self.uploads = path / "uploads"  # Hugging Face models that have yet to reach `checkpoint.hub_repo`.
        self.inputs = path / "inputs"  # The functions and rows that a script or a notebook gave.
        self.tensorboard = path / "tensorboard"
        self.logs = path / "logs"
        self.live = path / "live"
        self.stop_request = self.live / "stop"
        self.pause_request = self.live / "pause"  # Asks the job to exit and leave the servers running.
        self.scale_request = self.live / "scale"  # Holds the number of servers that `tandem scale` asks for.

    @property
    def key(self) -> str:
        """Identifies the run in names outside its folder, such as those of its Ray actors and its secrets file."""
        return hashlib.sha256(os.fsencode(self.path)).hexdigest()[:16]

    @property
    def quoted(self) -> str:
        """The path, quoted for a shell command that a message suggests."""
        return shlex.quote(str(self.path))

    def upload(self, step: int) -> Path:
        return self.uploads / f"step-{step}"

    def profile(self, step: int, *, of_rank: bool = False) -> Path:
        return self.path / "profiles" / f"{'.rank-' * of_rank}step-{step}.json"

    def heartbeat(self, process: str) -> Path:
        return self.live / f"{process}.json"

    def record(self) -> dict[str, Any]:
        """Reads `run.json`, with the last attempt's number, state and settings. A new run has an empty record."""
        if not self.record_file.exists():
            return {}
        record = self._read_record()
        if record.get("format") not in range(1, FORMAT + 1):
            raise InputError(
                f"{self.record_file} is in format {record.get('format')}, and this Tandem reads up to {FORMAT}. "
                "Upgrade Tandem, or choose another run.dir."
            )
        return record

    def wanted_servers(self) -> int | None:
        with suppress(OSError, ValueError):
            return int(self.scale_request.read_text())
        return None

    def check_no_job(self) -> None:
        if job := heartbeat.wait_for_beat(self.heartbeat("job")):
            raise InputError(
                f"Another job is training {self.path}: process {job['pid']} on {job['host']}. Watch it with `tandem "
                f"logs -f {self.quoted}`, or end it with `tandem stop {self.quoted}`. {ANOTHER_RUN}"
            )

    def check_usable(self) -> None:
        """Refuses a location where the run would be lost, or would overwrite someone else's files."""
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
        outputs = (self.hf, self.checkpoints, self.rollouts, self.metrics, self.config_file)
        if not self.record() and (taken := [path.name for path in outputs if path.is_file() or any(path.glob("*"))]):
            raise InputError(
                f"run.dir {self.path} is not a Tandem run, and a run would overwrite its {', '.join(taken)}. "
                "Choose another folder."
            )

    def _read_record(self) -> dict[str, Any]:
        try:
            return read_json(self.record_file)
        except InputError as error:
            with suppress(InputError, OSError):
                return read_json(self.record_backup)
            start = f" To train on from its newest checkpoint, start another run with --checkpoint.load {self.quoted}."
            raise InputError(f"{error}{start * any(self.checkpoints.glob('iter_*'))}") from None


class RunWriter:
    """Writes the record, config and metrics. Once another job has taken over the run, each call raises FenceLost."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self.fence = folder, Fence.take(folder.path)
        self.record: dict[str, Any] = folder.record() | {"format": FORMAT}
        self._num_earlier = len(self.record.get("attempts", []))
        self._reserve = self.fence.drafts / "reserve"

    def update(self, **changes: Any) -> None:
        self.record = self.record | changes
        text = json.dumps(self.record, indent=2) + "\n"
        if self.record.get("state") == "failed":
            self._reserve.unlink(missing_ok=True)
        self.fence.write(self._folder.record_file, text)
        if changes.keys() != {"step"}:
            self.fence.write(self._folder.record_backup, text)
        if changes.get("state") == "starting":  # Zeros would take no space on a compressing file system.
            self.fence.write(self._reserve, os.urandom(RESERVE_BYTES + 2 * len(text)))

    def begin_attempt(self) -> int:
        number = self.record.get("attempt", 0) + 1
        attempts = [*self.record.get("attempts", []), {"number": number, "began": time.time()}]
        self.update(attempt=number, attempts=attempts, state="starting", error=None)
        return number

    def note_end(self, how: str) -> None:
        """Records how this job's latest attempt ended. An attempt that was killed gets no such note."""
        if (attempts := self.record.get("attempts", [])[self._num_earlier :]) and "end" not in attempts[-1]:
            attempts[-1]["end"] = how
            with suppress(OSError):  # The attempt may have ended because the disk is full.
                self.update()

    def note_faults(self, step: int, texts: list[str]) -> None:
        """Records what the job recovered from on its way to this step."""
        fault = {"step": step, "attempt": self.record["attempt"], "what": " ".join(dict.fromkeys(texts))[:500]}
        self.update(faults=[*self.record.get("faults", []), fault][-FAULTS_KEPT:])

    def save_config(self, config: Config) -> None:
        text = yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
        self.fence.write(self._folder.config_file, text)

    def add_metrics(self, line: dict[str, Any]) -> None:
        self.fence.check()
        metrics.append(self._folder.metrics, line | {"attempt": self.record["attempt"], "time": time.time()})
