"""What the processes that copy `metrics.jsonl` to a tracker have in common.

Standard input brings the run's id and config, and later the job's exit status. Standard output is shown to the user.
"""

import json
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress

from tandem.config.schema import Config
from tandem.run import metrics
from tandem.run.folder import RunFolder
from tandem.run.metrics import Line

POLL_SECONDS = 1
FIRST_PAUSE, LONGEST_PAUSE = 5, 300


class Mirror:
    def __init__(self) -> None:
        given = json.loads(sys.stdin.readline())
        self._id, self._config = given["id"], Config.model_validate_json(given["config"])
        self._folder, self._ended, self._exit_code = RunFolder(self._config.run.dir), threading.Event(), 1
        threading.Thread(target=self._wait_for_the_job, daemon=True).start()

    def _follow(self) -> Iterator[list[Line]]:
        """Yields the lines that have come since the last look, until the job ends."""
        offset = 0
        while True:
            ended = self._ended.is_set()
            lines, offset = metrics.read_from(self._folder.metrics, offset)
            yield lines
            if ended:
                return
            self._ended.wait(POLL_SECONDS)

    def _follow_new(self) -> Iterator[list[Line]]:
        """The same for a tracker that can't take a value back. A step retrained on the same batch is left out."""
        batches: dict[int, object] = {}

        def is_new(line: Line) -> bool:
            if not metrics.is_step(line):
                return True
            batch = line.get("reward"), line.get("prompt_tokens"), line.get("response_tokens")
            earlier, batches[line["step"]] = batches.get(line["step"]), batch
            return earlier != batch

        return (list(filter(is_new, lines)) for lines in self._follow())

    def _wait_for_the_job(self) -> None:
        self._exit_code = int(sys.stdin.readline() or 1)  # A job that was killed sends nothing.
        self._ended.set()


def scalars_of(line: Line) -> dict[str, float]:
    """An evaluation shares its step with a training step, so it leaves `attempt` to that."""
    left_out = ("step", "time") if metrics.is_step(line) else ("step", "time", "attempt")
    return {key: each for key, each in line.items() if key not in left_out and isinstance(each, int | float)}


def tell_job(text: str) -> None:
    with suppress(OSError):  # The job is gone.
        os.write(sys.stdout.fileno(), f"{text}\n".encode(errors="replace"))
