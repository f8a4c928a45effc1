"""Runs Tandem's commands as a user does."""

import json
import os
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.server import ThreadingHTTPServer
from pathlib import Path

import psutil

from tandem.system.environment import LOOPBACK, torch_network
from tests.device import DEVICE

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent
TORCHRUN = (sys.executable, "-m", "torch.distributed.run")


def shell_env(**changes):
    """The caller's environment, less whatever would lead a test to a cluster or GPU that isn't its own."""
    foreign = ("RAY_", "MASTER_", "TANDEM_", "SLURM_", "CUDA_VISIBLE_DEVICES", "GLOO_", "NCCL_", "RES_OPTIONS")
    foreign += ("WANDB_",)
    env = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
    env |= {"PATH": f"{BIN}{os.pathsep}{env['PATH']}", "HF_HUB_OFFLINE": "1"}
    env["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0] * (DEVICE == "cuda")
    if DEVICE == "cuda" and changes.get("PYTHONPATH"):  # The inherited one may hold the pretend GPU, or Ray.
        changes["PYTHONPATH"] = os.pathsep.join(filter(None, [str(changes["PYTHONPATH"]), env.get("PYTHONPATH")]))
    env["WANDB_MODE"] = "disabled"
    env.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each of a run's processes would compile Tandem again.
    return {name: str(value) for name, value in (env | changes).items() if value is not None}


class User:
    """Someone with a working folder and a TANDEM_HOME of their own."""

    def __init__(self, folder, **env):
        self.folder, self.home = folder, folder / "home"
        self.env = shell_env(TANDEM_HOME=self.home, **env)

    def start(self, *command, output=subprocess.PIPE, **env):
        merged = {name: str(value) for name, value in (self.env | env).items() if value is not None}
        pipes = {"stdout": output, "stderr": output, "stdin": subprocess.DEVNULL}
        return subprocess.Popen(list(map(str, command)), cwd=self.folder, env=merged, text=True, **pipes)

    def run(self, *command, **env):
        return finish(self.start(*command, **env))

    def tandem(self, *arguments, **env):
        return self.run("tandem", *arguments, **env)

    def torchrun(self, num_ranks, *arguments):
        options = ["--standalone", f"--local-addr={LOOPBACK}", f"--nproc-per-node={num_ranks}"]
        return self.run(*TORCHRUN, *options, *arguments, **torch_network(LOOPBACK))

    def dry_run(self, *arguments, **env):
        return json.loads(succeeded(self.tandem("run", "--dry-run", "--json", *arguments, **env)).stdout)

    def head(self):
        [record] = self.home.glob("heads/*/head.json")
        return json.loads(record.read_text())

    def processes(self):
        """All on this user's head."""
        head = psutil.Process(self.head()["pid"])
        return [head, *head.children(recursive=True)]

    def ray(self, *arguments):
        return self.run("bash", "-c", 'eval "$(tandem env)" && exec ray "$@"', "-", *arguments)


def finish(process, seconds=900):
    try:
        output, errors = process.communicate(timeout=seconds)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, output, errors)


def succeeded(result):
    assert result.returncode == 0, f"{result.stdout}\n{result.stderr}"
    return result


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} seconds"
        time.sleep(0.05)
    return value


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def flags(settings):
    return [word for key, value in settings.items() for word in (f"--{key}", str(value))]


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def steps_of(run_dir):
    return [line for line in read_lines(run_dir / "metrics.jsonl") if "step_seconds" in line]


def record_of(run_dir):
    return json.loads((run_dir / "run.json").read_text()) if (run_dir / "run.json").exists() else {}


@contextmanager
def serving(handler):
    """Yields the URL of a server on loopback."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
