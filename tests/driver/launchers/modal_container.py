"""One Modal container, played on this machine: `modal_container.py RANK SIZE FOLDER ARGUMENTS...`.

The SDK builds the app and runs its function. Only what would call the service is replaced. The volumes behave as
Modal documents: each container has a copy of its own, which meets the others' only in a commit and a reload.
It needs a mount namespace of its own.
"""

import fcntl
import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import modal
import modal._cluster
import psutil

from driver.commands import main
from driver.launchers import submit
from driver.launchers.job_spec import KEY_VARIABLE
from driver.launchers.modal import launcher
from driver.launchers.modal.function import VOLUMES
from tests import fakes

rank, size, folder, arguments = int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]), sys.argv[4:]
root = folder / "tandem"


def listing(top):
    found = {}
    for parent, folders, files in os.walk(top):
        for path in (Path(parent, name) for name in folders + files):
            with suppress(FileNotFoundError):
                is_folder = path.is_dir() and not path.is_symlink()
                found[path.relative_to(top)] = None if is_folder else (path.lstat().st_mtime_ns, path.lstat().st_size)
    return found


def carry(source, target, now, before):
    for path in sorted(before.keys() - now.keys(), reverse=True):
        with suppress(OSError):  # A folder stays while it holds what this container has never seen.
            (target / path).rmdir() if before[path] is None else (target / path).unlink()
    for path in sorted(path for path in now if path not in before or now[path] != before[path]):
        (target / path).parent.mkdir(parents=True, exist_ok=True)
        if now[path] is None:
            (target / path).mkdir(exist_ok=True)
        else:
            (target / path).unlink(missing_ok=True)
            with suppress(FileNotFoundError):
                shutil.copy2(source / path, target / path, follow_symlinks=False)


class Volume:
    def __init__(self, name):
        self.mount, self.stored, own = root / name, folder / "stored" / name, folder / f"own-{os.urandom(4).hex()}"
        for each in (self.mount, self.stored, own):
            each.mkdir(parents=True, exist_ok=True)
        subprocess.run(["mount", "--bind", own, self.mount], check=True)
        self.synced = {}
        self.reload()

    def commit(self):
        with (folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            carry(self.mount, self.stored, now := listing(self.mount), self.synced)
            self.synced = now

    def reload(self):
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                if busy := [each.path for each in process.open_files() if Path(each.path).is_relative_to(self.mount)]:
                    raise RuntimeError(f"volume busy: {busy}")
        self.commit()
        with (folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            carry(self.stored, self.mount, listing(self.stored), self.synced)
            self.synced = listing(self.mount)


class Board(fakes.ModalDict):
    def put(self, key, value, **options):
        if not key.startswith("lease:"):
            (folder / "board.json").write_text(json.dumps(value))
        return super().put(key, value, **options)

    def get(self, key, default=None):
        return (folder / "stop").exists() if key.endswith("/stop") else super().get(key, default)


def run_here(self, spec, snapshot, secrets):
    _, function = self.build(spec, snapshot, secrets)
    snapshot.write(Path(spec.code).parent)
    volumes = {f"tandem-{name}": Volume(name) for name in VOLUMES}
    modal.Volume.from_name, modal.Dict.from_name = volumes.get, lambda *_, **__: Board()
    addresses = [f"10.91.0.{number + 1}" for number in range(size)]
    modal._cluster.current_cluster_context = modal._cluster.ClusterContext(rank, "cu-test", [], addresses, [])
    os.environ.update({**secrets, KEY_VARIABLE: "from the app's secret"})
    sys.exit(function.local(spec.text()))


launcher.ModalLauncher.submit, submit.new_tag = run_here, lambda: "abc123"
main.main([*arguments, "--on=modal", f"--modal.root={root}", f"--cluster.nodes={size}"])
