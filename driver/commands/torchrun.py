"""`tandem torchrun`: runs any torch script, with its ranks and their rendezvous set up."""

import argparse
import os
import subprocess
from pathlib import Path
from typing import NoReturn

import pydantic
import typer

from driver.cluster import torchrun
from driver.commands.options import Arguments
from driver.launchers.site import settings_class
from driver.launchers.submit import Destination, launch_script
from driver.settings.launchers import LAUNCHERS
from driver.settings.load import describe_problem
from tandem.config.schema import ClusterConfig
from tandem.system.environment import LOOPBACK, python_path, torch_network
from tandem.system.errors import InputError
from tandem.system.hardware import this_node

CLUSTER_KEYS = ("nodes", "gpus_per_node", "hardware")


class _TorchrunParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"tandem torchrun: {message}. Options come before the script, and its own after it.")


def run_script(arguments: Arguments) -> None:
    given = vars(_parser().parse_args(arguments))
    words, per_node = [given["script"], *given["arguments"]], given["nproc_per_node"]
    flags = {key: value for key, value in given.items() if key.partition(".")[0] in LAUNCHERS}
    try:
        cluster = ClusterConfig(**{key: given[f"cluster.{key}"] for key in CLUSTER_KEYS if f"cluster.{key}" in given})
    except pydantic.ValidationError as error:
        raise InputError("\n".join(f"cluster.{describe_problem(each)}" for each in error.errors())) from None
    if per_node is not None and per_node < 1:
        raise InputError("--nproc-per-node should be at least 1.")
    if given["on"]:
        to = Destination(given["on"], given["site"], flags, given["dry_run"], given["json"], given["detach"])
        raise typer.Exit(launch_script(to, cluster, per_node or cluster.gpus_per_node or None, words))
    if cluster.nodes > 1 or flags or any(given[name] for name in ("site", "dry_run", "json", "detach")):
        raise InputError("Without --on, the script runs on this machine, and the only option is --nproc-per-node.")
    command = torchrun.command(words, per_node or this_node().gpus or 1, torchrun.TorchrunNode())
    raise typer.Exit(subprocess.call(command, env=torch_network(LOOPBACK) | os.environ | python_path(os.environ)))


def _parser() -> argparse.ArgumentParser:
    epilog = "A site's settings, such as --slurm.partition, are options too. `tandem settings` lists them."
    parser = _TorchrunParser("tandem torchrun", description=__doc__, epilog=epilog, allow_abbrev=False)
    parser.add_argument("--on", metavar="SERVICE", help=f"{', '.join(LAUNCHERS)}; without it, this machine")
    parser.add_argument("--site", type=Path, metavar="FILE", help="the site's settings")
    parser.add_argument("--nproc-per-node", type=int, metavar="N", help="defaults to one rank per GPU, or to 1")
    for key in CLUSTER_KEYS:
        parser.add_argument(f"--cluster.{key}", default=argparse.SUPPRESS, metavar="VALUE")
    for switch in ("--dry-run", "--json", "--detach"):
        parser.add_argument(switch, action="store_true")
    for service in LAUNCHERS:
        for key in settings_class(service).model_fields:
            parser.add_argument(f"--{service}.{key}", default=argparse.SUPPRESS, help=argparse.SUPPRESS)
    parser.add_argument("script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    return parser
