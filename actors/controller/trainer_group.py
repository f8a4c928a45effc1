"""The job's handle on the trainer's ranks. It is also the `TrainerSide` of a run's weight syncs."""

import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from actors.cluster import placement
from actors.cluster.killing import kill_actors
from actors.cluster.remote import Actor, Args, Poll, ProcessDied, R, Ref, TimedOut, are_done, as_argument, wait_all
from actors.controller.rank_pool import RankPool
from actors.servers.weight_sync import ServerGpus
from actors.trainer.rank import DeviceFault, Rank
from actors.trainer.rank_actor import RankActor
from actors.weights.buckets import buckets_of
from actors.weights.transfer.protocol import Checksums, Sharding, SyncInterrupted, UpdateGroup
from tandem.batch.shard import TrainingShard
from tandem.models.adapters.lora import Variant
from tandem.run import checkpoints
from tandem.run.checkpoints import Position
from tandem.run.fence import Fence
from tandem.run.heartbeat import HeartbeatMonitor
from tandem.run.metrics import Metrics
from tandem.sample import Cursors, Sample
from tandem.system.errors import BadBatch, Diverged, InputError, RunError
from tandem.system.messages import say

if TYPE_CHECKING:
    from actors.weights.transfer.sender import Sender

REOPEN_STEPS = 10
"""So often, the actors that hold the in-memory checkpoints are checked, and replaced if they have died."""


class TrainerLost(RunError):
    """A rank died or hung. Unlike an exception in its code, this may not happen again, so the trainer is restarted."""


