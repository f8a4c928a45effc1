"""Starts the process that copies a run to W&B. Training never waits for it, so a W&B outage does no harm."""

import json
import os
import secrets
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, cast

from tandem.plan import Plan
from tandem.run.folder import RunWriter
from tandem.system.messages import say

FINISH_SECONDS, LEAVE_SECONDS = 120, 10
"""How long the job waits for the mirror after success and after a failure. The mirror then ends by itself."""


@contextmanager
def tracking(plan: Plan, writer: RunWriter) -> Iterator[None]:
    settings = plan.config.wandb
    mode = settings.mode if settings.mode != "auto" else "online" if os.environ.get("WANDB_API_KEY") else "disabled"
    if mode == "disabled":
        yield
        return
    writer.update(wandb_id=writer.record.get("wandb_id") or secrets.token_hex(6))
    config = plan.config.with_changes("wandb", mode=mode)
    if settings.mode == "auto":  # A key in the environment is not consent to upload the user's text.
        say("W&B gets this run's metrics, since WANDB_API_KEY is set. With --wandb it gets samples too.")
        config = config.with_changes("wandb", samples_every=0).with_changes("data", system=None, prefill=None, tools=())
    given = {"id": writer.record["wandb_id"], "config": config.model_dump_json()}
    with (plan.folder.logs / "wandb.log").open("ab") as log:
        command, pipe = [sys.executable, "-P", "-m", "actors.monitor.wandb_mirror"], subprocess.PIPE
        mirror = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, text=True, start_new_session=True)
    (listener := threading.Thread(target=_relay_output, args=[mirror, log.name], daemon=True)).start()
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


def _relay_output(mirror: subprocess.Popen[str], log: str) -> None:
    for line in mirror.stdout or ():
        say(line.rstrip("\n"))
    if mirror.wait():
        say(f"WARNING: W&B gets no more from this job, and the run's next one sends what it lacks. See {log}.")
