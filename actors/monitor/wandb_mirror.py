"""Copies `metrics.jsonl` and some samples to W&B. Whatever one job leaves unsent, the next one sends.

Standard input brings the run's id and config, and later the job's exit status. Standard output is shown to the user.
"""

import json
import os
import shlex
import shutil
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from tandem.config.schema import Config
from tandem.report import excerpts
from tandem.run import metrics
from tandem.run.folder import RunFolder
from tandem.system.errors import reason_of

POLL_SECONDS = 1
SERVICE_SECONDS = 30
"""The longest wait for W&B to open the run, or to take the rest of it."""
FIRST_PAUSE, LONGEST_PAUSE = 5, 300
QUIET = {"console": "off", "silent": True, "disable_git": True, "save_code": False, "x_save_requirements": False}
QUIET |= {"x_disable_stats": True, "x_disable_meta": True, "x_disable_machine_info": True}
"""Turns off what would describe this process and its machine instead of the run."""


class WandbMirror:
    def __init__(self, run_id: str, config: Config) -> None:
        self._id, self._config, self._folder = run_id, config, RunFolder(config.run.dir)
        self._ended, self._exit_code = threading.Event(), 1
        self._home = Path(os.environ.get("WANDB_DIR") or self._folder.path)
        os.environ.setdefault("WANDB_DATA_DIR", str(self._home / "wandb/data"))
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        for name in ("WANDB_MODE", "WANDB_RUN_ID", "WANDB_RESUME"):
            os.environ.pop(name, None)
        threading.Thread(target=self._wait_for_the_job, daemon=True).start()

    def copy(self) -> None:
        run = (self._config.wandb.mode == "online" and self._connect()) or self._open_offline()
        run.define_metric("*", step_metric="step")
        # W&B's own counter can't go back, as a run's step does after a change. So it counts the lines.
        for number, line in islice(enumerate(self._lines()), run.step, None):
            run.log(line | self._table(line), step=number, commit=True)
        folder, offline = Path(run.dir).parent, run.offline
        sync = f"wandb sync {shlex.quote(str(folder))}"
        try:
            run.finish(self._exit_code)
        except TimeoutError:
            _say(f"WARNING: W&B has not taken all of the run. To upload the rest: {sync}")
        else:
            if offline:
                _say(f"W&B has the run offline. To upload it: {sync}")

    def _connect(self) -> Any:
        """Opens the run online, with retries. Returns None if the job ends first, or if the error is permanent."""
        import wandb

        pause = FIRST_PAUSE
        while True:
            try:
                run = self._open(mode="online", resume="allow")
            except Exception as error:  # The client's and its HTTP library's errors share no other base.
                permanent = isinstance(error, wandb.errors.UsageError | wandb.errors.AuthenticationError)
                if permanent or pause == FIRST_PAUSE:
                    what = "recorded offline" if permanent else "sent once it answers"
                    _say(f"WARNING: W&B did not take the run, which goes on and is {what}: {reason_of(error)}")
                wandb.teardown()
                if permanent or self._ended.wait(pause):
                    return None
                pause = min(2 * pause, LONGEST_PAUSE)
            else:
                _say(f"W&B has the run at {run.url}")
                return run

    def _open_offline(self) -> Any:
        """Offline, W&B can't resume. So each job writes the whole run, in place of the last one's folder."""
        run = self._open(mode="offline")
        for older in self._home.glob(f"wandb/offline-run-*-{self._id}"):
            if not older.samefile(Path(run.dir).parent):
                shutil.rmtree(older, ignore_errors=True)
        return run

    def _open(self, **how: Any) -> Any:
        import wandb

        given, tag = self._config.wandb, self._config.run.tag
        untagged = self._folder.path.name.removesuffix(f"-{tag}")
        settings: dict[str, Any] = QUIET | {"init_timeout": SERVICE_SECONDS, "finish_timeout": SERVICE_SECONDS}
        settings |= {"finish_timeout_raises": True} | ({"base_url": given.host} if given.host else {})
        return wandb.init(
            id=self._id,
            project=given.project,
            entity=given.entity,
            group=given.group or untagged,
            name=given.name or (f"{untagged}-{tag}" if tag else untagged),
            dir=self._home,
            config=self._config.model_dump(mode="json"),
            allow_val_change=True,
            settings=wandb.Settings(**settings),
            **how,
        )

    def _lines(self) -> Iterator[dict[str, Any]]:
        """Yields the metrics until the job ends. A step that was retrained on the same batch is left out."""
        offset, batches = 0, dict[int, object]()
        while True:
            ended = self._ended.is_set()
            lines, offset = metrics.read_from(self._folder.metrics, offset)
            for line in lines:
                if metrics.is_step(line):
                    batch = line.get("reward"), line.get("prompt_tokens"), line.get("response_tokens")
                    if batches.get(line["step"]) == batch:
                        continue
                    batches[line["step"]] = batch
                yield line
            if ended:
                return
            self._ended.wait(POLL_SECONDS)

    def _table(self, line: dict[str, Any]) -> dict[str, Any]:
        import wandb

        step, every = line["step"], self._config.wandb.samples_every
        if not (every and metrics.is_step(line) and (step % every == 0 or step in (1, self._config.run.steps))):
            return {}
        rows = [
            [step, group.number, group.prompt, group.label, each.text, each.reward, each.ending]
            for group in excerpts.of_step(self._folder.rollouts, step)
            for each in group.responses
        ]
        columns: list[Any] = ["step", "group", "prompt", "label", "response", "reward", "finish_reason"]
        return {"samples": wandb.Table(columns, rows)} if rows else {}

    def _wait_for_the_job(self) -> None:
        self._exit_code = int(sys.stdin.readline() or 1)  # A job that was killed sends nothing.
        self._ended.set()


def _say(text: str) -> None:
    with suppress(OSError):  # The job is gone.
        os.write(sys.stdout.fileno(), f"{text}\n".encode(errors="replace"))


if __name__ == "__main__":
    given = json.loads(sys.stdin.readline())
    WandbMirror(given["id"], Config.model_validate_json(given["config"])).copy()
