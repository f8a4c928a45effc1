"""Starts the process that copies a run to W&B. Training never waits for it, so no outage or fault of it matters."""

import json
import os
import secrets
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, cast

from tandem.messages import say
from tandem.plan import Plan
from tandem.run.folder import RunWriter

FINISH_SECONDS, LEAVE_SECONDS = 120, 10
"""How long a job waits for it, if the run is finished and if it isn't. After that it ends by itself."""


@contextmanager
def tracking(plan: Plan, writer: RunWriter) -> Iterator[None]:
    settings = plan.config.wandb
    mode = settings.mode if settings.mode != "auto" else "online" if os.environ.get("WANDB_API_KEY") else "disabled"
    if mode == "disabled":
        yield
        return
    writer.update(wandb_id=writer.record.get("wandb_id") or secrets.token_hex(6))
    order = {"id": writer.record["wandb_id"], "config": plan.config.with_changes("wandb", mode=mode).model_dump_json()}
    with (plan.folder.logs / "wandb.log").open("ab") as log:
        command, pipe = [sys.executable, "-P", "-m", "actors.wandb_mirror"], subprocess.PIPE
        mirror = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, text=True, start_new_session=True)
    (listener := threading.Thread(target=_pass_on, args=[mirror.stdout], daemon=True)).start()
    to_mirror, code, seconds = cast(IO[str], mirror.stdin), 1, LEAVE_SECONDS
    with suppress(OSError):
        print(json.dumps(order), file=to_mirror, flush=True)
    try:
        yield
        code, seconds = 0, FINISH_SECONDS
    finally:
        with suppress(OSError), to_mirror:
            print(code, file=to_mirror)
        listener.join(seconds)
        if mirror.poll():
            say(f"WARNING: W&B lacks some of the run, until its next job. See {log.name}.")


def _pass_on(lines: Iterable[str]) -> None:
    for line in lines:
        say(line.rstrip("\n"))
