"""A trainer in the benchmark's own process, on one rank and random weights."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch.distributed as dist

from actors.compute import device
from actors.compute.device import Compute
from actors.doctor import fixtures
from actors.trainer.patches.setup import start_megatron
from actors.trainer.trainer import Trainer
from tandem.planner.parallelism import Parallelism


@contextmanager
def lone_trainer(kind: str, sizes: dict[str, Any], *family: str) -> Iterator[tuple[Trainer, Compute]]:
    """`kind` is `cpu` or `cuda`. Its learning rate is 0, so every round does the same work."""
    compute = device.choose(kind, "float32" if kind == "cpu" else "bfloat16")
    dist.init_process_group(compute.backend, store=dist.HashStore(), rank=0, world_size=1)
    start_megatron(compute, Parallelism())
    with tempfile.TemporaryDirectory() as folder:
        trainer = fixtures.make_trainer(fixtures.save_model(Path(folder), sizes, *family), compute, lr=0)
    yield trainer, compute
    dist.destroy_process_group()
