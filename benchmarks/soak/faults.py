"""Deals out faults to a running run, and repeats its command only where a user would have to."""

import random
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.subject import Subject
from driver.cluster import head

HANG_SECONDS, BURST_SECONDS = 8, 90
VICTIMS = {
    "rank": 8,
    "session": 8,
    "server": 8,
    "agent worker": 12,
    "standby": 3,
    "host memory": 3,
    "job": 0.5,
    "head": 0.15,
}
"""How likely each is."""
MOST_PER_BURST = dict.fromkeys(VICTIMS, 2) | {
    "rank": 6,
    "host memory": 3,
    "standby": 3,
    "agent worker": 1,
    "job": 1,
    "head": 1,
}
"""More deaths without a new step between them would end the run, or fail an episode, as they are meant to."""
GATES_FOLDER = Path(__file__).parents[2] / "tests/end_to_end/faults"
GATES = {"sync": "push", "copy": "copy", "checkpoint": "checkpoint", "update": "optimizer"}
"""The moments at which that folder's sitecustomize.py can hold a run."""


class Fault(NamedTuple):
    victim: str
    how: str
    moment: str


class Injector:
    def __init__(self, run: Subject, gates: Path, seed: int) -> None:
        self._run, self._gates, self._random = run, gates, random.Random(seed)
        self.faults: list[Fault] = []
        self._hit = Counter[str]()
        self._frozen_jobs: list[psutil.Process] = []
        self._may_end = False
        """Whether a fault has hit the job or the head since the command was last started."""
        gates.mkdir()
        (gates / "run-dir").write_text(str(run.folder.path))
        run.settings |= {"env.FAULTS": gates, "env.PYTHONPATH": GATES_FOLDER}
        run.settings |= {"public": "FAULTS", "run.hang_seconds": HANG_SECONDS, "run.max_restarts": 100}

    def burst(self) -> None:
        """Deals out some faults at one moment, more during the recovery, and then waits for a new step."""
        self._hit.clear()
        with self._at(moment := self._random.choice(["any", *GATES])):
            for _ in range(self._random.randint(1, 6)):
                self._strike(moment)
        step, target = self._newest_step(), len(self.faults) + self._random.randint(0, 20)
        deadline = time.monotonic() + BURST_SECONDS
        while len(self.faults) < target and time.monotonic() < deadline and self._newest_step() <= step + 1:
            time.sleep(self._random.uniform(0, 1))
            if not self._run.running:
                self._start_again()
            self._strike("recovery")
        self.wait_for_new_step()
        while self._frozen_jobs:  # It wakes up to find that another job has the run.
            _send([self._frozen_jobs.pop()], signal.SIGCONT)

    def wait_for_new_step(self) -> None:
        beyond = self._newest_step() + 1
        while not self._run.until(lambda status: status.step > beyond):
            self._start_again()

    def _newest_step(self) -> int:
        return status.step if (status := self._run.status) else 0

    def _start_again(self) -> None:
        if not self._may_end:
            raise self._run.failure(f"gave up by itself, after {self.faults[-10:]}")
        self._may_end = False
        self._run.start()

    @contextmanager
    def _at(self, moment: str) -> Iterator[None]:
        if moment not in GATES:
            time.sleep(self._random.uniform(0, 1))
            yield
            return
        (gate := self._gates / GATES[moment]).touch()
        while not self._run.until(lambda _: not gate.exists()):
            self._start_again()
        yield
        gate.with_suffix(".reached").unlink()

    def _strike(self, moment: str) -> None:
        """Draws a fault, and deals it if its victim is there."""
        [victim] = self._random.choices(list(VICTIMS), list(VICTIMS.values()))
        # An episode that pauses for longer than rollout.agent_seconds is left out, so a worker is never paused.
        [how] = self._random.choices(["kill", "freeze", "pause"], [4, victim != "head", 2 * (victim != "agent worker")])
        seconds, processes = self._random.uniform(0.2, 1.5 * HANG_SECONDS), []
        may_be_fatal = how != "pause" or seconds > HANG_SECONDS / 2
        if self._hit[victim] + may_be_fatal > MOST_PER_BURST[victim]:
            return
        with suppress(psutil.Error):
            processes = self._find(victim)
        if not _send(processes, signal.SIGKILL if how == "kill" else signal.SIGSTOP):
            return
        self._hit[victim] += may_be_fatal
        self._may_end |= victim in ("job", "head")
        self.faults.append(Fault(victim, how, moment))
        print(time.strftime("%X"), self._gates.parent.name, *self.faults[-1], processes[0].pid, file=sys.stderr)
        if how == "pause":
            threading.Timer(seconds, _send, [processes, signal.SIGCONT]).start()
        elif (victim, how) == ("job", "freeze"):
            self._frozen_jobs += processes
            time.sleep(1)
            self._run.start()

    def _find(self, victim: str) -> list[psutil.Process]:
        """Returns none if there is no such process just now."""
        if not ((status := self._run.status) and (ours := head.running()) and (leader := ours.process())):
            return []
        everything = [leader, *leader.children(recursive=True)]
        if victim == "head":
            part = self._random.choice(["gcs_server", "raylet", "everything"])
            return everything if part == "everything" else [each for each in leader.children() if each.name() == part]
        if victim == "agent worker":
            forks = [each for each in everything if "actors.agents.fork_server" in each.cmdline()]
            chosen = [each for each in forks if (guard := each.parent()) in forks and guard.parent() in forks]
        elif victim == "host memory":
            chosen = [each for each in everything if each.cmdline()[:1] == ["ray::HostMemory"]]
        else:
            pids: dict[str, Sequence[int | None]] = {"job": [status.job_pid], "session": [status.session_pid]}
            pids |= {"rank": status.trainer_pids, "standby": status.standby_pids}
            pids |= {"server": [server["pid"] for server in status.servers]}
            chosen = [psutil.Process(pid) for pid in pids[victim] if pid]
        chosen = [each for each in chosen if each.status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)]
        return self._random.sample(chosen, min(1, len(chosen)))


def _send(processes: list[psutil.Process], number: int) -> bool:
    """Returns whether any was still there."""
    reached = False
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)
            reached = True
    return reached
