"""Converts a Hugging Face folder to a torch_dist checkpoint and back, a tensor at a time, with no model built."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from actors.weights import torch_dist
from actors.weights.adapter import factors
from actors.weights.files import TORCH_DTYPES, read_tensor, write_model
from actors.weights.mapping import Box, join, split
from tandem.chat.export import Chat
from tandem.models.architecture import Architecture
from tandem.models.config import read_architecture
from tandem.models.model_args import check_model_args
from tandem.models.rule import Rule
from tandem.models.table import rules, tensor_dtype, tensor_shapes
from tandem.models.weights import check_weights
from tandem.run import checkpoints
from tandem.run.folder import RunFolder
from tandem.system import publish
from tandem.system.errors import InputError
from tandem.system.progress import with_progress

TIMEOUT = timedelta(hours=4)
"""How long the ranks wait for the slowest one."""


def to_torch_dist(source: Path, target: Path, model_args: Sequence[str]) -> None:
    """Writes `target/release`. Under torchrun, each rank converts an equal part of the tensors."""
    model = read_architecture(source)
    check_model_args(model_args, model, "MODEL_ARGS")
    stored = check_weights(source, model)
    if checkpoints.saved_steps(target):
        raise InputError(f"{target} holds a run's checkpoints. Give --save another folder.")

    places = {rule: torch_dist.places(model, rule)[0] for rule in rules(model)}
    dtypes = defaultdict[str, set[torch.dtype]](set)
    for rule, place in places.items():
        dtypes[place.key] |= {TORCH_DTYPES[stored[name].dtype] for name in rule.parts}

    def boxes(local: list[Rule]) -> Iterator[tuple[torch_dist.TensorKey, Box]]:
        for rule in with_progress("Converting", local, lambda each: each.size, show=rank == 0):
            first, *others = dtypes[places[rule].key]  # A key has one dtype, and float32 holds any mix without loss.
            dtype = torch.float32 if others else first
            whole = join(rule, [read_tensor(stored[name]).to(dtype) for name in rule.parts])
            yield places[rule], Box.whole(whole)

    release = target / checkpoints.RELEASE
    with _ranks() as (rank, size):
        if rank == 0:
            publish.begin_folder(release)
        dist.barrier()
        if not (draft := publish.draft_of(release)).is_dir():
            raise InputError(f"Rank {rank} doesn't see what rank 0 writes to {target}. All nodes must share it.")
        parts: list[Any] | None = [None] * size if rank == 0 else None
        dist.gather_object(torch_dist.write_boxes(draft, rank, boxes(_rules_of_rank(rules(model), rank, size))), parts)
        if parts:
            torch_dist.write_metadata(draft, (each for part in parts for each in part))
            publish.finish_folder(release)
            publish.write_file(target / checkpoints.TRACKER, checkpoints.RELEASE)
        dist.barrier()


def to_hugging_face(source: Path, target: Path, origin: Path, *, replace: bool = False) -> Path:
    """Exports a checkpoint, with the config and tokenizer of `origin`. Returns the one that `source` resolved to."""
    path = checkpoints.find(source, "--input-dir")
    publish.check_vacant(target, replace=replace, inputs=[path, origin])
    model = read_architecture(origin)
    if (path / checkpoints.MANIFEST).exists() and (damage := checkpoints.damage(path)):
        raise InputError(f"The checkpoint {path} is damaged: {damage}.")
    stored = torch_dist.CheckpointReader(path, model, lora := checkpoints.lora_of(path))
    with_bar = with_progress("Exporting", list(stored.places), lambda rule: rule.size)
    tensors: Iterator[tuple[str, Tensor]] = (part for rule in with_bar for part in split(rule, stored.whole(rule)))
    if lora:
        tensors = _merged(origin, model, dict(tensors), lora.scale)
    write_model(target, origin, model, tensors, chat=Chat(**RunFolder(path.parent.parent).record().get("chat", {})))
    return path


def to_bfloat16(source: Path, target: Path) -> None:
    """Writes a model that is stored in MXFP4 with plain tensors, as a server needs them to take a trainer's weights."""
    publish.check_vacant(target, replace=False, inputs=[source])
    stored = check_weights(source, model := read_architecture(source))
    names = with_progress("Casting", list(tensor_shapes(model)), lambda name: math.prod(stored[name].shape))
    write_model(target, source, model, ((name, read_tensor(stored[name])) for name in names))


def _merged(
    origin: Path, model: Architecture, adapter: dict[str, Tensor], scale: float
) -> Iterator[tuple[str, Tensor]]:
    """Yields the weights of `origin` with the adapter added, in the dtype in which that was trained."""
    base, pairs = check_weights(origin, model), factors(adapter, model)
    dtype = str(next(iter(adapter.values())).dtype)
    for name in tensor_shapes(model):
        weight = read_tensor(base[name]).to(kind := getattr(torch, tensor_dtype(name, dtype.removeprefix("torch."))))
        yield name, torch.addmm(weight.float(), *pairs[name], alpha=scale).to(kind) if name in pairs else weight


@contextmanager
def _ranks() -> Iterator[tuple[int, int]]:
    """Yields the rank and the world size: of the caller's process group, of torchrun, or of this process alone."""
    if is_ours := not dist.is_initialized():
        alone: dict[str, Any] = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
        dist.init_process_group("gloo", timeout=TIMEOUT, **({} if "RANK" in os.environ else alone))
    yield dist.get_rank(), dist.get_world_size()
    if is_ours:
        dist.destroy_process_group()


def _rules_of_rank(everything: list[Rule], rank: int, num_ranks: int) -> list[Rule]:
    """This rank's rules. They are consecutive, so that it reads its files sequentially."""
    total, before, local = sum(rule.size for rule in everything), 0, []
    for rule in everything:
        if (before + rule.size // 2) * num_ranks // total == rank:
            local.append(rule)
        before += rule.size
    return local
