"""Runs a Python program under limits, in bubblewrap or in the user's own runner."""

import json
import os
import secrets
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from tandem.config.task import CodeConfig
from tandem.system.errors import MissingPackage

START_SECONDS = 60
HARNESS = Path(__file__).with_name("sandboxed.py")
SYSTEM = ("/bin", "/lib", "/lib64", "/usr/bin", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/etc/ld.so.cache")
"""Not all of /usr is shown, since images often keep a project in /usr/src."""


class SandboxError(Exception):
    """The sandbox did not start. That says nothing about the program."""


class Sandbox:
    def __init__(self, settings: CodeConfig) -> None:
        self._settings = settings
        self._command = [*(settings.runner or _bubblewrap(settings)), "-I", "-c", HARNESS.read_text()]
        try:
            if self.run("", "") is None:
                raise SandboxError("an empty program fails within the limits of `code`")
        except SandboxError as error:
            remedy = "Check code.runner." if settings.runner else "In a container, name another as code.runner."
            raise MissingPackage(f"The `code` reward's sandbox doesn't work here: {error}. {remedy}") from None

    def run(self, program: str, tests: str | None, given: str = "") -> str | None:
        """Returns what the program printed, or None if it failed. With `tests`, it also fails by exiting early."""
        settings, mark = self._settings, secrets.token_hex(16)
        job = {"program": program, "tests": tests, "input": given, "mark": mark, "seconds": settings.seconds}
        job |= {
            "bytes": settings.memory_mib << 20,
            "processes": settings.processes,
            "user": 20000 + os.getpid() % 40000,
        }
        with tempfile.TemporaryFile() as file:
            file.write(json.dumps(job).encode())
            file.seek(0)
            streams: dict[str, Any] = {"stdin": file, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
            try:
                env = None if settings.runner else dict[str, str]()
                process = subprocess.Popen(self._command, env=env, start_new_session=True, **streams)
            except OSError as error:
                raise SandboxError(error) from None
        assert process.stdout
        with process:
            try:
                output = self._read(process.stdout, mark.encode())
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0 if output is None else settings.seconds)
            finally:
                succeeded = process.returncode == 0
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        if output is None or not succeeded or (tests is not None and not output.endswith(mark.encode())):
            return None
        return output.decode(errors="replace").removesuffix(mark)

    def _read(self, pipe: IO[bytes], mark: bytes) -> bytes | None:
        """Returns the output after the first `mark`, from which the time counts, or None if it is over a limit."""
        output, deadline, started = b"", time.monotonic() + START_SECONDS, False
        while select.select([pipe], [], [], max(0, deadline - time.monotonic()))[0]:
            if not (block := os.read(pipe.fileno(), 1 << 16)):
                if started:
                    return output
                raise SandboxError(output.decode(errors="replace").strip()[-500:] or "it ended at once")
            output += block
            if not started and mark in output:
                output, deadline, started = output.partition(mark)[2], time.monotonic() + self._settings.seconds, True
            if len(output) > (self._settings.output_kib << 10) + len(mark) or time.monotonic() > deadline:
                break
        if not started:
            raise SandboxError(f"it did not start in {START_SECONDS} seconds")
        return None


def _bubblewrap(settings: CodeConfig) -> list[str]:
    if not (bwrap := shutil.which("bwrap")):
        raise MissingPackage(
            "The `code` reward runs programs in bubblewrap, which is not installed. Install it (`apt install "
            "bubblewrap`), or name another sandbox as code.runner."
        )
    command = [bwrap, "--die-with-parent", "--new-session", "--unshare-ipc", "--unshare-net", "--unshare-pid"]
    command += ["--unshare-uts", "--unshare-cgroup-try"]
    # The kernel limits no processes of root's, even in a user namespace, so the script has to become another user.
    as_root = ["--cap-drop", "ALL", "--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
    command += as_root if os.getuid() == 0 else ["--unshare-user"]
    command += ["--proc", "/proc", "--dev", "/dev"]
    for folder in ("/tmp", "/dev/shm"):
        command += ["--perms", "1777", "--size", str(settings.memory_mib << 20), "--tmpfs", folder]
    prefixes = dict.fromkeys(map(Path, (sys.base_prefix, sys.prefix)))
    for path in (
        *map(Path, SYSTEM),
        *(each / part for each in prefixes for part in ("bin", "lib", "lib64", "pyvenv.cfg")),
    ):
        command += [word for parent in path.parents[-2::-1] for word in ("--dir", str(parent))]
        command += ["--ro-bind-try", str(path), str(path)]
    command += ["--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/tmp"]
    for name, value in {"PATH": "/usr/bin:/bin", "HOME": "/tmp", "LANG": "C.UTF-8", "OMP_NUM_THREADS": "1"}.items():
        command += ["--setenv", name, value]
    return [*command, sys.executable]
