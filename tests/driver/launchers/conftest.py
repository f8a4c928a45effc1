import json
import os
import shutil
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.commands import User, alive, succeeded, wait_for
from tests.driver.conftest import tandem  # noqa: F401 (a fixture)
from tests.end_to_end.conftest import SECRETS

NASTY = "two words 'single' \"double\" $HOME ${NOPE} $(id) `id` $$ \\ %j #no\n#SBATCH --nodes=9\nlast"


class Nodes:
    def __init__(self, folder, init):
        self.folder, self.init = folder, init
        self.daemons = set(init.children(recursive=True))

    def strays(self):
        found = []
        for process in set(self.init.children(recursive=True)) - self.daemons:
            with suppress(psutil.Error):
                found += [" ".join(process.cmdline())] * alive(process.pid)
        return found


class Visitor(User):
    """Someone who is logged in on n1."""

    def __init__(self, folder, nodes):
        super().__init__(folder, SLURM_CONF=nodes.folder / "slurm.conf", **SECRETS)
        self.nodes, self.on_n2 = nodes, nodes.folder / "on-n2"

    def start(self, *command, **options):
        spaces = ["--net", "--uts", "--pid", "--mount"]
        enter = ["nsenter", f"--target={self.nodes.init.pid}", *spaces, "env", f"--chdir={self.folder}"]
        return super().start(*enter, *command, **options)

    def status(self, run_dir):
        return json.loads(succeeded(self.tandem("status", run_dir, "--json")).stdout)


@contextmanager
def two_nodes(folder, *services):
    if os.geteuid() or not all(map(shutil.which, ["ip", *["sbatch"] * len(services)])):
        pytest.skip("needs root, iproute2 and Slurm")
    with subprocess.Popen(["bash", Path(__file__).with_name("two_nodes.sh"), folder, *services]) as holder:
        try:
            wait_for(lambda: (folder / "ready").exists() or holder.poll() is not None, 90)
            [init] = psutil.Process(holder.pid).children()
            wait_for(lambda: any(each.cmdline() == ["sleep", "1000"] for each in init.children()))
            yield Nodes(folder, init)
        finally:
            holder.kill()


@pytest.fixture
def visitor(tmp_path, tmp_path_factory):
    with two_nodes(tmp_path_factory.mktemp("nodes")) as nodes:
        yield Visitor(tmp_path, nodes)


def secrets_in(*folders):
    files = [path for folder in folders for path in folder.rglob("*") if path.is_file() and not path.is_symlink()]
    return [path for path in files if any(value.encode() in path.read_bytes() for value in SECRETS.values())]
