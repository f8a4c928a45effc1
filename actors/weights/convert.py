"""Between a Hugging Face folder and a torch_dist checkpoint. No model is built: tensors pass one at a time."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from actors.weights import torch_dist
from actors.weights.files import TORCH_DTYPES, read_tensor, write_model
from actors.weights.mapping import Box, join, split
from tandem.chat.export import Chat
from tandem.models.config import read_architecture
from tandem.models.model_args import check_model_args
from tandem.models.rule import Rule
from tandem.models.table import rules
from tandem.models.weights import check_weights
from tandem.run import checkpoints
from tandem.run.folder import RunFolder
from tandem.system import publish
from tandem.system.errors import InputError
from tandem.system.progress import with_progress

PATIENCE = timedelta(hours=4)
"""For the slowest rank."""


def to_torch_dist(source: Path, target: Path, model_args: Sequence[str]) -> None:
    """Writes `target/release`. Under torchrun, each rank takes an equal share of the tensors."""
    model = read_architecture(source)
    check_model_args(model_args, model, "MODEL_ARGS")
    stored = check_weights(source, model)
    if checkpoints.saved_steps(target):
        raise InputError(f"{target} holds a run's checkpoints. Give --save another folder.")

    places = {rule: torch_dist.places(model, rule)[0] for rule in rules(model)}
    dtypes = defaultdict[str, set[torch.dtype]](set)
    for rule, place in places.items():
        dtypes[place.key] |= {TORCH_DTYPES[stored[name].dtype] for name in rule.parts}

    def boxes(own: list[Rule]) -> Iterator[tuple[torch_dist.TensorKey, Box]]:
        for rule in with_progress("Converting", own, lambda each: each.size, show=rank == 0):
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
        dist.gather_object(torch_dist.write_boxes(draft, rank, boxes(_share(rules(model), rank, size))), parts)
        if parts:
            torch_dist.write_metadata(draft, (each for part in parts for each in part))
            publish.finish_folder(release)
            publish.write_file(target / checkpoints.TRACKER, checkpoints.RELEASE)
        dist.barrier()


def to_hugging_face(source: Path, target: Path, origin: Path, *, replace: bool = False) -> Path:
    """Takes all but the weights from `origin`. Returns the checkpoint that `source` stands for."""
    path = checkpoints.find(source, "--input-dir")
    publish.check_vacant(target, replace=replace, inputs=[path, origin])
    model = read_architecture(origin)
    if (path / checkpoints.MANIFEST).exists() and (damage := checkpoints.damage(path)):
        raise InputError(f"The checkpoint {path} is damaged: {damage}.")
    stored = torch_dist.Stored(path, model)
    in_turn = with_progress("Exporting", rules(model), lambda rule: rule.size)
    tensors = (part for rule in in_turn for part in split(rule, stored.whole(rule)))
    write_model(target, origin, model, tensors, chat=Chat(**RunFolder(path.parent.parent).record().get("chat", {})))
    return path


@contextmanager
def _ranks() -> Iterator[tuple[int, int]]:
    """This one's number, and how many there are: those of the caller's group, of torchrun, or this one alone."""
    if is_ours := not dist.is_initialized():
        alone: dict[str, Any] = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
        dist.init_process_group("gloo", timeout=PATIENCE, **({} if "RANK" in os.environ else alone))
    yield dist.get_rank(), dist.get_world_size()
    if is_ours:
        dist.destroy_process_group()


def _share(everything: list[Rule], rank: int, num_ranks: int) -> list[Rule]:
    """Neighbours, so that each rank reads on through its files."""
    total, before, own = sum(rule.size for rule in everything), 0, []
    for rule in everything:
        if (before + rule.size // 2) * num_ranks // total == rank:
            own.append(rule)
        before += rule.size
    return own
