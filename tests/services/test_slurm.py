import os
import shlex
import shutil

import pytest

from tests.commands import ROOT, flags, steps_of
from tests.end_to_end.conftest import make_task

pytestmark = pytest.mark.services


def test_the_driver_trains_as_a_batch_job_and_slurm_sees_its_outcome(user, qwen):
    if os.geteuid() or not shutil.which("sbatch"):
        pytest.skip("needs root and Slurm")
    settings = make_task(user.folder, qwen) | {"run.steps": 2}
    command = shlex.join(["srun", "tandem", "run", *flags(settings)])
    (user.folder / "good.sh").write_text(f"#!/bin/bash\ntrap 'tandem down' EXIT\n{command}\n")
    (user.folder / "bad.sh").write_text(f"#!/bin/bash\n{command} --optimiser.lr 1\n")
    (user.folder / "slurm").mkdir()

    both = 'for job in bad good; do sbatch --quiet --wait --output $job.out $job.sh > /dev/null; echo "$job $?"; done'
    result = user.run("bash", ROOT / "tests/services/one_node_slurm.sh", user.folder / "slurm", "bash", "-c", both)
    outputs = "".join(path.read_text() for path in user.folder.glob("*.out"))
    assert result.stdout.split() == ["bad", "2", "good", "0"], result.stderr + outputs
    assert [line["logprob_gap"] < 1e-4 for line in steps_of(settings["run.dir"])] == [True, True]
