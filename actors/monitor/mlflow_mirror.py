"""Copies `metrics.jsonl` to MLflow. A tag finds the run again, and another counts the lines that it has."""

import json
import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from actors.monitor.mirror import FIRST_PAUSE, LONGEST_PAUSE, Mirror, scalars_of, tell_job
from tandem.run import metrics
from tandem.run.metrics import Line
from tandem.system.errors import reason_of

ID_TAG, LINES_TAG = "tandem.id", "tandem.lines"
MAX_VALUE_CHARS, MAX_NAME_CHARS = 500, 250
QUIET = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1"}
QUIET |= {"MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true"}


class MlflowMirror(Mirror):
    def copy(self) -> None:
        from mlflow.entities import Metric

        self._persist(self._open)
        num_lines = 0
        for lines in self._without_repeated_evaluations():
            unsent, num_lines = lines[max(0, self._num_sent - num_lines) :], num_lines + len(lines)
            if not unsent:
                continue
            values = [
                Metric(_name(key), value, round(1000 * line["time"]), line["step"])
                for line in unsent
                for key, value in scalars_of(line).items()
            ]
            # MLflow ignores a value that it has with the same step and time, so a repeated request does no harm.
            self._persist(partial(self._client.log_batch, self._run, values))
            self._persist(partial(self._client.set_tag, self._run, LINES_TAG, num_lines))
        self._persist(partial(self._client.set_terminated, self._run, "FAILED" if self._exit_code else "FINISHED"))

    def _open(self) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Param, RunTag

        settings = self._config.mlflow
        client = self._client = MlflowClient(settings.uri)
        found = client.get_experiment_by_name(settings.experiment)
        experiment = found.experiment_id if found else client.create_experiment(settings.experiment)
        runs = client.search_runs([experiment], f"tags.`{ID_TAG}` = '{self._id}'")
        run = runs[0] if runs else client.create_run(experiment, None, {ID_TAG: self._id}, self._folder.path.name)
        self._run, self._num_sent = run.info.run_id, int(run.data.tags.get(LINES_TAG, 0))
        given = {key: _text(value) for key, value in self._config.flat().items()}
        new = [Param(key, value) for key, value in given.items() if key not in run.data.params]
        # A parameter can't change, so the value that a later job has for it is a tag.
        changed = [RunTag(key, value) for key, value in given.items() if run.data.params.get(key, value) != value]
        client.log_batch(self._run, params=new, tags=changed)
        client.update_run(self._run, status="RUNNING")
        tell_job(f"MLflow has the run as {self._run}, in the experiment {settings.experiment} of {settings.uri}.")

    def _without_repeated_evaluations(self) -> Iterator[list[Line]]:
        """A restart evaluates its checkpoint again. That counts only if the step has had another batch since."""
        evaluated = set[int]()

        def is_new(line: Line) -> bool:
            if metrics.is_step(line):
                evaluated.discard(line["step"])
                return True
            was_new = line["step"] not in evaluated
            evaluated.add(line["step"])
            return was_new

        return (list(filter(is_new, lines)) for lines in self._follow_new())

    def _persist(self, request: Callable[[], object]) -> None:
        """Tries until MLflow takes it, and once more after the job has ended."""
        pause = FIRST_PAUSE
        while True:
            is_last = self._ended.is_set()
            try:
                request()
                return
            except Exception as error:  # Each kind of store has errors of its own.
                if is_last:
                    raise
                if pause == FIRST_PAUSE:
                    tell_job(f"WARNING: The run is sent to MLflow once that answers: {reason_of(error)}")
            self._ended.wait(pause)
            pause = min(2 * pause, LONGEST_PAUSE)


def _name(key: str) -> str:
    """MLflow takes few characters, and nothing that a path would read in another way."""
    return "/".join(re.sub(r"[^\w. -]|^\.", "_", part) or "_" for part in key.split("/"))[:MAX_NAME_CHARS]


def _text(value: Any) -> str:
    return (value if isinstance(value, str) else json.dumps(value))[:MAX_VALUE_CHARS]


if __name__ == "__main__":
    os.environ.update(QUIET | os.environ)
    MlflowMirror().copy()
