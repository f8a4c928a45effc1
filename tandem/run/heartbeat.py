"""Heartbeats: each process of a run keeps touching a small file, which any machine that sees the folder can read."""

import json
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import psutil

from tandem.system.processes import start_time

Facts = dict[str, Any]

BEAT_SECONDS = 0.5
FRESH_SECONDS = 20
"""After this long without a beat, a process on another machine counts as gone."""


class Heartbeat:
    """Beats in a thread. It holds its file open, so a process that was replaced can't touch its successor's file."""

    def __init__(self, path: Path, facts: Callable[[], Facts] = dict, pid: int | None = None) -> None:
        pid = pid or os.getpid()
        self._facts, self._text, self._closed = facts, b"", False
        self._lock = threading.Lock()
        draft = path.with_name(f".{path.name}.{os.urandom(8).hex()}")
        self._file = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        self._identity = {"pid": pid, "host": socket.gethostname(), "machine": _machine(), "born": start_time(pid)}
        self._identity["inode"] = os.fstat(self._file).st_ino  # So that a copy of the file is not trusted.
        self._beat()
        draft.replace(path)
        threading.Thread(target=self._keep_beating, daemon=True).start()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            with suppress(OSError):
                os.ftruncate(self._file, 0)
            os.close(self._file)

    def _keep_beating(self) -> None:
        while not self._closed:
            time.sleep(BEAT_SECONDS)
            with self._lock, suppress(OSError):
                if not self._closed:
                    self._beat()

    def _beat(self) -> None:
        os.utime(self._file, (time.time(), time.time()))
        # One write in place, padded, so that it needs no new space and leaves no old tail.
        text = json.dumps(self._identity | self._facts()).encode().ljust(len(self._text))
        if text != self._text:
            os.pwrite(self._file, text, 0)
            os.fsync(self._file)
            self._text = text


class HeartbeatMonitor:
    """Detects a frozen process. It counts checks and not seconds, so stalled storage causes no false alarm."""

    def __init__(self, paths: list[Path], seconds: float, *, started: bool = False) -> None:
        """Silence counts from each process's first beat, or from now if they have `started` already."""
        self._seconds, self._last_look = seconds, time.monotonic()
        self._seen = {path: (_last_beat(path), 0 if started else -float("inf")) for path in paths}

    def silent(self) -> Path | None:
        if time.monotonic() - self._last_look >= 1:
            for path, (beat, looks) in self._seen.items():
                self._seen[path] = (beat, looks + 1) if (now := _last_beat(path)) == beat else (now, 0)
            self._last_look = time.monotonic()
        return next((path for path, (_, looks) in self._seen.items() if looks >= self._seconds), None)


def read(path: Path) -> Facts | None:
    """Returns what the process wrote about itself, or None if it is gone."""
    facts = _facts(path)
    return facts if facts and (facts["machine"] == _machine() or _age(path) < FRESH_SECONDS) else None


def local_process(path: Path) -> tuple[psutil.Process, Facts] | None:
    """Returns the process and what it wrote, if it is alive and on this machine."""
    with suppress(psutil.Error):
        if (facts := _facts(path)) and facts["machine"] == _machine():
            return psutil.Process(facts["pid"]), facts
    return None


def wait_for_beat(path: Path) -> Facts | None:
    """Like `read`, but waits to see a beat. A copied file or a frozen process fails, and clocks needn't agree."""
    first, deadline = _last_beat(path), time.monotonic() + min(max(FRESH_SECONDS - _age(path), 3), FRESH_SECONDS)
    while (facts := _facts(path)) and time.monotonic() < deadline:
        if _last_beat(path) != first:
            return facts
        time.sleep(0.05)
    return None


def _facts(path: Path) -> Facts | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        facts = json.loads(path.read_bytes())
        is_alive = facts["born"] is not None and facts["born"] == start_time(facts["pid"])
        if facts["machine"] != _machine() or (is_alive and facts["inode"] == path.stat().st_ino):
            return facts
    return None


def _last_beat(path: Path) -> float:
    with suppress(OSError), path.open("rb") as file:  # On NFS, only opening a file refreshes its cached time.
        return os.fstat(file.fileno()).st_mtime
    return 0.0


def _age(path: Path) -> float:
    return time.time() - _last_beat(path)


@cache
def _machine() -> str:
    """Identifies this boot and pid namespace, within which a pid names one process."""
    with suppress(OSError):
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {Path('/proc/self/ns/pid').readlink()}"
    return socket.gethostname()
