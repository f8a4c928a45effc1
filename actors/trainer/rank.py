"""One rank of a run's trainer: builds a Trainer from the plan, saves, exports and sends it, and explains its errors.

The job imports this module too, and a rank sets its environment after importing it, so torch is imported in methods.
"""

import faulthandler
import hashlib
import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from actors.compute.quick_imports import quick_imports
from actors.weights.transfer.protocol import UpdateGroup
from tandem.algorithms.presets import Algorithm
from tandem.batch.shard import TrainingShard
from tandem.models.adapters.lora import Variant
from tandem.models.adapters.peft_folder import peft_config, read_adapter
from tandem.plan import Plan
from tandem.run import checkpoints, heartbeat
from tandem.run.checkpoints import Position
from tandem.run.fence import Fence
from tandem.run.metrics import Metrics
from tandem.sample import Sample
from tandem.system import storage
from tandem.system.code_digest import code_digest
from tandem.system.environment import LOOPBACK
from tandem.system.errors import RunError
from tandem.system.processes import wait_for_exit
from tandem.system.publish import check_vacant

if TYPE_CHECKING:
    from actors.trainer.memory_checkpoint import MemoryCheckpoint
    from actors.weights.transfer.sender import Sender

R = TypeVar("R")
EXIT_SECONDS = 120


class DeviceFault(RunError):
    """An error of a GPU or of the network between the ranks."""