class TrainerGroup:
    """Loading and saving run in the background. The next call waits for them, and raises their errors."""

    def __init__(self, pool: RankPool, owner: Fence, attempt: int) -> None:
        plan, self._pool, self._started = pool.plan, pool, time.monotonic()
        self._plan, self._owner, self._timeout = plan, owner, plan.config.trainer.timeout_seconds
        self._fence, layout = Fence.take(plan.folder.checkpoints), plan.layout
        files = [plan.folder.heartbeat(f"trainer-{rank}") for rank in range(layout.num_ranks)]
        self._heartbeats = HeartbeatMonitor(files, plan.config.run.hang_seconds)
        placement.show_to_other_nodes(plan.folder.checkpoints)
        started = pool.start_ranks(attempt)
        self._ranks = [rank for rank, _ in started]
        self._senders = [self._ranks[rank] for rank in layout.parallel.one_copy]  # They alone send and export.
        entering = [call for _, call in started]
        self._background: tuple[Sequence[Ref[float | None]], str] = entering, "starting"
        self._copying: Ref[float] | None = None
        self._source: Path | None = None
        self._sending: list[Ref[None]] = []
        self._saved_step, self.position = 0, Position()
        self.dtype = layout.served_dtype
        self.buckets = buckets_of(plan.architecture, self.dtype, layout.bucket_bytes)
        self.intact = False
        """Whether the ranks hold the weights of a whole step, which the disk may lack, and can save them."""
        self.save_seconds = 0.0
        """The longest time that a checkpoint has taken."""

    @property
    def step(self) -> int:
        """How many batches the weights have been trained on."""
        return self.position.step

    @property
    def is_at_start(self) -> bool:
        """Whether this run has trained on nothing yet. A branch starts after its parent's steps."""
        return self.step == self._plan.initial_position.step

    def choose_checkpoint(self, lineage: str, last_step: int, poll: Poll) -> bool:
        """Picks the newest whole state for `load`, and returns whether that is in memory.

        A checkpoint in memory counts only if it is of this `lineage`, and not past the run's recorded `last_step`.
        """
        self.wait(poll)
        importing, files = self._all(Rank.import_trainer), self._pool.memory_files(poll)
        self._wait(importing, "starting", poll)
        first, *others = self._find_in_memory(files, lineage, poll) or [None]
        self._saved_step = checkpoints.latest_step(self._plan.folder.checkpoints) or self._plan.initial_position.step
        if first and all(each == first for each in others) and self._saved_step < first.step <= last_step:
            self.position, self._source = first, None
        else:
            self._source = self._choose_on_disk(poll)
        self._copied_step = self.step
        return self._source is None

    def load(self) -> None:
        with_optimizer = not self.is_at_start or self._plan.config.checkpoint.load_optimizer
        rendezvous = as_argument(self._ranks[0].submit(Rank.host_rendezvous))
        self._background = self._all(Rank.start, rendezvous, self._source, with_optimizer), "loading"
        self.intact = self._source is None

    def sleep(self) -> None:
        """Offloads the trainer from its GPUs until it next trains."""
        self.wait()
        self._wait(self._all(Rank.sleep), "making room for the servers")

    def accumulate(self, shards: Sequence[Ref[TrainingShard]]) -> None:
        """Adds the gradient of a part of the next batch. The weights stay as they are."""
        self.wait()
        self._wait(self._on_shards(Rank.accumulate, shards), f"training step {self.step + 1}")

    def train(self, shards: Sequence[Ref[TrainingShard]], cursors: Cursors, poll: Poll) -> Metrics:
        """Trains one step, on one shard for each replica."""
        self.wait()
        step, self.intact = self.step + 1, False
        try:
            metrics = self._wait(self._on_shards(Rank.train, shards), f"training step {step}", poll)[0]
        except BadBatch as error:
            self.intact = error.untouched
            raise
        self.position, self.intact = Position(step, cursors), True
        copying, self._copying = self._copying, None
        return metrics | ({"copy_seconds": self._wait([copying], "copying its state")[0]} if copying else {})

    def skip(self, cursors: Cursors) -> None:
        """Moves past a batch without training on it."""
        self.wait()
        self.position, self.intact = Position(self.step + 1, cursors), True

    def measure(self, samples: Sequence[Sample], variant: Variant = "on") -> list[float]:
        """Returns the log-prob gap of each sample."""
        self.wait()
        return self._wait(self._all(Rank.measure, samples, variant), "computing log-probs")[0]

    def log_ratios(self, samples: Sequence[Sample]) -> list[float]:
        self.wait()
        return self._wait(self._all(Rank.log_ratios, samples), "computing log-probs")[0]

    def serialize_adapter(self, variant: Variant) -> str:
        self.wait()
        return self._wait([rank.submit(Rank.serialize_adapter, variant) for rank in self._senders], "sending weights")[
            0
        ]

    def check_weights(self) -> None:
        """Raises if the weights have diverged, so that they never replace a good checkpoint."""
        self.wait()
        if not self._wait(self._all(Rank.has_diverged), "checking the weights")[0]:
            return
        self._wait(self._all(Rank.finish_saving, True), f"saving step {self._saved_step}")
        self.intact, start = False, f"the checkpoint of step {self._saved_step}" if self._saved_step else "the start"
        raise Diverged(
            f"The weights have diverged by step {self.step}, and were not saved. The likely cause is optimizer.lr, "
            f"which is {self._plan.config.optimizer.lr:g}; `grad_norm` shows where it began. With a lower one and "
            f"--resume, the run goes on from {start}."
        )

    def save_in_memory(self, lineage: str) -> None:
        """Has the ranks copy their state while the next batch is generated."""
        if self._plan.layout.checkpoints_in_memory and self._copied_step != self.step:
            if self.step % REOPEN_STEPS == 0:
                self._find_in_memory(self._pool.memory_files(self.poll), lineage)
            self.wait()  # Last, since `poll` starts calls in the background too.
            calls = self._all(Rank.save_in_memory, self.position, lineage)
            self._background, self._copying, self._copied_step = (calls, "copying its state"), calls[0], self.step

    def start_standbys(self) -> None:
        """Short runs never pay for them, and their imports don't compete with a restart."""
        seconds = self._plan.config.trainer.standby_seconds
        if seconds is not None and time.monotonic() - self._started >= seconds:
            self._pool.start_standbys()

    def can_grow(self) -> bool:
        return self._pool.can_grow()

    def discard_after(self, step: int) -> None:
        """Gives up the ranks' weights, and sets aside the checkpoints of later steps, unless no other is left."""
        self.wait()
        self.intact, saved = False, checkpoints.saved_steps(self._plan.folder.checkpoints)
        if saved and saved[0] > step and len(saved) == self._plan.config.checkpoint.keep:
            raise Diverged(f"The weights went wrong after step {step}, and checkpoint.keep has left none from before.")
        for later in (each for each in saved if each > step):
            checkpoints.set_aside(self._fence, later)

    def save(self, *, wait: bool = False) -> None:
        """Saves a checkpoint. Without `wait`, the ranks copy their state during generation, and a thread writes it."""
        self.wait()
        what = f"saving step {self.step}"
        if self.step != self._saved_step and not self._plan.config.run.preview:
            self.check_weights()
            calls = self._all(Rank.save, self._fence, self.position, wait)
            if self._plan.config.checkpoint.hub_repo:
                calls += self._export(self._plan.folder.upload(self.step))
            if target := self._plan.config.checkpoint.export_of(self.step):
                calls += [rank.submit(Rank.export_elsewhere, self._owner, target) for rank in self._senders]
            self._background, self._saved_step = (calls, what), self.step
        if wait:
            self.wait()
            self._wait(self._all(Rank.finish_saving, True), what)

    def export(self) -> None:
        self.save(wait=True)
        if self._plan.config.lora.adapter:
            self._wait([rank.submit(Rank.export_adapter, self._owner) for rank in self._senders], "writing the adapter")
        self._wait(self._export(self._plan.folder.hf), "writing the final model")

    def open_group(self, size: int) -> UpdateGroup:
        self.wait()
        return self._wait([self._ranks[0].submit(Rank.open_group, size)], "opening the weight update group")[0]

    def begin(self, collective: Callable[["Sender"], None]) -> Callable[[], object]:
        def finish() -> None:
            calls, self._sending = self._sending, []
            self._wait(calls, "sending weights", seconds=self._plan.config.run.hang_seconds + 30)

        self._sending = self._send(self._senders, collective)
        return finish

    def stage(self, bucket: int, gpus: ServerGpus) -> Callable[[], list[list[str]]]:
        """Has the rank on each server GPU fill a bucket. The function that is returned waits for the handles."""
        size, calls = len(self._ranks), []
        for number, rank in enumerate(self._ranks):
            devices = [device for server in gpus for slot, device in server if slot % size == number]
            calls += self._send([rank], lambda sender: sender.stage(bucket, devices))  # noqa: B023 (pickled at once)

        def handles() -> list[list[str]]:
            given = [iter(each) for each in self._wait(calls, "sending weights")]
            return [[next(given[slot % size]) for slot, _ in server] for server in gpus]

        return handles

    def delta(self, bucket: int, with_whole: bool) -> Callable[[], tuple[str, str]]:
        calls = self._send(self._senders, lambda sender: sender.delta(bucket, with_whole=with_whole))
        return lambda: self._wait(calls, "sending weights")[0]

    def unstage(self) -> None:
        self._wait(self._send(self._ranks, lambda sender: sender.unstage()), "sending weights")

    @contextmanager
    def on_disk(self) -> Iterator[Path]:
        """Writes the model to a folder that exists for as long as the block runs."""
        folder, origin = self._fence.drafts / "sync", self._plan.model_folder
        try:
            calls = self._send(self._senders, lambda sender: sender.write(folder, origin, sender.buckets))
            self._wait(calls, "writing weights")
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def checksums(self, shardings: set[Sharding]) -> dict[Sharding, Checksums]:
        calls = self._send(self._senders, lambda sender: sender.checksums(shardings))
        return self._wait(calls, "checking the servers' weights")[0]

    def poll(self) -> None:
        """Publishes a written checkpoint and notices a lost rank. The job calls it while it waits for the session."""
        if self._sending and are_done(self._sending):
            with suppress(SyncInterrupted):  # The sync raises it, once the servers' side is over.
                self._wait(self._sending, "sending weights")
        if not self._sending and are_done(self._background[0]):
            self.wait()
            self._background = self._all(Rank.finish_saving, False), "waiting for the servers"
        self._check_heartbeats("waiting for the servers")

    def wait(self, poll: Poll | None = None) -> None:
        """Waits for the calls that run in the background."""
        calls, what = self._background
        for seconds in filter(None, self._wait(calls, what, poll)):
            self.save_seconds = max(self.save_seconds, seconds)
        self._background = [], ""

    def end(self) -> None:
        kill_actors(*self._ranks)
        self._fence.release()

    def _all(self, method: Callable[[Rank, *Args], R], *arguments: *Args) -> list[Ref[R]]:
        return [rank.submit(method, *arguments) for rank in self._ranks]

    def _on_shards(
        self, method: Callable[[Rank, TrainingShard, int], R], shards: Sequence[Ref[TrainingShard]]
    ) -> list[Ref[R]]:
        own = (as_argument(shards[self._plan.layout.parallel.replica_of(n)]) for n in range(len(self._ranks)))
        return [rank.submit(method, shard, self.step + 1) for rank, shard in zip(self._ranks, own, strict=True)]

    def _export(self, target: Path) -> list[Ref[None]]:
        return [rank.submit(Rank.export, self._owner, target) for rank in self._senders]

    def _send(self, ranks: list[Actor[RankActor]], step: Callable[["Sender"], R]) -> list[Ref[R]]:
        """Runs `step` on these ranks' Senders. It is pickled, so it must not refer to `self`."""
        self.wait()
        return [rank.submit(Rank.send, step) for rank in ranks]

    def _find_in_memory(self, files: list[Path], lineage: str, poll: Poll | None = None) -> list[Position | None]:
        calls = [
            rank.submit(Rank.find_in_memory, file, lineage) for rank, file in zip(self._ranks, files, strict=False)
        ]
        return self._wait(calls, "looking for a checkpoint in memory", poll)

    def _choose_on_disk(self, poll: Poll) -> Path:
        """Picks the newest undamaged checkpoint, or else the run's initial one."""
        folder = self._plan.folder.checkpoints
        while step := checkpoints.latest_step(folder):
            if not (damage := self._find_damage(path := checkpoints.path_of(folder, step), poll)):
                self.position, self._saved_step = checkpoints.position_of(path), step
                return path
            aside = checkpoints.set_aside(self._fence, step)
            say(f"WARNING: {path} is damaged: {damage}. It is now {aside.name}. Going back to the one before.")
        source, self.position = self._plan.initial_checkpoint, self._plan.initial_position
        self._saved_step = self.step
        if source is None:
            raise RunError(f"No checkpoint in {folder} is whole. The same command trains the run from its start.")
        if (source / checkpoints.MANIFEST).exists() and (damage := self._find_damage(source, poll)):
            raise InputError(f"checkpoint.load: {source} is damaged: {damage}.")
        return source

    def _find_damage(self, path: Path, poll: Poll) -> str | None:
        return next(filter(None, self._wait(self._all(Rank.find_damage, path), f"checking {path.name}", poll)), None)

    def _wait(self, calls: Sequence[Ref[R]], what: str, poll: Poll | None = None, seconds: float = 0) -> list[R]:
        def check() -> None:
            self._check_heartbeats(what)
            if poll:
                poll()

        try:
            return wait_all(calls, what, seconds or self._timeout, check)
        except SyncInterrupted:
            raise
        except RunError as error:
            self.intact = False
            if isinstance(error, TrainerLost | BadBatch):
                raise
            self._check_for_dead_rank(what)  # Its death makes the others' collectives raise, which may come first.
            if isinstance(error, ProcessDied | TimedOut | DeviceFault):
                raise TrainerLost(f"The trainer was lost. {error}") from None
            raise

    def _check_heartbeats(self, what: str) -> None:
        if self._pool.has_lost_a_node():
            self.intact = False
            raise TrainerLost(f"One of the trainer's nodes was lost while {what}.")
        if silent := self._heartbeats.silent():
            self.intact = False
            raise TrainerLost(
                f"Rank {silent.stem.removeprefix('trainer-')} gave no sign of life for "
                f"{self._plan.config.run.hang_seconds:g} seconds (run.hang_seconds) while {what}."
            )

    def _check_for_dead_rank(self, what: str) -> None:
        pings = [rank.handle.__ray_ready__.remote() for rank in self._ranks]
        are_done(pings, seconds=3)  # A rank that is stuck in a collective never answers.
        for rank, ping in enumerate(pings):
            try:
                wait_all([ping] if are_done([ping]) else [], what, self._timeout, who=f"Rank {rank}")
            except ProcessDied as error:
                raise TrainerLost(f"{error} Its log is {self._plan.folder.logs / f'trainer-{rank}.log'}.") from None
