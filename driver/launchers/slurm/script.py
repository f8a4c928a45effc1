"""Writes the batch script. The run's settings are not in it: they travel in the JobSpec's file."""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from driver.launchers.control_dir import ControlDir
from driver.launchers.job_spec import JobSpec
from tandem.system.errors import InputError

BATCH = """\
# Only this shell is told that the time is nearly up: srun would pass the signal to every process of Ray's.
# If the checkpoint takes too long, the job is requeued all the same, and the journal has the rest.
time_is_up() {{
  touch {time_is_up}
  (trap 'kill $!; exit' TERM; sleep {last_moment} & wait; requeue) &
}}
requeue() {{
  (( ${{SLURM_RESTART_COUNT:-0}} < {max_requeues} )) && scontrol requeue "$SLURM_JOB_ID"
}}
trap time_is_up USR1
rm -f {time_is_up} {unfinished}

{srun} &
step=$!
while wait "$step"; status=$?; kill -0 "$step" 2> /dev/null; do :; done
kill $(jobs -p) 2> /dev/null
if [ -e {unfinished} ]; then
  requeue && exit 0
  echo "error: The work is unfinished, and the job was not requeued (slurm.max_requeues)."
fi
exit "$status"
"""


def batch_script(spec: JobSpec, options: Sequence[str], srun: Sequence[str], grace: int, max_requeues: int) -> str:
    time_is_up = _quoted(ControlDir.of(spec.name).time_is_up)
    body = BATCH.format(
        time_is_up=time_is_up,
        last_moment=max(grace // 2, grace - 90),
        max_requeues=max_requeues,
        srun=" ".join(map(_quoted, srun)),
        unfinished=_quoted(ControlDir.of(spec.name).unfinished),
    )
    return "\n".join(["#!/bin/bash", *map(_directive, options), "", _preamble(spec), body])


def step_script(spec: JobSpec, srun: Sequence[str]) -> str:
    """Returns the script for an allocation that the user already holds."""
    ended = _quoted(ControlDir.of(spec.name).ended)
    return f"#!/bin/bash\n{_preamble(spec)}\n{' '.join(map(_quoted, srun))}\ntouch {ended}\n"


def log_pattern(folder: Path) -> str:
    return f"{str(folder).replace('%', '%%')}/%x-%j.log"


def _preamble(spec: JobSpec) -> str:
    return (
        f"export PYTHONPATH={_quoted(spec.code)}\n"
        'SLURM_JOB_HOSTNAMES=$(scontrol show hostnames "$SLURM_JOB_NODELIST") || exit\n'
        "export SLURM_JOB_HOSTNAMES\n"
    )


def _quoted(value: object) -> str:
    if re.search(r"[\x00-\x1f\x7f]", str(value)):
        raise InputError(f"{str(value)!r} can't go into a batch script: it has a line break or a control character.")
    return shlex.quote(str(value))


def _directive(option: str) -> str:
    """Returns an #SBATCH line. sbatch has quoting rules of its own, and expands nothing in double quotes."""
    name, equals, value = option.partition("=")
    if _quoted(value) == value or not equals:
        return f"#SBATCH {option}"
    if re.search(r"""["'\\]""", value):
        raise InputError(f"Slurm's {name} can't be {value!r}: it has a quote or a backslash.")
    return f'#SBATCH {name}="{value}"'