class Rank:
    def __init__(self, plan: Plan, rank: int) -> None:
        self.plan, self.rank, self.address = plan, rank, LOOPBACK
        self._timeout = timedelta(seconds=plan.config.trainer.timeout_seconds)
        self._memory: MemoryCheckpoint | None = None
        self._code, self._early_seconds = "", 0.0

    def import_trainer(self) -> None:
        """Imports all that a trainer needs, which takes most of the time of a start."""
        self._code = self._code or code_digest("trainer")
        with quick_imports(on_cpu=self.plan.layout.device == "cpu"):
            for name in ("trainer.trainer", "trainer.patches.setup", "weights.transfer.sender"):
                import_module(f"actors.{name}")
            if self.plan.architecture.is_generic:
                import_module("actors.trainer.model.generic")

    def take_over(self, attempt: int, num_gpus: int) -> None:
        """Waits until the ranks of earlier attempts have left this machine's GPUs, and starts the heartbeat."""
        plan, self._attempt = self.plan, attempt
        found = filter(None, map(heartbeat.local_process, plan.folder.live.glob("trainer-*")))
        earlier = [process for process, facts in found if facts["attempt"] < self._attempt]
        if left := wait_for_exit(earlier, EXIT_SECONDS):
            raise RunError(f"The last trainer's process {left.pop().pid} is still there after {EXIT_SECONDS} seconds.")
        facts = {"attempt": self._attempt, "gpus": 0 if plan.layout.colocated else num_gpus}
        heartbeat.Heartbeat(plan.folder.heartbeat(f"trainer-{self.rank}"), lambda: facts)

    def find_damage(self, path: Path) -> str | None:
        """Verifies this rank's part of a checkpoint's files, and describes the first damaged one."""
        return checkpoints.damage(path, slice(self.rank, None, self.plan.layout.num_ranks))

    def find_in_memory(self, file: Path, lineage: str) -> Position | None:
        """Opens the rank's in-memory checkpoint. Returns its position, if this trainer can go on from it."""
        from actors.trainer.memory_checkpoint import MemoryCheckpoint

        plan, layout = self.plan, self.plan.layout
        origin = self._code, plan.learning, layout.parallel, layout.dtype, plan.config.trainer.transformer_engine
        key = hashlib.sha256(json.dumps(origin, default=repr, sort_keys=True).encode()).hexdigest()
        try:
            if not self._memory or self._memory.path != file:
                self._memory = MemoryCheckpoint(file, key)
        except OSError as error:
            print(f"This rank keeps no checkpoint in memory: {error}", flush=True)
            return None
        return self._memory.position(lineage)

    def host_rendezvous(self) -> tuple[str, int]:
        """Opens the store at which the ranks meet. Called on rank 0, before `start`."""
        from actors.cluster.rendezvous import host_store

        self._store = host_store(self.address, self.plan.layout.num_ranks, self._timeout)
        return self.address, self._store.port

    def start(self, rendezvous: tuple[str, int], source: Path | None, with_optimizer: bool) -> float:
        """Builds the trainer, and loads `source` or else the in-memory checkpoint.

        Returns a first estimate of the seconds that a save takes.
        """
        import torch.distributed as dist

        from actors.cluster.rendezvous import join_store
        from actors.compute import device
        from actors.trainer.checkpoint import Saving
        from actors.trainer.model.specs import suits_transformer_engine
        from actors.trainer.patches.setup import start_megatron
        from actors.trainer.trainer import StepSettings, Trainer
        from actors.weights.transfer.quantize import gather_as_fp8
        from actors.weights.transfer.sender import Sender

        plan, config, layout = self.plan, self.plan.config, self.plan.layout
        self._saving: tuple[Saving, Fence, Position] | None = None
        settings = StepSettings(
            Algorithm.of(config.algorithm, config.rollout.max_tokens, plan.user_code),
            1 if config.algorithm.supervised else config.rollout.temperature,
            layout.token_budget,
            config.trainer.skip_zero_advantage,
            config.run.steps,
            config.frozen_roles,
            lora := config.lora.adapter,
            config.critic,
            config.run.seed,
            plan.images(),
            config.trainer.train_vision,
        )
        with self._phase("loading the model", f"Divide it further than {layout.parallel.flags()}."):
            # TransformerEngine fuses each norm into a linear layer, where an adapter can't get at its result.
            fused = config.trainer.transformer_engine and not lora and suits_transformer_engine(plan.architecture)
            compute = device.choose(layout.device, layout.dtype, transformer_engine=fused)
            size, timeout = layout.num_ranks, self._timeout
            store = join_store(*rendezvous, size, timeout)
            dist.init_process_group(compute.backend, store=store, rank=self.rank, world_size=size, timeout=timeout)
            start_megatron(compute, layout.parallel)
            self._trainer = Trainer(
                plan.architecture, compute, layout.parallel, config.optimizer, settings, self._expect_progress
            )
            started = time.monotonic()
            optimizer = "with its" if self._load(source, with_optimizer) else "with a fresh"
        loaded = f"Loaded {source or 'the checkpoint in memory'} {optimizer} optimizer"
        print(f"{loaded}: {compute}. {self._trainer.policy.description}", flush=True)
        self._compute, rest = compute, (layout.bucket_bytes, self.rank == 0)
        gather = partial(self._trainer.gather, merged=not layout.sends_adapter)
        served = partial(gather_as_fp8, gather) if layout.serves_fp8 else gather
        self._sender = Sender(plan.architecture, served, compute.device, layout.served_dtype, *rest)
        self._exporter = Sender(plan.architecture, self._trainer.gather, compute.device, layout.dtype, *rest)
        return 3 * (time.monotonic() - started)

    def accumulate(self, shard: TrainingShard, step: int) -> None:
        with self._training(step):
            started = time.monotonic()
            self._trainer.accumulate(shard)
            self._early_seconds = self._early_seconds * shard.continues + time.monotonic() - started

    def train(self, shard: TrainingShard, step: int) -> Metrics:
        plan = self.plan
        # The gap is checked only on-policy: older weights, or an earlier attempt's layout or code, rightly differ.
        on_policy = shard.versions == {f"{self._attempt}.{step - 1}"}
        with self._training(step), self._profiling(step):
            started = time.monotonic()
            metrics = self._trainer.train(shard, step, plan.max_logprob_gap if on_policy else None)
            seconds = time.monotonic() - started + (early := self._early_seconds * shard.continues)
        self.finish_saving(wait=False)
        mfu = metrics["flops"] / (seconds * plan.layout.num_ranks * self._compute.peak_flops)
        return metrics | {"update_seconds": seconds, "mfu": mfu} | ({"overlap_seconds": early} if early else {})

    def save_in_memory(self, position: Position, lineage: str) -> float:
        """Returns the seconds that it took. It never passes a checkpoint that a kill could still keep from the disk."""
        self.finish_saving(wait=False)
        started = time.monotonic()
        if self._memory and not self._saving:
            with self._phase("copying its state to host memory", "Give --checkpoint.in_memory false."):
                self._memory.save(self._trainer.trained.values(), position, lineage)
        return time.monotonic() - started

    def measure(self, samples: Sequence[Sample], variant: Variant) -> list[float]:
        with self._phase("computing log-probs", "Lower trainer.token_budget or data.max_tokens."):
            return self._trainer.measure(samples, variant)

    def log_ratios(self, samples: Sequence[Sample]) -> list[float]:
        with self._phase("computing log-probs", "Lower trainer.token_budget or data.max_tokens."):
            return self._trainer.log_ratios(samples)

    def serialize_adapter(self, variant: Variant) -> str:
        """Only rank 0 returns it, but all ranks of one model copy must call this."""
        from actors.weights.adapter import serialize

        with self._phase("sending the adapter", "Lower lora.rank."):
            tensors = self._trainer.adapter_tensors(variant)
            return "" if self.rank else serialize(tensors)

    def has_diverged(self) -> bool:
        with self._phase("checking the weights", "Lower trainer.token_budget."):
            return self._trainer.has_diverged()

    def save(self, fence: Fence, position: Position, wait: bool) -> float | None:
        self.finish_saving(wait=True)
        fence.check()
        draft = checkpoints.path_of(fence.drafts, position.step)
        with self._phase(f"saving step {position.step}", "The node needs room for a copy of weights and optimizer."):
            self._saving = self._trainer.begin_save(draft, copy=not wait), fence, position
        return self.finish_saving(wait)

    def finish_saving(self, wait: bool) -> float | None:
        """Publishes the checkpoint if every rank has written its part. Returns the seconds that it took."""
        if not self._saving or not (wait or self._saving[0].written()):
            return None
        (saving, fence, position), self._saving = self._saving, None
        sums, config = saving.finish(), self.plan.config
        if self.rank == 0:
            checkpoints.publish(fence, saving.folder, position, sums, config.checkpoint.keep, config.lora.adapter)
            storage.commit(self.plan.folder.path, fence.folder)
        saving.wait_for_all()
        return saving.seconds

    def export(self, fence: Fence, target: Path) -> None:
        draft = fence.drafts / f"hf-{self._attempt}"
        fence.check()
        self._exporter.write(draft, self.plan.model_folder, chat=self.plan.chat)
        if self.rank == 0:
            target.parent.mkdir(exist_ok=True)
            fence.move(draft, target)

    def export_adapter(self, fence: Fence) -> None:
        from actors.weights.adapter import write_adapter

        plan, draft, tensors = self.plan, fence.drafts / f"adapter-{self._attempt}", self._trainer.adapter_tensors()
        if self.rank == 0 and (lora := plan.config.lora.adapter):
            fence.check()
            write_adapter(draft, peft_config(plan.architecture, lora, plan.model_name), tensors)
            fence.move(draft, plan.folder.adapter)

    def export_elsewhere(self, fence: Fence, target: Path) -> None:
        """Exports to a folder of the user's. It may be on another file system, so no fenced rename is possible."""
        fence.check()
        check_vacant(target, replace=True, inputs=[self.plan.model_folder, self.plan.folder.path])
        self._exporter.write(target, self.plan.model_folder, chat=self.plan.chat)

    def sleep(self) -> None:
        with self._phase("making room for the servers", "The node needs room for the optimizer of all its ranks."):
            self._trainer.offload.sleep()

    def open_group(self, size: int) -> UpdateGroup:
        timeout = timedelta(seconds=self.plan.config.run.hang_seconds)
        return self._sender.open_group(self.address, self.plan.layout.sync_backend, size, timeout)

    def send(self, step: Callable[["Sender"], R]) -> R:
        """Runs one step of a weight sync. It comes as a function, since the job can't import Sender without torch."""
        with self._phase("sending weights", "Lower rollout.bucket_mib, or the servers' share of a GPU."):
            return step(self._sender)

    def _load(self, source: Path | None, with_optimizer: bool) -> bool:
        plan, trainer = self.plan, self._trainer
        for role, frozen in trainer.frozen.items():
            frozen.load(plan.frozen_checkpoints[role])
        if adapter := trainer.policy.adapter:
            trainer.load(base := plan.frozen_checkpoints["base"], with_optimizer=False)
            if source == base:
                if plan.config.lora.load:
                    adapter.load(read_adapter(plan.config.lora.load, plan.architecture)[1])
                    trainer.optimizer.megatron.reload_model_params()
                return False
        if source:
            return trainer.load(source, with_optimizer=with_optimizer)
        assert self._memory
        self._memory.load(trainer.trained.values())
        return True

    def _training(self, step: int) -> AbstractContextManager[None]:
        remedy = f"Lower trainer.token_budget from {self.plan.layout.token_budget}, or add --trainer.recompute."
        return self._phase(f"training step {step}", remedy)

    def _expect_progress(self) -> None:
        """Unless this is called again in time, the process writes its stacks to the log and exits."""
        faulthandler.dump_traceback_later(self.plan.config.trainer.stall_seconds, exit=True, file=2)

    @contextmanager
    def _profiling(self, step: int) -> Iterator[None]:
        import torch

        if self.rank or step not in self.plan.config.run.profile:
            yield
            return
        with torch.profiler.profile() as profiler:
            yield
        (file := self.plan.folder.profile(step, of_rank=True)).parent.mkdir(exist_ok=True)
        profiler.export_chrome_trace(str(file))

    @contextmanager
    def _phase(self, what: str, remedy: str) -> Iterator[None]:
        """Explains running out of memory and device faults. For a CPU allocation, torch raises a bare RuntimeError."""
        import torch

        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
                raise RunError(f"Rank {self.rank} ran out of memory while {what}. {remedy}\n{error}") from None
            if isinstance(error, torch.distributed.DistError | torch.AcceleratorError):
                raise DeviceFault(f"Rank {self.rank} failed while {what}: {error}") from None
            raise
        finally:
            faulthandler.cancel_dump_traceback_later()
