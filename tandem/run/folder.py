"""The run folder: where things are in it, and what it records about the run."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from tandem.config.schema import Config
from tandem.errors import InputError
from tandem.models.architecture import read_json
from tandem.publish import write_file

FORMAT = 1


@dataclass(frozen=True)
class RunFolder:
    path: Path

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
    def logs(self) -> Path:
        return self.path / "logs"

    def record(self) -> dict[str, Any]:
        """`run.json`: the format, and the last attempt's number, state, processes and learning settings."""
        if not self.record_file.exists():
            return {}
        record = read_json(self.record_file)
        if record.get("format") != FORMAT:
            raise InputError(
                f"{self.record_file} is in format {record.get('format')}, and this Tandem reads format {FORMAT}. "
                "Upgrade Tandem, or choose another run.dir."
            )
        return record

    def update(self, **changes: Any) -> None:
        write_file(self.record_file, json.dumps({"format": FORMAT} | self.record() | changes, indent=2) + "\n")

    def begin_attempt(self) -> int:
        self.path.mkdir(parents=True, exist_ok=True)
        attempt = self.record().get("attempt", 0) + 1
        self.update(attempt=attempt, state="starting", job_pid=os.getpid())
        for folder in (self.logs, self.rollouts, self.checkpoints):
            folder.mkdir(exist_ok=True)
        return attempt

    def save_config(self, config: Config) -> None:
        text = yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
        write_file(self.path / "config.yaml", text)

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
        if not self.record() and (taken := [path.name for path in ours if path.exists()]):
            raise InputError(
                f"run.dir {self.path} is not a Tandem run, and a run would overwrite its {', '.join(taken)}. "
                "Choose another folder."
            )
