"""The batch script. The run's own values are not in it: they travel in the order's file."""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from driver.launchers.mailbox import ControlDir
from driver.launchers.order import JobSpec
from tandem.system.errors import InputError

NODE = ["-P", "-m", "driver.launchers.node"]

BATCH = """\
# Only this shell is told that the time is nearly up: srun would pass the signal to every process of Ray's.
# If the checkpoint takes too long, the job is requeued all the same, and the journal has the rest.
time_is_up() {{
  touch {time_is_up}
  (trap 'kill $!; exit' TERM; sleep {last_moment} & wait; go_on) &
}}
go_on() {{
  (( ${{SLURM_RESTART_COUNT:-0}} < {max_requeues} )) && scontrol requeue "$SLURM_JOB_ID"
}}
trap time_is_up USR1
rm -f {time_is_up} {unfinished}

{srun} &
step=$!
while wait "$step"; status=$?; kill -0 "$step" 2> /dev/null; do :; done
kill $(jobs -p) 2> /dev/null
if [ -e {unfinished} ]; then
  go_on && exit 0
  echo "error: The work is unfinished, and the job was not requeued (slurm.max_requeues)."
fi
exit "$status"
"""


def batch_script(order: JobSpec, options: Sequence[str], srun: Sequence[str], grace: int, max_requeues: int) -> str:
    time_is_up = _word(ControlDir.of(order.name).time_is_up)
    body = BATCH.format(
        time_is_up=time_is_up,
        last_moment=max(grace // 2, grace - 90),
        max_requeues=max_requeues,
        srun=" ".join(map(_word, srun)),
        unfinished=_word(ControlDir.of(order.name).unfinished),
    )
    return "\n".join(["#!/bin/bash", *map(_directive, options), "", _preamble(order), body])


def step_script(order: JobSpec, srun: Sequence[str]) -> str:
    """For an allocation that the user holds."""
    ended = _word(ControlDir.of(order.name).ended)
    return f"#!/bin/bash\n{_preamble(order)}\n{' '.join(map(_word, srun))}\ntouch {ended}\n"


def log_pattern(folder: Path) -> str:
    return f"{str(folder).replace('%', '%%')}/%x-%j.log"


def _preamble(order: JobSpec) -> str:
    return (
        f"export PYTHONPATH={_word(order.code)}\n"
        'SLURM_JOB_HOSTNAMES=$(scontrol show hostnames "$SLURM_JOB_NODELIST") || exit\n'
        "export SLURM_JOB_HOSTNAMES\n"
    )


def _word(value: object) -> str:
    if re.search(r"[\x00-\x1f\x7f]", str(value)):
        raise InputError(f"{str(value)!r} can't go into a batch script: it has a line break or a control character.")
    return shlex.quote(str(value))


def _directive(option: str) -> str:
    """sbatch reads these lines by rules of its own. It expands nothing in double quotes."""
    name, equals, value = option.partition("=")
    if _word(value) == value or not equals:
        return f"#SBATCH {option}"
    if re.search(r"""["'\\]""", value):
        raise InputError(f"Slurm's {name} can't be {value!r}: it has a quote or a backslash.")
    return f'#SBATCH {name}="{value}"'
