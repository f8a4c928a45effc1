"""Saves and loads a trainer's state. A checkpoint holds whole tensors, so any layout loads what another saved."""

import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from actors.trainer.optim.optimizer import MASTER, OptimizerShard
from actors.trainer.roles import TrainedModel
from actors.weights import torch_dist
from actors.weights.mapping import Box, HeldTensor
from actors.weights.torch_dist import CRITIC, OPTIMIZER, CheckpointReader, TensorKey, WrittenChunk
from tandem.models.rule import Rule
from tandem.run import checkpoints
from tandem.system import storage
from tandem.system.errors import full_disk

NUM_UPDATES = TensorKey(f"{OPTIMIZER}num_updates", (), (1,))
PREFIXES = {"policy": "", "critic": CRITIC}


class Saving:
    """A checkpoint that a thread is writing. With `copy`, training may go on meanwhile. All ranks make each call."""

    def __init__(self, folder: Path, models: Mapping[str, TrainedModel], *, copy: bool) -> None:
        self.folder, self._started, self.seconds = folder, time.monotonic(), 0.0
        self._device = next(models["policy"].model.parameters()).device
        boxes = [each for role, model in models.items() for each in _own_boxes(model, PREFIXES[role])]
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
def load(path: Path, models: Mapping[str, TrainedModel], *, with_optimizer: bool) -> bool:
    """Loads a checkpoint of either dtype into a new trainer. Returns whether it had the policy's optimizer state too.

    With LoRA, it holds either the frozen weights or the adapter. Without a critic, the critic starts as its policy.
    """
    policy = models["policy"].model
    stored, found = CheckpointReader(path, policy.architecture, policy.adapter.lora if policy.adapter else None), {}
    for role, trained in models.items():
        model, count = trained.model, NUM_UPDATES.under(prefix := PREFIXES[role])
        places = {rule: stored.places[rule] for rule in model.held if rule in stored.places}
        if prefix and stored.has(count) and stored.is_adapter == bool(model.adapter):
            places = {rule: torch_dist.places(model.architecture, rule)[0].under(prefix) for rule in model.saved}
        is_muon = trained.optimizer.settings.name == "muon"
        is_like_ours = (stored.is_adapter, stored.has_muon) == (bool(model.adapter), is_muon)
        found[role] = with_optimizer and stored.has(count) and is_like_ours
        _load_tensors(stored, trained, places, with_optimizer=found[role])
        if found[role]:
            stored.fill(count, [number := Box((0,), torch.zeros(1, dtype=torch.int64))])
            trained.optimizer.resume_at(int(number.tensor))
    return found["policy"]


def _load_tensors(
    stored: CheckpointReader, trained: TrainedModel, places: Mapping[Rule, TensorKey], *, with_optimizer: bool
) -> None:
    def finest(place: TensorKey) -> TensorKey:
        return _state(place, MASTER) if with_optimizer and stored.has(_state(place, MASTER)) else place

    for rule, place in places.items():
        held = trained.model.held[rule]
        stored.fill(finest(place) if held.tensor.dtype == torch.float32 else place, list(held.boxes()))
    trained.optimizer.megatron.reload_model_params()

    shards = trained.optimizer.shards()
    for rule, place in places.items():
        if shard := shards.get((held := trained.model.held[rule]).parameter):
            for name, tensor in shard.tensors.items():
                source = finest(place) if name == MASTER else _state(place, name)
                if stored.dtype(source) != torch.bfloat16 if name == MASTER else with_optimizer:
                    stored.fill(source, list(held.boxes(tensor, shard.start)))


def _state(place: TensorKey, name: str) -> TensorKey:
    return place.under(f"{OPTIMIZER}state.{name}.")


def _own_boxes(trained: TrainedModel, prefix: str) -> Iterator[tuple[TensorKey, Box]]:
    """Yields what this rank writes: its shard of a distributed optimizer, or else every n-th tensor of n replicas."""
    model, optimizer, shards = trained.model, trained.optimizer, trained.optimizer.shards()
    for number, (rule, held) in enumerate(model.saved.items()):
        shard = shards.get(held.parameter)
        if not (optimizer.distributed and held.parameter.requires_grad):
            replicas = _replicas_of(held)
            whole = shard or OptimizerShard(0, held.parameter.numel(), {})
            shard = whole if number % replicas.size() == replicas.rank() else None
        if shard and model.is_original(held):
            place = torch_dist.places(model.architecture, rule)[0].under(prefix)
            for box in held.boxes(held.parameter.detach().view(-1)[shard.start : shard.end], shard.start):
                yield place, box
            for name, tensor in shard.tensors.items():
                yield from ((_state(place, name), box) for box in held.boxes(tensor, shard.start))
    if dist.get_rank() == 0:
        yield NUM_UPDATES.under(prefix), Box((0,), torch.tensor([optimizer.num_updates]))


def _replicas_of(held: HeldTensor) -> dist.ProcessGroup:
    if held.rule.is_of_experts:
        return parallel_state.get_expert_data_parallel_group()
    return parallel_state.get_data_parallel_group(with_context_parallel=True)
