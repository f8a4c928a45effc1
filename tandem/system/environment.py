"""The environment variables of a job, its actors and its servers."""

import json
import os
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import psutil

from tandem.system import paths
from tandem.system.errors import InputError
from tandem.system.hidden_values import is_harmless

FORWARDED = ("NCCL_", "TORCH_NCCL_", "GLOO_", "NVTE_", "PYTORCH_", "HF_", "WANDB_", "MLFLOW_")
"""Variables with these prefixes are forwarded from the submitting shell to the job."""
NODE_SPECIFIC = re.compile(r"NCCL_(HOSTID|COMM_ID|TOPO_FILE|GRAPH_FILE|MNNVL_(UUID|CLIQUE_ID))")
"""These describe a single node, and are not forwarded. NCCL would take nodes with equal ids for one host."""

LOOPBACK = "127.0.0.1"
SERVER_KEY = "TANDEM_SERVER_KEY"
REWARD_KEY = "TANDEM_REWARD_KEY"
JUDGE_KEY = "TANDEM_JUDGE_KEY"
TEACHER_KEY = "TANDEM_TEACHER_KEY"
STARTED_AT = "TANDEM_STARTED_AT"
"""This variable holds the time at which the user's command began. `run.hours` counts from it."""
JOB_STOP_ENV = {"RAY_JOB_STOP_WAIT_TIME_S": "1800"}
"""By default Ray kills a job 3 seconds after asking it to stop, which is too soon to save a checkpoint."""

GPU_ENV = {"TORCH_DIST_USE_NCCL2": "0", "NCCL_CUMEM_ENABLE": "1"}
"""Both ends of a broadcast must agree on these. SGLang defaults each to 0, and torch 2.15 and NCCL to 1."""

MALLOC_OPTIONS = ("mmap_max=0", "trim_threshold=17179869184", "hugetlb=1", "arena_max=1")
MALLOC_TUNING = ":".join(f"glibc.malloc.{each}" for each in MALLOC_OPTIONS)
"""Makes glibc reuse freed tensors' memory, in any thread. Fresh memory is ten times slower, from page faults."""

SECRET_NAME = re.compile(r"(^|_)(TOKEN|KEY|APIKEY|PAT|CREDENTIALS?)(_?\d+)?$|SECRET|PASSWORD", re.IGNORECASE)
URL_WITH_LOGIN = re.compile(r"://[^/@\s]+@")


def forwarded(shell: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in shell.items() if is_forwarded(name) and is_harmless(name, value)}


def is_forwarded(name: str) -> bool:
    return name.startswith(FORWARDED) and not NODE_SPECIFIC.fullmatch(name)


def without_expandable_segments(env: Mapping[str, str]) -> dict[str, str]:
    """Turns them off: SGLang's memory saver refuses them, and sharing them needs a right that containers lack."""
    names = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
    off = {name: re.sub(r"(expandable_segments\s*:\s*)True", r"\1False", env[name]) for name in names if name in env}
    return {**env, **off}


def python_path(shell: Mapping[str, str]) -> dict[str, str]:
    """Lets a child process import Tandem from a checkout, and whatever the user's PYTHONPATH names."""
    theirs = [os.path.realpath(entry) for entry in shell.get("PYTHONPATH", "").split(os.pathsep) if entry]
    entries = theirs if paths.INSTALLED else [str(paths.CODE_ROOT), *theirs]
    return {"PYTHONPATH": os.pathsep.join(dict.fromkeys(entries))} if entries else {}


def bypass_proxy(hosts: Iterable[str], shell: Mapping[str, str]) -> dict[str, str]:
    """Keeps calls inside the cluster away from an HTTP proxy. Libraries differ in which spelling they read."""
    theirs = f"{shell.get('no_proxy', '')},{shell.get('NO_PROXY', '')}".split(",")
    entries = dict.fromkeys(entry.strip() for entry in [*theirs, "localhost", LOOPBACK, *hosts] if entry.strip())
    return dict.fromkeys(("no_proxy", "NO_PROXY"), "*" if "*" in entries else ",".join(entries))


def torch_network(address: str) -> dict[str, str]:
    """Returns the variables that keep torch.distributed on the network interface that has `address`."""
    # By default, gloo listens on whichever address the host's name resolves to.
    interfaces = {entry.address: name for name, entries in psutil.net_if_addrs().items() for entry in entries}
    env = {"GLOO_SOCKET_IFNAME": interfaces[address]} if address in interfaces else {}
    if address == LOOPBACK:
        env["NCCL_SOCKET_IFNAME"] = interfaces.get(address, "lo")  # Between nodes, NCCL chooses better by itself.
        env["RES_OPTIONS"] = "attempts:0"  # For a log line, torch would ask the name server who 127.0.0.1 is.
    return env


def safe_for_ray(env: Mapping[str, str]) -> dict[str, str]:
    """Drops values with a `$`, which Ray would expand in a runtime env. Our processes set those themselves."""
    return {name: value for name, value in env.items() if "$" not in value}


def is_secret(name: str, value: str) -> bool:
    """Spots a credential by its name or a login in a URL. A switch, as HF_HUB_DISABLE_IMPLICIT_TOKEN=1, is none."""
    is_switch = value in ("0", "1", "true", "false")
    return bool(SECRET_NAME.search(name) or URL_WITH_LOGIN.search(value)) and not is_switch


def parse_variables(text: str) -> dict[str, str]:
    """Reads a JSON object, or `K=V` words with shell quoting."""
    forms = """Write a JSON object such as {"A": "1"}, or words such as A=1 B="x y"."""
    if text.lstrip().startswith("{"):
        try:
            return _each_once(json.loads(text, parse_int=str, parse_float=str, object_pairs_hook=tuple))
        except json.JSONDecodeError as error:
            raise InputError(f"The variables {_redacted(text)} are not JSON: {error.msg}. {forms}") from None
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise InputError(f"The variables {_redacted(text)} can't be read: {error}. {forms}") from None
    if not all("=" in word for word in words):
        raise InputError(f"The variables {_redacted(text)} hold a word that is not NAME=value. {forms}")
    return _each_once([word.split("=", 1) for word in words])


def _each_once(pairs: Sequence[Any]) -> dict[str, str]:
    last = dict(pairs)
    if twice := next((name for name, value in pairs if last[name] != value), None):
        raise InputError(f"The variable {twice} is given twice, with different values.")
    return check_variables(last)


def check_variables(variables: Mapping[Any, Any]) -> dict[str, str]:
    for name, value in variables.items():
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", str(name)):
            raise InputError(f"{name!r} can't be the name of an environment variable.")
        if not isinstance(value, str | int | float) or "\0" in str(value):
            raise InputError(f"The variable {name} should be text, a number, true or false.")
    return {str(name): value if isinstance(value, str) else json.dumps(value) for name, value in variables.items()}


def _redacted(text: str) -> str:
    """Quotes malformed text for an error message, up to its first value, which may be a secret."""
    name, *values = re.split("[=:]", text)
    return repr(name[:40] + "..." * bool(values))


def tool_environment(address: str = LOOPBACK) -> dict[str, str]:
    """Returns a checkpoint converter's environment. It hides the GPUs, which another run may be using."""
    return {**torch_network(address), **os.environ, **python_path(os.environ), "CUDA_VISIBLE_DEVICES": ""}
