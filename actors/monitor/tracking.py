"""Starts a process for each tracker that a run is copied to. Training never waits for them, so outages do no harm."""

import json
import os
import secrets
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, cast

from tandem.config.schema import Config
from tandem.plan import Plan
from tandem.run.folder import RunFolder, RunWriter
from tandem.system.messages import say

NAMES = {"wandb": "W&B", "tensorboard": "TensorBoard", "mlflow": "MLflow"}
FINISH_SECONDS, LEAVE_SECONDS = 120, 10
"""How long the job waits for the mirror after success and after a failure. The mirror then ends by itself."""


@contextmanager
def tracking(plan: Plan, writer: RunWriter) -> Iterator[None]:
    config, settings = plan.users_config or plan.config, plan.config.wandb
    mode = settings.mode if settings.mode != "auto" else "online" if os.environ.get("WANDB_API_KEY") else "disabled"
    for_wandb = config.with_changes("wandb", mode=mode)
    if settings.mode == "auto" and mode == "online":  # A key in the environment is not consent to upload any text.
        say("W&B gets this run's metrics, since WANDB_API_KEY is set. With --wandb it gets samples too.")
        for_wandb = for_wandb.with_changes("wandb", samples_every=0)
        for_wandb = for_wandb.with_changes("data", system=None, prefill=None, tools=())
    wanted = {"wandb": mode != "disabled", "tensorboard": config.tensorboard.enabled, "mlflow": config.mlflow.uri}
    with ExitStack() as mirrors:
        for tracker in filter(wanted.get, wanted):
            writer.update(**{(key := f"{tracker}_id"): writer.record.get(key) or secrets.token_hex(6)})
            mirrors.enter_context(_mirroring(tracker, writer.record[key], for_wandb if tracker == "wandb" else config))
        yield


@contextmanager
def _mirroring(tracker: str, run_id: str, config: Config) -> Iterator[None]:
    given = {"id": run_id, "config": config.model_dump_json()}
    with (RunFolder(config.run.dir).logs / f"{tracker}.log").open("ab") as log:
        command, pipe = [sys.executable, "-P", "-m", f"actors.monitor.{tracker}_mirror"], subprocess.PIPE
        mirror = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, text=True, start_new_session=True)
    (listener := threading.Thread(target=_relay_output, args=[tracker, mirror, log.name], daemon=True)).start()
    to_mirror, code = cast(IO[str], mirror.stdin), 1
    with suppress(OSError):
        print(json.dumps(given), file=to_mirror, flush=True)
    try:
        yield
        code = 0
    except SystemExit:  # The job was stopped on purpose.
        code = 0
        raise
    finally:
        with suppress(OSError), to_mirror:
            print(code, file=to_mirror)
        listener.join(LEAVE_SECONDS if code else FINISH_SECONDS)


def _relay_output(tracker: str, mirror: subprocess.Popen[str], log: str) -> None:
    for line in mirror.stdout or ():
        say(line.rstrip("\n"))
    if mirror.wait():
        say(f"WARNING: {NAMES[tracker]} gets no more from this job, and the next one sends what it lacks. See {log}.")
