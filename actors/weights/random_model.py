"""Random weights for a config, to try a shape without downloading it."""

import math
import re
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from actors.weights.buckets import make_buckets
from actors.weights.files import SHARD_ELEMENTS, write_model
from tandem.models.config import read_architecture
from tandem.models.table import tensor_dtype, tensor_shapes
from tandem.system.hardware import num_cores
from tandem.system.progress import with_progress
from tandem.system.publish import check_vacant

INIT_STD = 0.02


def write_random_model(origin: Path, target: Path, seed: int) -> None:
    """Writes random bfloat16 weights, with the config and tokenizer of `origin`."""
    check_vacant(target, replace=False, inputs=[origin])
    model = read_architecture(origin)
    shapes = tensor_shapes(model)
    shards = make_buckets(shapes, SHARD_ELEMENTS)

    def draw(name: str) -> tuple[str, Tensor]:
        tensor = torch.empty(shapes[name], dtype=getattr(torch, tensor_dtype(name, "bfloat16")))
        if tensor.dim() == 1:
            is_centered = model.norms.zero_centered and not re.search(r"linear_attn|visual", name)
            return name, tensor.fill_(name.endswith("weight") and not is_centered)
        generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
        return name, tensor.normal_(std=INIT_STD, generator=generator)

    def tensors() -> Iterator[tuple[str, Tensor]]:
        with ThreadPoolExecutor(num_cores()) as threads:
            for shard in with_progress("Drawing", shards, lambda each: sum(map(math.prod, each.values()))):
                yield from threads.map(draw, shard)

    write_model(target, origin, model, tensors(), shards)
