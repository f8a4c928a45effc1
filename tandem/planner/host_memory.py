"""Counts the host memory that a node's ranks need, and decides whether their in-memory checkpoints fit beside it."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass

from tandem.config.schema import Config
from tandem.planner.layout import Layout
from tandem.planner.memory import RankMemory, gib
from tandem.system.errors import InputError

TRAINER_FRACTION = 0.7
"""In-memory checkpoints may fill a node up to this. Servers, rewards and Ray's object store need the rest."""
PROCESS_BYTES = 1 << 30
"""About what a rank's or a standby's process takes once it has imported Megatron."""


@dataclass(frozen=True)
class HostFit:
    config: Config
    layout: Layout
    memory: RankMemory
    host_bytes: int | None
    """A node's memory. If it is unknown, everything fits."""

    def keeps_checkpoints(self) -> bool:
        wanted = self.config.checkpoint.in_memory
        if not hasattr(os, "memfd_create"):
            if wanted:
                raise InputError("checkpoint.in_memory needs Linux.")
            return False
        processes = self._ranks_per_node * PROCESS_BYTES * (1 + (self.config.trainer.standby_seconds is not None))
        fits = self._trainer + self._checkpoints + processes <= TRAINER_FRACTION * (self.host_bytes or math.inf)
        return self.layout.trains and (fits if wanted is None else wanted)

    def advice(self) -> Iterator[str]:
        size = f"{gib(self._checkpoints)} GiB of each node's memory"
        if keeps := self.keeps_checkpoints():
            yield f"A checkpoint of every step takes {size}, so a new trainer rarely retrains a step."
        elif self.layout.trains and self.config.checkpoint.in_memory is None:
            yield f"A checkpoint of every step can't have {size}, so a new trainer retrains from the one on disk."
        if self.host_bytes and (need := self._trainer + keeps * self._checkpoints) > self.host_bytes:
            yield f"WARNING: The trainer won't fit: it needs {gib(need)} of a node's {gib(self.host_bytes)} GiB."

    @property
    def _ranks_per_node(self) -> int:
        return min(self.layout.num_ranks, self.layout.gpus_per_node or self.layout.num_ranks)

    @property
    def _trainer(self) -> int:
        memory, on_gpus = self.memory, self.layout.device == "cuda"
        # A checkpoint on disk is written from a copy, and a colocated optimizer is offloaded during rollout.
        own = 2 * memory.offloaded + memory.optimizer * (1 + self.layout.colocated) if on_gpus else memory.total
        parallel = self.layout.parallel
        last_sent = memory.weights * parallel.pp * max(parallel.tp, parallel.ep) * (self.layout.sync == "delta")
        return self._ranks_per_node * (own + memory.weights * len(self.config.frozen_roles)) + last_sent

    @property
    def _checkpoints(self) -> int:
        return self._ranks_per_node * self.memory.checkpoint
