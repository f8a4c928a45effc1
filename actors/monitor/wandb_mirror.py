"""Copies `metrics.jsonl` and some samples to W&B. Whatever one job leaves unsent, the next one sends."""

import os
import shlex
import shutil
from itertools import chain, islice
from pathlib import Path
from typing import Any

from actors.monitor.mirror import FIRST_PAUSE, LONGEST_PAUSE, Mirror, tell_job
from tandem.report import excerpts
from tandem.run import metrics
from tandem.system.errors import reason_of

SERVICE_SECONDS = 30
"""The longest wait for W&B to open the run, or to take the rest of it."""
QUIET = {"console": "off", "silent": True, "disable_git": True, "save_code": False, "x_save_requirements": False}
QUIET |= {"x_disable_stats": True, "x_disable_meta": True, "x_disable_machine_info": True}
"""Turns off what would describe this process and its machine instead of the run."""


class WandbMirror(Mirror):
    def __init__(self) -> None:
        super().__init__()
        self._home = Path(os.environ.get("WANDB_DIR") or self._folder.path)
        os.environ.setdefault("WANDB_DATA_DIR", str(self._home / "wandb/data"))
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        for name in ("WANDB_MODE", "WANDB_RUN_ID", "WANDB_RESUME"):
            os.environ.pop(name, None)

    def copy(self) -> None:
        run = (self._config.wandb.mode == "online" and self._connect()) or self._open_offline()
        run.define_metric("*", step_metric="step")
        # W&B's own counter can't go back, as a run's step does after a change. So it counts the lines.
        for number, line in islice(enumerate(chain.from_iterable(self._follow_new())), run.step, None):
            run.log(line | self._table(line), step=number, commit=True)
        folder, offline = Path(run.dir).parent, run.offline
        sync = f"wandb sync {shlex.quote(str(folder))}"
        try:
            run.finish(self._exit_code)
        except TimeoutError:
            tell_job(f"WARNING: W&B has not taken all of the run. To upload the rest: {sync}")
        else:
            if offline:
                tell_job(f"W&B has the run offline. To upload it: {sync}")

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
                    tell_job(f"WARNING: W&B did not take the run, which goes on and is {what}: {reason_of(error)}")
                wandb.teardown()
                if permanent or self._ended.wait(pause):
                    return None
                pause = min(2 * pause, LONGEST_PAUSE)
            else:
                tell_job(f"W&B has the run at {run.url}")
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

    def _table(self, line: dict[str, Any]) -> dict[str, Any]:
        import wandb

        step, every = line["step"], self._config.wandb.samples_every
        if not (every and metrics.is_step(line) and (step % every == 0 or step in (1, self._config.run.steps))):
            return {}
        rows = [
            [step, group.number, group.prompt, group.label, each.transcript, each.reward, each.ending]
            for group in excerpts.of_step(self._folder.rollouts, step)
            for each in group.responses
        ]
        columns: list[Any] = ["step", "group", "prompt", "label", "response", "reward", "finish_reason"]
        return {"samples": wandb.Table(columns, rows)} if rows else {}


if __name__ == "__main__":
    WandbMirror().copy()
