"""`train.py` with a trainer that packs its batch and then only waits: `SECONDS --dotted.key value ...`."""

import re
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import cast

import psutil
import ray

from actors.controller.rank_pool import RankPool
from actors.controller.supervisor import supervise
from actors.controller.trainer_group import TrainerGroup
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

    def __init__(self, pool: RankPool, *_: object) -> None:
        self._plan, self.position = pool.plan, Position()
        self._before: Metrics = {}

    @property
    def step(self) -> int:
        return self.position.step

    def train(self, shards: Sequence[ray.ObjectRef], cursors: Cursors) -> Metrics:
        end, num_packed = time.monotonic() + float(sys.argv[1]), 0
        for shard in ray.get(list(shards)):
            num_packed += sum(len(pack(shard, groups).targets) for each in shard.updates for groups in each.packing)
        used = {key: value - self._before[key] for key, value in self._used().items()}
        time.sleep(max(0, end - time.monotonic()))
        self.position = Position(self.step + 1, cursors)
        return used | {"packed_tokens": num_packed, "session_bytes": self._session().memory_info().rss}

    def measure(self, samples: Sequence[Sample]) -> list[float]:
        self._before = self._before or self._used()
        return [0.0] * len(samples)

    @contextmanager
    def on_disk(self) -> Iterator[Path]:
        yield self._plan.model_folder

    def _nothing(self, *_: object, **__: object) -> None:
        pass

    choose_checkpoint = load = wait = poll = save = save_in_memory = start_standbys = can_grow = export = end = _nothing

    def _session(self) -> psutil.Process:
        found = heartbeat.local_process(self._plan.folder.heartbeat("session"))
        assert found
        return found[0]

    def _used(self) -> Metrics:
        processes = [psutil.Process(), session := self._session(), *session.children(recursive=True)]
        seconds = sum(sum(each.cpu_times()[:2]) for each in processes)
        return {"cpu_seconds": seconds, "peak_bytes": sum(map(peak_bytes, processes))}


if __name__ == "__main__":
    with enter_job(sys.argv[2:]) as plan:
        supervise(plan, train, cast(type[TrainerGroup], SimulatedRanks))
