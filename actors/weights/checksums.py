"""The checksums that SGLang's `/weights_checker` gives for its fused and sharded tensors."""

import hashlib
from collections.abc import Mapping

import torch
from torch import Tensor

from tandem.models.architecture import Architecture
from tandem.models.families.family import EMBEDDING, HEAD

Checksums = list[dict[str, str]]
"""For each tensor-parallel rank, by name."""

VOCABULARY_MULTIPLE = 64


def served_checksums(model: Architecture, parts: Mapping[str, Tensor], size: int) -> list[str]:
    """Of the one tensor that is fused from `parts`, on each of a server's ranks."""
    checksums = []
    for rank in range(size):
        digest = hashlib.sha256()
        for name, tensor in parts.items():
            digest.update(_shard(model, name, tensor, rank, size).cpu().contiguous().view(torch.uint8).numpy().data)
        checksums.append(digest.hexdigest())
    return checksums


def _shard(model: Architecture, name: str, tensor: Tensor, rank: int, size: int) -> Tensor:
    kind = name.split(".")[-2]
    if name in (EMBEDDING, HEAD):
        rows = (len(tensor) + -len(tensor) % VOCABULARY_MULTIPLE) // size
        own = tensor[rank * rows : (rank + 1) * rows]
        return own if len(own) == rows else torch.nn.functional.pad(own, (0, 0, 0, rows - len(own)))
    if kind in ("k_proj", "v_proj") and size > model.num_kv_heads:  # Several ranks hold each head.
        return tensor.chunk(model.num_kv_heads)[rank * model.num_kv_heads // size]
    if kind.endswith("_proj") and kind != "q_a_proj":
        return tensor.chunk(size, dim=int(kind in ("o_proj", "down_proj")))[rank]
    return tensor
