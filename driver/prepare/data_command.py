"""Runs `data.prepare` once for all runs of this home, and publishes what it wrote by rename."""

import hashlib
import os
import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import filelock

from driver.prepare.scratch import building
from tandem.system import paths
from tandem.system.errors import InputError

OUTPUT = "{output}"
SECONDS = 24 * 3600
HASHED_BYTES = 1 << 20


def output_of(command: Sequence[str], workdir: Path) -> Path:
    """Returns the command's output folder. It changes with the command, and with any file that the command names."""
    digest = hashlib.sha256(repr(list(command)).encode())
    for word in command:
        with suppress(OSError, ValueError):
            if (file := workdir / word.rpartition("=")[2]).is_file():
                stat = file.stat()
                is_small = stat.st_size < HASHED_BYTES
                digest.update(file.read_bytes() if is_small else b"%d %d" % (stat.st_size, stat.st_mtime_ns))
    return paths.home() / "data" / f"{digest.hexdigest()[:16]}_prepared"


def run_once(command: Sequence[str], workdir: Path, env: Mapping[str, str]) -> Path:
    target = output_of(command, workdir)
    if not any(OUTPUT in word for word in command):
        raise InputError(f"data.prepare has to be told where to write: put {OUTPUT} among its arguments.")
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        # The lock only saves work. Where locks don't work, each run writes its own draft.
        with filelock.FileLock(f"{target}.lock", timeout=SECONDS):
            if not target.is_dir():
                _run(command, workdir, env, target)
    except (filelock.Timeout, subprocess.TimeoutExpired):
        raise InputError(f"data.prepare has not ended after {SECONDS // 3600} hours.") from None
    return target


def _run(command: Sequence[str], workdir: Path, env: Mapping[str, str], target: Path) -> None:
    print(f"Preparing the data: {shlex.join(command)}", file=sys.stderr, flush=True)
    path = os.pathsep.join([str(Path(sys.executable).parent), env.get("PATH", os.defpath)])  # So `python` is ours.
    with building(target) as draft:
        draft.mkdir()
        words = [word.replace(OUTPUT, str(draft)) for word in command]
        streams = {"stdin": subprocess.DEVNULL, "stdout": 2}
        if code := subprocess.call(words, cwd=workdir, env={**env, "PATH": path}, timeout=SECONDS, **streams):  # type: ignore[arg-type]
            raise InputError(f"data.prepare failed with status {code}, and what it wrote was thrown away.")
        if not any(draft.iterdir()):
            raise InputError(f"data.prepare wrote nothing into the folder that it got as {OUTPUT}.")
