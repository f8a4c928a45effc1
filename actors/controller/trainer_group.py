"""The job's handle on the trainer's ranks."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ray

from actors.cluster import placement
from actors.cluster.gpu_assignment import seat_ranks
from actors.cluster.placement import ActorNames, Reservation
from actors.cluster.waiting import Died, Late, Meanwhile, are_done, results
from actors.trainer.rank_actor import DeviceFault, RankActor
from actors.weights.transfer.link import Checksums, Link, Sharding
from tandem.plan import Plan
from tandem.run import checkpoints
from tandem.run.checkpoints import Position
from tandem.run.fence import Fence
from tandem.run.heartbeat import HeartbeatMonitor
from tandem.run.metrics import Metrics
from tandem.sample import Sample
from tandem.system.errors import BadBatch, Diverged, InputError, RunError
from tandem.system.messages import say


class TrainerLost(RunError):
    """A rank died or hung. Unlike an exception in its code, that may not happen again."""


class TrainerGroup:
    """Loading and saving go on in the background. The next call waits for them, and raises their errors."""

    def __init__(self, plan: Plan, room: Reservation, owner: Fence, attempt: int) -> None:
        self._plan, self._owner, self._timeout = plan, owner, plan.config.trainer.timeout_seconds
        self._fence = Fence.take(plan.folder.checkpoints)
        numbers = range(plan.layout.num_ranks)
        self._watch = HeartbeatMonitor(
            [plan.folder.heartbeat(f"trainer-{rank}") for rank in numbers], plan.config.run.hang_seconds
        )
        actor, name, seats = ray.remote(RankActor), ActorNames.of(plan).ranks, seat_ranks(room.slots, plan.layout)
        placement.end_actors(name)  # A deposed job's may still be there, and keep their names while it is frozen.
        placement.show_to_other_nodes(plan.folder.checkpoints)
        self._ranks = [
            actor.options(name=f"{name}{attempt}-{rank}", **placement.options(plan, room, seat)).remote(
                plan, rank, attempt
            )
            for rank, seat in enumerate(seats)
        ]
        self._first = self._ranks[0]
        self._replica = [self._ranks[rank] for rank in plan.layout.parallel.one_copy]  # They alone send and export.
        entering = [rank.enter.remote(seat) for rank, seat in zip(self._ranks, seats, strict=True)]
        self._background: tuple[list[ray.ObjectRef], str] = entering, "starting"
        self._sending: list[ray.ObjectRef] = []
        self._saved_step = 0
        self.position = Position()
        self.intact = False
        """The ranks have trained, hold the weights of a whole step, and can save them."""
        self.save_seconds = 0.0
        """The longest that a checkpoint has taken."""

    @property
    def step(self) -> int:
        """How many batches the weights have been trained on."""
        return self.position.step

    def choose_checkpoint(self, meanwhile: Meanwhile) -> None:
        """The newest that is whole."""
        self.settle(meanwhile)
        folder, own = self._plan.folder.checkpoints, None
        while not own and (step := checkpoints.latest_step(folder)):
            if damage := self._damage(path := checkpoints.path_of(folder, step), meanwhile):
                aside = checkpoints.set_aside(self._fence, step)
                say(f"WARNING: {path} is damaged: {damage}. It is now {aside.name}. Going back to the one before.")
            else:
                own, self.position, self._saved_step = path, checkpoints.position_of(path), step
        source = own or self._plan.initial_checkpoint
        if source is None:
            raise RunError(f"No checkpoint in {folder} is whole. The same command trains the run from its start.")
        if not own and (source / checkpoints.MANIFEST).exists() and (damage := self._damage(source, meanwhile)):
            raise InputError(f"checkpoint.load: {source} is damaged: {damage}.")
        self._origin = self._first.host.remote(), source, bool(own) or self._plan.config.checkpoint.load_optimizer

    def load(self) -> None:
        self._background = self._all("start", *self._origin), "loading"

    def sleep(self) -> None:
        """Until it next trains."""
        self.settle()
        self._wait(self._all("sleep"), "making room for the servers")

    def train(self, shares: Sequence[ray.ObjectRef], next_group: int) -> Metrics:
        """One for each replica."""
        self.settle()
        step, self.intact = self.step + 1, False
        replicas = map(self._plan.layout.parallel.replica_of, range(len(self._ranks)))
        calls = [rank.train.remote(shares[replica], step) for rank, replica in zip(self._ranks, replicas, strict=True)]
        try:
            metrics = self._wait(calls, f"training step {step}")[0]
        except BadBatch as error:
            self.intact = error.untouched
            raise
        self.position, self.intact = Position(step, next_group), True
        return metrics

    def measure(self, samples: Sequence[Sample]) -> list[float]:
        """The log-prob gap of each sample."""
        self.settle()
        return self._wait(self._all("measure", samples), "computing log-probs")[0]

    def check_weights(self) -> None:
        """Ruined ones are never saved, so they take the place of no good checkpoint."""
        self.settle()
        if not self._wait(self._all("has_diverged"), "checking the weights")[0]:
            return
        self._wait(self._all("finish_saving", True), f"saving step {self._saved_step}")
        self.intact, start = False, f"the checkpoint of step {self._saved_step}" if self._saved_step else "the start"
        raise Diverged(
            f"The weights have diverged by step {self.step}, and were not saved. The likely cause is optimizer.lr, "
            f"which is {self._plan.config.optimizer.lr:g}; `grad_norm` shows where it began. With a lower one and "
            f"--resume, the run goes on from {start}."
        )

    def save(self, *, wait: bool = False) -> None:
        """Unless told to wait, the ranks copy their state while the servers generate, and write it in a thread."""
        self.settle()
        what = f"saving step {self.step}"
        if self.step != self._saved_step:
            self.check_weights()
            calls = self._all("save", self._fence, self.position, wait)
            if self._plan.config.checkpoint.hub_repo:
                calls += self._export(self._plan.folder.upload(self.step))
            if target := self._plan.config.checkpoint.export_of(self.step):
                calls += [rank.export_elsewhere.remote(self._owner, target) for rank in self._replica]
            self._background, self._saved_step = (calls, what), self.step
        if wait:
            self.settle()
            self._wait(self._all("finish_saving", True), what)

    def export(self) -> None:
        self.save(wait=True)
        self._wait(self._export(self._plan.folder.hf), "writing the final model")

    def open_link(self, size: int) -> Link:
        self.settle()
        return self._wait([self._first.open_link.remote(size)], "opening the weights' link")[0]

    def begin_on_link(self, method: str) -> None:
        self._sending = self._send(method)

    def finish_on_link(self) -> str | None:
        """For when the servers' side is over. Returns what went wrong."""
        calls, self._sending = self._sending, []
        return self._wait(calls, "sending weights", seconds=self._plan.config.run.hang_seconds + 30)[0]

    def stage(self, bucket: int, takers: list[list[tuple[int, int]]]) -> Callable[[], list[list[str]]]:
        """For each server's ranks, a slot and their number for its GPU. The result waits for their handles."""
        self.settle()
        size = len(self._ranks)
        devices = [[device for own in takers for slot, device in own if slot % size == rank] for rank in range(size)]
        calls = [rank.send.remote("stage", bucket, own) for rank, own in zip(self._ranks, devices, strict=True)]

        def handles() -> list[list[str]]:
            given = list(map(iter, self._wait(calls, "sending weights")))
            return [[next(given[slot % size]) for slot, _ in own] for own in takers]

        return handles

    def unstage(self) -> None:
        self._wait(self._all("send", "unstage"), "sending weights")

    @contextmanager
    def on_disk(self) -> Iterator[Path]:
        """The model, for as long as the block runs."""
        folder = self._fence.drafts / "sync"
        try:
            self._wait(self._send("write_for_servers", folder, self._plan.model_folder), "writing weights")
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def checksums(self, shardings: set[Sharding]) -> dict[Sharding, Checksums]:
        return self._wait(self._send("checksums", shardings), "checking the servers' weights")[0]

    def tend(self) -> None:
        """For while the job waits for something else: publishes a written checkpoint, and notices a lost rank."""
        if self._sending and are_done(self._sending):
            self._wait(self._sending, "sending weights")
        if not self._sending and are_done(self._background[0]):
            self.settle()
            self._background = self._all("finish_saving", False), "waiting for the servers"
        self._check_pulses("waiting for the servers")

    def settle(self, meanwhile: Meanwhile | None = None) -> None:
        calls, what = self._background
        for seconds in filter(None, self._wait(calls, what, meanwhile)):
            self.save_seconds = max(self.save_seconds, seconds)
        self._background = [], ""

    def end(self) -> None:
        for rank in self._ranks:
            ray.kill(rank)
        self._fence.release()

    def _all(self, method: str, *arguments: object) -> list[ray.ObjectRef]:
        return [getattr(rank, method).remote(*arguments) for rank in self._ranks]

    def _export(self, target: Path) -> list[ray.ObjectRef]:
        return [rank.export.remote(self._owner, target) for rank in self._replica]

    def _send(self, method: str, *arguments: object) -> list[ray.ObjectRef]:
        self.settle()
        return [rank.send.remote(method, *arguments) for rank in self._replica]

    def _damage(self, path: Path, meanwhile: Meanwhile) -> str | None:
        return next(filter(None, self._wait(self._all("damage", path), f"checking {path.name}", meanwhile)), None)

    def _wait(
        self, calls: list[ray.ObjectRef], what: str, meanwhile: Meanwhile | None = None, seconds: float | None = None
    ) -> list[Any]:
        def look() -> None:
            self._check_pulses(what)
            if meanwhile:
                meanwhile()

        try:
            return results(calls, what, seconds or self._timeout, look)
        except RunError as error:
            self.intact = False
            if isinstance(error, TrainerLost | BadBatch):
                raise
            # When a rank dies, the others' collectives raise, and their error may come first.
            if dead := self._find_dead(what):
                raise TrainerLost(dead) from None
            if isinstance(error, Died | Late | DeviceFault):
                raise TrainerLost(f"The trainer was lost. {error}") from None
            raise

    def _check_pulses(self, what: str) -> None:
        if silent := self._watch.silent():
            self.intact = False
            raise TrainerLost(
                f"Rank {silent.stem.removeprefix('trainer-')} gave no sign of life for "
                f"{self._plan.config.run.hang_seconds:g} seconds (run.hang_seconds) while {what}."
            )

    def _find_dead(self, what: str) -> str | None:
        pings = self._all("__ray_ready__")
        are_done(pings, seconds=3)  # A rank that is stuck in a collective never answers.
        for rank, ping in enumerate(pings):
            try:
                results([ping] if are_done([ping]) else [], what, self._timeout)
            except Died as error:
                log = self._plan.folder.logs / f"trainer-{rank}.log"
                return f"{str(error).replace('A process', f'Rank {rank}', 1)} Its log is {log}."
        return None
