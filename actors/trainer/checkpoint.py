"""Saves and loads a trainer's state. A checkpoint holds whole tensors, so any layout loads what another saved."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from actors.trainer.model.gpt import PackedGPT
from actors.trainer.optimizer import MASTER, Optimizer, OptimizerShard
from actors.weights import torch_dist
from actors.weights.mapping import Box, HeldTensor
from actors.weights.torch_dist import OPTIMIZER, CheckpointReader, TensorKey, WrittenChunk
from tandem.run import checkpoints
from tandem.system import storage
from tandem.system.errors import full_disk

NUM_UPDATES = TensorKey(f"{OPTIMIZER}num_updates", (), (1,))


class Saving:
    """A checkpoint that a thread is writing. With `copy`, training may go on meanwhile. All ranks make each call."""

    def __init__(self, folder: Path, policy: PackedGPT, optimizer: Optimizer, *, copy: bool) -> None:
        self.folder, self._started, self.seconds = folder, time.monotonic(), 0.0
        self._device = next(policy.parameters()).device
        boxes = list(_own_boxes(policy, optimizer))
        if copy:
            boxes = [(place, Box(box.corner, box.tensor.to("cpu", copy=True))) for place, box in boxes]
        thread = ThreadPoolExecutor(1)
        self._writing = thread.submit(self._write, boxes, dist.get_rank())
        thread.shutdown(wait=False)

    def written(self) -> bool:
        """Whether every rank has written its part."""
        done = torch.tensor(int(self._writing.done()), device=self._device)
        dist.all_reduce(done, dist.ReduceOp.MIN)
        return bool(done)

    def finish(self) -> dict[str, str]:
        """Waits for all ranks. Rank 0 writes the metadata, and returns the checksums of the tensors' files."""
        parts: list[Any] = [None] * dist.get_world_size() if dist.get_rank() == 0 else []
        try:
            dist.gather_object(self._writing.result(), parts or None)
            if parts:
                storage.reload(self.folder)  # Every rank has committed its part.
                torch_dist.write_metadata(self.folder, (each for written, _ in parts for each in written))
        except (OSError, RuntimeError) as error:
            raise full_disk(error) or error from None
        return {name: checksum for _, sums in parts for name, checksum in sums.items()}

    def wait_for_all(self) -> None:
        """Keeps the other ranks from beginning a checkpoint while rank 0 reloads their folder."""
        if storage.needs_commits():
            self.written()

    def _write(self, boxes: list[tuple[TensorKey, Box]], rank: int) -> tuple[list[WrittenChunk], dict[str, str]]:
        self.folder.mkdir(parents=True, exist_ok=True)
        written = torch_dist.write_boxes(self.folder, rank, boxes)
        sums = checkpoints.checksums(self.folder.glob(f"__{rank}_*"))
        storage.commit(self.folder)
        self.seconds = time.monotonic() - self._started
        return written, sums


@torch.no_grad()
def load(path: Path, policy: PackedGPT, optimizer: Optimizer, *, with_optimizer: bool) -> bool:
    """Loads a checkpoint of either dtype into a new trainer. Returns whether it had our optimizer state too."""
    stored = CheckpointReader(path, policy.architecture)
    with_optimizer = with_optimizer and stored.has(NUM_UPDATES)

    def finest(place: TensorKey) -> TensorKey:
        return _state(place, MASTER) if with_optimizer and stored.has(_state(place, MASTER)) else place

    for rule, held in policy.held.items():
        place = stored.places[rule]
        stored.fill(finest(place) if held.tensor.dtype == torch.float32 else place, list(held.boxes()))
    optimizer.megatron.reload_model_params()

    shards = optimizer.shards()
    for rule, held in policy.held.items():
        if shard := shards.get(held.parameter):
            place = stored.places[rule]
            for name, tensor in shard.tensors.items():
                source = finest(place) if name == MASTER else _state(place, name)
                if stored.dtype(source) != torch.bfloat16 if name == MASTER else with_optimizer:
                    stored.fill(source, list(held.boxes(tensor, shard.start)))
    if with_optimizer:
        stored.fill(NUM_UPDATES, [count := Box((0,), torch.zeros(1, dtype=torch.int64))])
        optimizer.resume_at(int(count.tensor))
    return with_optimizer


def _state(place: TensorKey, name: str) -> TensorKey:
    return place.under(f"{OPTIMIZER}state.{name}.")


def _own_boxes(policy: PackedGPT, optimizer: Optimizer) -> Iterator[tuple[TensorKey, Box]]:
    """Yields what this rank writes: its shard of a distributed optimizer, or else every n-th tensor of n replicas."""
    shards = optimizer.shards()
    for number, (rule, held) in enumerate(policy.held.items()):
        shard = shards.get(held.parameter)
        if not (optimizer.distributed and held.parameter.requires_grad):
            replicas = _replicas_of(held)
            whole = shard or OptimizerShard(0, held.parameter.numel(), {})
            shard = whole if number % replicas.size() == replicas.rank() else None
        if shard and policy.is_original(held):
            place = torch_dist.places(policy.architecture, rule)[0]
            for box in held.boxes(held.parameter.detach().view(-1)[shard.start : shard.end], shard.start):
                yield place, box
            for name, tensor in shard.tensors.items():
                yield from ((_state(place, name), box) for box in held.boxes(tensor, shard.start))
    if dist.get_rank() == 0:
        yield NUM_UPDATES, Box((0,), torch.tensor([optimizer.num_updates]))


def _replicas_of(held: HeldTensor) -> dist.ProcessGroup:
    if held.rule.expert is not None:
        return parallel_state.get_expert_data_parallel_group()
    return parallel_state.get_data_parallel_group(with_context_parallel=True)
