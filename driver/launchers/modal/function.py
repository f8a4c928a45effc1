"""The body of the Modal function. It starts the node's process, and makes all calls to Modal on its behalf."""

import json
import os
import socketserver
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

import modal

from driver.launchers.job_spec import HOSTS_VARIABLE, NODE_ARGUMENTS, RANK_VARIABLE, UNFINISHED, JobSpec
from driver.launchers.modal.lease import Lease
from tandem.run.folder import RunFolder
from tandem.run.status import status_of
from tandem.system import storage
from tandem.system.errors import InputError, TandemError

VOLUMES = ("models", "data", "runs", "checkpoints")
"""Checkpoints have their own volume: publishing one needs a reload, which the run's open logs would block."""
STATUS_DICT = "tandem-jobs"
"""A modal.Dict with each job's status, requests to stop, and the run folders' leases."""
POST_SECONDS = 5
BUSY_SECONDS = 180
EXIT_SECONDS = 20
"""Modal kills a container 30 seconds after it has interrupted it."""


def run_node(spec_text: str, volume_names: Mapping[str, str]) -> int:
    """Raises only for an unfinished run, since Modal retries on any exception and a mistake would fail ten times."""
    try:
        rank, exit_code = _run(spec_text, volume_names)
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except Exception:
        traceback.print_exc()
        return 1
    if exit_code == UNFINISHED and rank == 0:
        raise RuntimeError("The run is unfinished. A retry, or else the same command, resumes it.")
    return exit_code


def _run(spec_text: str, volume_names: Mapping[str, str]) -> tuple[int, int]:
    spec, rank, env = JobSpec.read(spec_text), 0, dict(os.environ)
    volumes = Volumes(volume_names)
    if spec.nodes > 1:
        cluster = modal.Cluster.from_context()
        rank = cluster.container_rank()
        env |= {RANK_VARIABLE: str(rank), HOSTS_VARIABLE: " ".join(cluster.container_ips(family="ipv4"))}
    lease = None
    if rank == 0 and spec.run_dir:
        lease = Lease(modal.Dict.from_name(STATUS_DICT, create_if_missing=True), spec.run_dir, spec.name)
        volumes.sync("reload", *volume_names)  # The last owner may have committed since this container started.
        _link_checkpoints(Path(spec.run_dir), Path(next(iter(volume_names))).parent)

    with volumes.serving() as socket:
        env |= {"PYTHONPATH": spec.code} | ({storage.SOCKET: socket} if spec.nodes > 1 else {})
        process = subprocess.Popen([sys.executable, *NODE_ARGUMENTS, spec_text], env=env)
        if lease:
            lease.keep(when_lost=process.kill)
        try:
            exit_code = _monitor(process, spec, volumes) if rank == 0 else process.wait()
        finally:  # Modal interrupts a function that it preempts or cancels.
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(EXIT_SECONDS)
            volumes.sync("commit", *volume_names)
            if lease:
                lease.release()
    return rank, exit_code


def _link_checkpoints(run_dir: Path, root: Path) -> None:
    elsewhere = root / "checkpoints" / run_dir.relative_to(root / "runs")
    elsewhere.mkdir(parents=True, exist_ok=True)
    run_dir.mkdir(parents=True, exist_ok=True)
    if not os.path.lexists(link := RunFolder(run_dir).checkpoints):
        link.symlink_to(elsewhere)


def _monitor(process: subprocess.Popen[bytes], spec: JobSpec, volumes: "Volumes") -> int:
    """Posts the run's status, passes on `tandem stop`, and on one node commits each checkpoint."""
    statuses, saved = modal.Dict.from_name(STATUS_DICT, create_if_missing=True), 0
    while True:
        ended, status = process.poll() is not None, {"state": "starting"}
        with suppress(TandemError, OSError):
            found = spec.run_dir and status_of(RunFolder(Path(spec.run_dir)), with_lost_fraction=True)
            status = asdict(found) if found else {"state": "running"}
        try:
            statuses.put(spec.name, status)
            if statuses.get(f"{spec.name}/stop"):
                process.terminate()
        except modal.exception.Error as error:
            print(f"Modal did not take the run's status: {error}", file=sys.stderr)
        if spec.nodes == 1 and (step := int(status.get("checkpoint_step", 0))) != saved:
            saved = saved if volumes.sync("commit", *volumes.folders) else step
        if ended:
            return process.returncode
        with suppress(subprocess.TimeoutExpired):
            process.wait(POST_SECONDS)


class Volumes:
    def __init__(self, names: Mapping[str, str]) -> None:
        self.folders = {folder: modal.Volume.from_name(name) for folder, name in names.items()}
        self._lock = threading.Lock()

    def sync(self, action: str, *paths: str) -> str | None:
        """Commits or reloads the volumes that hold the paths. Returns the error's text if that fails."""
        with self._lock:
            deadline, places = time.monotonic() + BUSY_SECONDS, [Path(path).resolve() for path in paths]
            for folder, volume in self.folders.items():
                while any(place.is_relative_to(Path(folder).resolve()) for place in places):
                    try:
                        volume.reload() if action == "reload" else volume.commit()
                        break
                    except (modal.exception.Error, RuntimeError) as error:  # Files are open, or Modal is busy.
                        if time.monotonic() > deadline:
                            return str(error)
                        time.sleep(0.5)
        return None

    @contextmanager
    def serving(self) -> Iterator[str]:
        """Serves `sync` on a Unix socket, for `tandem.system.storage`, and yields the socket's path."""
        sync = self.sync

        class SyncHandler(socketserver.StreamRequestHandler):
            def handle(self) -> None:
                self.wfile.write(json.dumps(sync(*json.loads(self.rfile.readline()))).encode() + b"\n")

        with (
            tempfile.TemporaryDirectory() as folder,
            socketserver.ThreadingUnixStreamServer(path := f"{folder}/volumes", SyncHandler) as server,
        ):
            threading.Thread(target=server.serve_forever, daemon=True).start()
            try:
                yield path
            finally:
                server.shutdown()
