"""The job's handle on the trainer's ranks, and the Ray actor that carries calls to each."""

import os
from datetime import timedelta
from pathlib import Path
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup

from actors import placement
from actors.node import enter_node, share_cores
from actors.placement import results
from actors.weights.link import GROUP_NAME, Link, make_buckets
from tandem.errors import RunError
from tandem.models.weights import tensor_shapes
from tandem.plan import Plan
from tandem.run import checkpoints
from tandem.run.metrics import Metrics
from tandem.sample import Sample


class Ranks:
    """Starting and saving go on in the background. The next call waits for them, and raises their errors."""

    def __init__(self, plan: Plan, group: PlacementGroup) -> None:
        self._timeout = plan.config.trainer.timeout_seconds
        self.step = checkpoints.latest_step(plan.folder.checkpoints)
        """How many batches the weights have been trained on."""
        self._ranks = [
            ray.remote(RankActor).options(**placement.options(plan, group, rank)).remote(plan, rank)
            for rank in range(plan.layout.num_ranks)
        ]
        self.first = self._ranks[0]
        """It holds the whole model, so it alone sends weights and exports them."""
        meeting_point = self.first.host.remote()
        self._background = [rank.start.remote(meeting_point, self.step) for rank in self._ranks], "starting the trainer"

    def settle(self) -> list[Any]:
        (calls, what), self._background = self._background, ([], "")
        return results(calls, what, self._timeout)

    def train(self, samples: ray.ObjectRef) -> Metrics:
        self.settle()
        calls = [rank.train.remote(samples) for rank in self._ranks]
        metrics = results(calls, f"training step {self.step + 1}", self._timeout)[0]
        self.step += 1
        return metrics

    def save(self) -> None:
        """The checkpoint is written while the servers generate."""
        self.settle()
        self._background = [rank.save.remote(self.step) for rank in self._ranks], f"saving step {self.step}"

    def export(self, target: Path) -> None:
        self.settle()
        results([self.first.export.remote(target)], "writing the final model", self._timeout)


class RankActor:
    """Its methods import torch and Megatron themselves: the environment has to be set before that."""

    def __init__(self, plan: Plan, rank: int) -> None:
        self._plan, self._rank = plan, rank
        self._timeout = timedelta(seconds=plan.config.trainer.timeout_seconds)

    def host(self) -> tuple[str, int]:
        """Opens the store at which the ranks meet. Called on rank 0, before `start`."""
        self._enter()
        from actors.rendezvous import host_store

        self._store = host_store(self._address, self._plan.layout.num_ranks, self._timeout)
        return self._address, self._store.port

    def start(self, meeting_point: tuple[str, int], step: int) -> int:
        """Loads the checkpoint of `step`, and returns the process id."""
        if self._rank:
            self._enter()
        import torch.distributed as dist

        from actors import device
        from actors.rendezvous import join_store
        from actors.trainer.model import start_megatron
        from actors.trainer.trainer import StepSettings, Trainer

        plan, config, layout = self._plan, self._plan.config, self._plan.layout
        compute = device.choose(layout.device, layout.dtype)
        store = join_store(*meeting_point, layout.num_ranks, self._timeout)
        dist.init_process_group(
            compute.backend, store=store, rank=self._rank, world_size=layout.num_ranks, timeout=self._timeout
        )
        start_megatron(compute)
        settings = StepSettings(
            config.algorithm, config.rollout.temperature, layout.token_budget, config.trainer.skip_zero_advantage
        )
        self._trainer = Trainer(plan.architecture, compute, config.optimizer, settings)
        source = checkpoints.path_of(plan.folder.checkpoints, step) if step else plan.initial_checkpoint
        self._trainer.load(source, with_optimizer=step > 0 or config.checkpoint.load_optimizer)
        print(f"Loaded {source}: {compute}, {'Flash' if compute.flash_attention else 'SDPA'} attention.", flush=True)
        # NCCL refuses two ranks on one GPU, so there the weights go through host memory.
        self._link_backend = "gloo" if layout.shared_gpu else compute.backend
        return os.getpid()

    def train(self, samples: list[Sample]) -> Metrics:
        import torch

        try:
            return self._trainer.train(samples)
        except torch.OutOfMemoryError as error:
            raise RunError(
                f"Rank {self._rank} ran out of memory while training. Lower trainer.token_budget, which is "
                f"{self._plan.layout.token_budget}. {error}"
            ) from None

    def save(self, step: int) -> None:
        folder = self._plan.folder.checkpoints
        self._trainer.save(checkpoints.path_of(folder, step))
        if self._rank == 0:
            checkpoints.announce(folder, step, self._plan.config.checkpoint.keep)

    def export(self, target: Path) -> None:
        from actors.weights.files import write_model

        write_model(target, self._plan.model_folder, self._plan.architecture, self._trainer.tensors())

    def offer_link(self) -> Link:
        from actors.rendezvous import host_store

        layout = self._plan.layout
        self._link_store = host_store(self._address, layout.num_servers + 1, self._timeout)
        buckets = make_buckets(tensor_shapes(self._plan.architecture))
        return Link(self._address, self._link_store.port, self._link_backend, layout.dtype, buckets)

    def join(self, link: Link) -> None:
        from actors.weights.broadcast import BroadcastGroup

        size = self._plan.layout.num_servers + 1
        self._servers = BroadcastGroup(self._link_store, GROUP_NAME, link.backend, 0, size, self._timeout)

    def send_weights(self) -> None:
        for _, tensor in self._trainer.tensors():
            self._servers.send(tensor)

    def _enter(self) -> None:
        self._address, _ = enter_node(self._plan, f"trainer-{self._rank}")
        share_cores(self._plan, self._plan.layout.num_ranks)
