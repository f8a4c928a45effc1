"""One soak: a run under faults, and the checks that it ends as an unbroken run does and leaves no process."""

import ctypes
import json
import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks import tiny_task
from benchmarks.soak.faults import Fault, Injector
from benchmarks.subject import Subject, scratch_home
from driver.cluster import head
from tandem.guard import SET_CHILD_SUBREAPER
from tandem.run import metrics
from tandem.run.journal import read_batch
from tandem.sample import step_of

STALENESS = 2
OF_A_RUN = re.compile(r"-m actors\.|from tandem\.|^ray::(?!IDLE|\w+Agent)")
SCENARIOS: dict[str, dict[str, object]] = {
    "plain": {"trainer.standby_seconds": 5},
    "dp2": {"trainer.dp": 2},
    "lora": {"lora.rank": 4, "trainer.standby_seconds": 5},
    "agent": {
        "rollout.agent": f"{tiny_task.__file__}:three_turns",
        "rollout.max_tokens": 200,
        "rollout.agent_seconds": 20,
    },
    "stale": {"rollout.max_staleness": STALENESS, "run.deterministic": False},
}


def soak(scenario: str, num_faults: int, seed: int) -> list[Fault]:
    with scratch_home() as scratch:
        settings = tiny_task.prepare(scratch) | SCENARIOS[scenario] | {"run.steps": 1_000_000, "checkpoint.every": 5}
        run = Subject(scratch / "broken", settings)
        injector = Injector(run, scratch / "gates", seed)
        run.start()
        _adopt_orphans(but=lambda: run.pid)
        injector.wait_for_new_step()
        while len(injector.faults) < num_faults:
            injector.burst()
        subprocess.run([sys.executable, "-m", "driver", "stop", run.folder.path, "--wait-minutes=5"], check=True)
        run.wait()
        run.settings["run.steps"] = steps = metrics.read(run.folder.metrics)[-1]["step"] + 3
        run.finish()
        _require_gone(OF_A_RUN.search)
        _check_prompts(run, scratch / "gates/trained.log", steps, STALENESS * (scenario == "stale"))
        if scenario != "stale":
            _check_bits(run, Subject(scratch / "unbroken", settings | {"run.steps": steps}))
        head.down()
        _require_gone(lambda command: "resource_tracker" not in command)
    print(f"{scenario}, seed {seed}: {len(injector.faults)} faults in {steps} steps.", flush=True)
    return injector.faults


def _check_prompts(run: Subject, trained: Path, steps: int, staleness: int) -> None:
    """Each step, however often it was begun, must have had the next prompts, from weights that were new enough."""
    seen = {step: set[int]() for step in range(1, steps + 1)}
    for step, *rows in (map(int, line.split()) for line in trained.read_text().splitlines()):
        seen[step].update(rows)
    for step, found in seen.items():
        if found != set(range((step - 1) * tiny_task.PROMPTS_PER_STEP, step * tiny_task.PROMPTS_PER_STEP)):
            sys.exit(f"Step {step} was trained on the rows {sorted(found)}.")
        ages = {step - 1 - step_of(name) for each in read_batch(run.folder.rollouts, step) for _, name in each.versions}
        if not ages <= set(range(staleness + 1)):
            sys.exit(f"Step {step} has tokens that are {sorted(ages)} steps old.")


def _check_bits(broken: Subject, unbroken: Subject) -> None:
    unbroken.finish()
    if not all(line["grad_norm"] > 0 for line in metrics.read(unbroken.folder.metrics)[::10]):
        sys.exit("Steps without a gradient prove nothing.")
    if len({(run.folder.hf / "model.safetensors").read_bytes() for run in (broken, unbroken)}) > 1:
        sys.exit("The final weights DIFFER from the unbroken run's.")


def _adopt_orphans(but: Callable[[], int]) -> None:
    """Keeps every process that a run starts among our descendants, and reaps those that exit, as init would."""

    def reap() -> None:
        while True:
            time.sleep(0.5)
            for child in psutil.Process().children():
                with suppress(psutil.Error, ChildProcessError):
                    if child.pid != but() and child.status() == psutil.STATUS_ZOMBIE:
                        os.waitpid(child.pid, os.WNOHANG)

    ctypes.CDLL(None).prctl(SET_CHILD_SUBREAPER, 1)
    threading.Thread(target=reap, daemon=True).start()


def _require_gone(is_meant: Callable[[str], object]) -> None:
    for _ in range(60):
        left = {}
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                if (command := " ".join(process.cmdline()).strip()) and is_meant(command):
                    left[process.pid] = command
        if not left:
            return
        time.sleep(1)
    sys.exit(f"These processes are left: {json.dumps(left, indent=1)}")
