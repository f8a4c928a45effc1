"""The functions with which a launch script reads its hardware and its environment, and runs shell commands."""

import os
import subprocess

from tandem.system.errors import InputError, as_command
from tandem.system.hardware import HARDWARE, this_node

NUM_GPUS_OF_HARDWARE = {name: each.gpus_per_node for name, each in HARDWARE.items()}
GENERATION_HARDWARE = {name: each.generation for name, each in HARDWARE.items()}
TRUTHS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)


def check_has_nvlink() -> bool:
    return bool(this_node().nvlink)


@as_command()
def get_bool_env_var(name: str, default: str | bool = False) -> bool:
    value = (os.environ.get(name) or str(default)).strip().lower()
    if value not in TRUTHS:
        raise InputError(f"{name} is {value!r}, but it should be 1, 0, true or false.")
    return TRUTHS[value]


def get_env_enable_infinite_run() -> bool:
    return get_bool_env_var("SLIME_TEST_ENABLE_INFINITE_RUN")


def exec_command(cmd: str, capture_output: bool = False) -> str | None:
    """Runs the script's own line of bash, and raises if that fails."""
    return subprocess.run(["bash", "-c", cmd], check=True, capture_output=capture_output, text=True).stdout
