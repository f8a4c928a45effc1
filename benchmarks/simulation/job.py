"""`train.py` with a trainer that packs its batch and then only waits: `SECONDS FAULT_EVERY --dotted.key value ...`.

It takes SECONDS for a batch. With `trainer.overlap`, each part takes its share of that by its number of tokens.
"""

import os
import re
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar, cast

import psutil
import ray

from actors.cluster.remote import POLL_SECONDS, Poll
from actors.controller.rank_pool import RankPool
from actors.controller.supervisor import supervise
from actors.controller.trainer_group import TrainerGroup, TrainerLost
from benchmarks.simulation.faults import RESTART_STEPS, Faults
from benchmarks.simulation.servers import BATCH_TOKENS
from driver.entry import enter_job
from tandem.batch.packing import pack
from tandem.run import heartbeat
from tandem.run.checkpoints import Position
from tandem.run.metrics import Metrics
from tandem.sample import Cursors, Sample
from train import train


def peak_bytes(process: psutil.Process) -> int:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0]) * 1024


class SimulatedRanks:
    """Stands in for TrainerGroup. Its metrics are what session, reward workers and packing have used so far."""

    intact, save_seconds = False, 0.0
    in_memory: ClassVar = Position()
    faults: ClassVar[Faults]

    def __init__(self, pool: RankPool, *_: object) -> None:
        self._plan, self.position = pool.plan, self.in_memory
        self._before: Metrics = {}
        self._num_packed = 0
        self._loaded = time.monotonic() + bool(self.step) * RESTART_STEPS * float(sys.argv[1])

    @property
    def step(self) -> int:
        return self.position.step

    @property
    def is_at_start(self) -> bool:
        return not self.step

    def accumulate(self, shards: Sequence[ray.ObjectRef], poll: Poll = lambda: None) -> None:
        started, own = time.monotonic(), ray.get(list(shards))
        tokens = sum(len(pack(shard, groups).targets) for shard in own for groups in shard.updates[0].packing)
        self._num_packed = self._num_packed * own[0].continues + tokens
        share = tokens / float(os.environ[BATCH_TOKENS]) if self._plan.layout.overlaps else 1
        while (left := started + share * float(sys.argv[1]) - time.monotonic()) > 0:
            time.sleep(min(left, POLL_SECONDS))
            self.poll()
            poll()

    def train(self, shards: Sequence[ray.ObjectRef], cursors: Cursors, poll: Poll) -> Metrics:
        self.accumulate(shards, poll)
        used: Metrics = {}
        if not self.faults.every:  # Or the session may be gone.
            used = {key: value - self._before[key] for key, value in self._used().items()}
        self.position = Position(self.step + 1, cursors)
        return used | {"packed_tokens": self._num_packed}

    def poll(self) -> None:
        if self.faults.trainer_is_dead.is_set():
            self.faults.trainer_is_dead.clear()
            raise TrainerLost("A simulated rank died.")

    def wait(self, *_: object) -> None:
        time.sleep(max(0, self._loaded - time.monotonic()))

    def save_in_memory(self, _: str) -> None:
        SimulatedRanks.in_memory = self.position
        self.faults.on_step(self.step)

    def choose_checkpoint(self, *_: object) -> bool:
        return self.step > 0

    def measure(self, samples: Sequence[Sample], *_: object) -> list[float]:
        self._before = self._before or ({} if self.faults.every else self._used())
        return [0.0] * len(samples)

    @contextmanager
    def on_disk(self) -> Iterator[Path]:
        yield self._plan.model_folder

    def _nothing(self, *_: object, **__: object) -> None:
        pass

    load = save = start_standbys = can_grow = export = end = _nothing

    def _session(self) -> psutil.Process:
        found = heartbeat.local_process(self._plan.folder.heartbeat("session"))
        assert found
        return found[0]

    def _used(self) -> Metrics:
        processes = [psutil.Process(), session := self._session(), *session.children(recursive=True)]
        seconds = sum(sum(each.cpu_times()[:2]) for each in processes)
        return {"cpu_seconds": seconds, "peak_bytes": sum(map(peak_bytes, processes))}


if __name__ == "__main__":
    with enter_job(sys.argv[3:]) as plan:
        SimulatedRanks.faults = Faults(plan, int(sys.argv[2]))
        supervise(plan, train, cast(type[TrainerGroup], SimulatedRanks))
