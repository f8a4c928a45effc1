"""The checksums that SGLang's `/weights_checker` gives for its fused and sharded tensors."""

import hashlib
from collections.abc import Mapping

import torch
from torch import Tensor

from actors.weights.transfer.protocol import Sharding
from tandem.models.architecture import Architecture
from tandem.models.table import EMBEDDING, HEAD

VOCABULARY_MULTIPLE = 64


def served_checksums(model: Architecture, parts: Mapping[str, Tensor], sharding: Sharding) -> list[str]:
    """Returns the checksum, on each of a server's ranks, of the tensor that the server fuses from `parts`."""
    checksums = []
    for rank in range(sharding.size):
        digest = hashlib.sha256()
        for name, tensor in parts.items():
            shard = _shard(model, name, tensor, rank, sharding)
            digest.update(shard.cpu().contiguous().view(torch.uint8).numpy().data)
        checksums.append(digest.hexdigest())
    return checksums


def _shard(model: Architecture, name: str, tensor: Tensor, rank: int, sharding: Sharding) -> Tensor:
    kind, size = name.split(".")[-2], sharding.size
    if name in (EMBEDDING, HEAD):
        return _padded(tensor, 0, VOCABULARY_MULTIPLE).chunk(size)[rank]
    if kind in ("k_proj", "v_proj") and size > model.num_kv_heads:  # Several ranks hold each head.
        return tensor.chunk(model.num_kv_heads)[rank * model.num_kv_heads // size]
    if kind.endswith("_proj") and kind != "q_a_proj":
        dim = int(kind in ("o_proj", "down_proj"))
        return _padded(tensor, dim, size * sharding.mlp_multiple if ".mlp." in name else 1).chunk(size, dim)[rank]
    return tensor


def _padded(tensor: Tensor, dim: int, multiple: int) -> Tensor:
    extra = -tensor.shape[dim] % multiple
    return torch.nn.functional.pad(tensor, (0, extra) if dim else (0, 0, 0, extra)) if extra else tensor
