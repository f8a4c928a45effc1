"""Made `model/`, `train.jsonl` and `run/`: a run of commit 220d296 whose machine died during step 6.

The run has a checkpoint of step 3, has trained steps 4 and 5, and has saved one of the two groups of step 6. It stands
for what users have on their disks, so don't make it again with newer code. From a checkout of 220d296, as root:

    unshare --mount sh -c 'mount -t tmpfs none /srv && .venv/bin/python PATH/TO/make.py'

The run takes place in /srv/task, which the test replaces with its own folder. The logs are left out.
The run records the digests of agent.py and grade.py, so not even a comment in them may change.
"""

import json
import shutil
from contextlib import suppress
from pathlib import Path

import psutil

from tests import tiny
from tests.commands import User, finish, wait_for, write_lines

HERE, TASK = Path(__file__).parent, Path("/srv/task")

TASK.mkdir()
for name in ("agent.py", "grade.py", "settings.yaml"):
    shutil.copy(HERE / name, TASK)
tiny.save_model(TASK / "model", vocab_size=264, hidden_size=16, intermediate_size=16, num_attention_heads=2)
write_lines(TASK / "train.jsonl", [{"prompt": f"Say {n}", "label": n, "hint": "abc"[n % 3]} for n in range(16)])
(TASK / "hold-11").touch()

user = User(TASK)
driver = user.start("tandem", "run", "settings.yaml", output=None)
try:
    wait_for(lambda: driver.poll() is not None or list(TASK.glob("run/rollouts/_groups/step_0000006_*")))
    assert driver.poll() is None
    wait_for((TASK / "run/checkpoints/latest_checkpointed_iteration.txt").exists)
    for process in [psutil.Process(driver.pid), *user.processes()]:
        with suppress(psutil.NoSuchProcess):
            process.kill()
finally:
    user.tandem("down")
    finish(driver)

for file in TASK.glob("run/live/*.json"):
    file.write_text(json.dumps(json.loads(file.read_text()) | {"host": "lost", "machine": "lost"}))
for name in ("model", "run"):
    shutil.copytree(TASK / name, HERE / name, ignore=shutil.ignore_patterns("logs", "report.html"))
shutil.copy(TASK / "train.jsonl", HERE)
