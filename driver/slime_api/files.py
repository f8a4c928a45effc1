"""Puts models and data where a launch script expects them."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from driver.cluster import torchrun
from driver.cluster.torchrun import TorchrunNode
from driver.display.terminal import show, stage
from driver.launchers.slurm.job import ask_slurm
from driver.prepare.hub import hub_client
from driver.slime_api import shell_words
from tandem.models.weights import weight_files
from tandem.run import checkpoints
from tandem.system import paths
from tandem.system.environment import tool_environment
from tandem.system.errors import InputError, as_command
from tandem.system.hardware import num_cores

CONVERSION_PORT = 23456
AnyPath = str | os.PathLike[str]


@as_command()
def convert_checkpoint(
    model_name: str,
    megatron_model_type: str | None,
    num_gpus_per_node: int,
    multinode: bool = False,
    extra_args: str = "",
    dir_dst: AnyPath = "~",
    hf_checkpoint: AnyPath | None = None,
) -> None:
    """Converts a model to `dir_dst/NAME_torch_dist`, unless that exists. With `multinode`, each node calls it."""
    target = paths.absolute(dir_dst) / f"{model_name}_torch_dist"
    if (target / checkpoints.TRACKER).is_file() and checkpoints.is_checkpoint(target / checkpoints.RELEASE):
        return show(f"{target} is converted already.")
    source = paths.absolute(hf_checkpoint or f"~/models/{model_name}")
    tool = [str(paths.shipped("tools/convert_hf_to_torch_dist.py")), f"--hf-checkpoint={source}", f"--save={target}"]
    tool += [*shell_words.model_args(megatron_model_type), *shell_words.split(extra_args)]
    node = _slurm_node() if multinode else TorchrunNode()
    num_ranks = max(1, num_gpus_per_node if node.num_nodes > 1 else min(num_gpus_per_node, num_cores()))
    return _run(torchrun.command(tool, num_ranks, node), node)


@as_command()
def fp8_cast_bf16(src: AnyPath, dst: AnyPath) -> None:
    source, target = paths.absolute(src), paths.absolute(dst)
    if (target / "config.json").is_file() and all(map(Path.is_file, weight_files(target))):
        return show(f"{target} is cast already.")
    tool = [sys.executable, "-P", str(paths.shipped("tools/fp8_cast_bf16.py"))]
    return _run([*tool, f"--input-fp8-hf-path={source}", f"--output-bf16-hf-path={target}"], TorchrunNode())


@as_command()
def hf_download_dataset(name: str) -> None:
    """Downloads a Hub dataset to `~/datasets/NAME`."""
    with hub_client(name, quiet=False) as hub:
        target = paths.absolute("~/datasets") / name.rpartition("/")[2]
        hub.snapshot_download(name, repo_type="dataset", local_dir=target)


@as_command()
def rsync_simple(src: AnyPath, dst: AnyPath) -> None:
    """Copies a folder's contents, and skips files whose size and modification time are the same already."""

    def copy_if_changed(source: str, target: str) -> None:
        stamps = {(stat.st_size, int(stat.st_mtime)) for stat in map(os.stat, filter(os.path.exists, (source, target)))}
        if len(stamps) > 1 or not Path(target).exists():
            shutil.copy2(source, target)

    with stage(f"Copying {src}"):
        shutil.copytree(paths.absolute(src), paths.absolute(dst), copy_function=copy_if_changed, dirs_exist_ok=True)


def save_to_temp_file(text: str, ext: str) -> str:
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=f".{ext}", prefix="tandem-", delete=False) as file:
        file.write(text)
    return file.name


def _slurm_node() -> TorchrunNode:
    if "SLURM_NODEID" not in os.environ:
        raise InputError("multinode is for a script that Slurm runs on each node, and SLURM_NODEID is not set.")
    hosts = os.environ.get("SLURM_JOB_HOSTNAMES") or ask_slurm("scontrol", "show", "hostnames")
    rank, names = int(os.environ["SLURM_NODEID"]), hosts.split()
    address, master = socket.gethostbyname(names[rank]), socket.gethostbyname(names[0])
    return TorchrunNode(rank, len(names), address, master, CONVERSION_PORT)


def _run(command: list[str], node: TorchrunNode) -> None:
    if code := subprocess.run(command, env=tool_environment(node.address)).returncode:
        sys.exit(code)
