"""The checksums that SGLang's `/weights_checker` gives for its fused and sharded tensors."""

import hashlib
from collections.abc import Mapping

import torch
from torch import Tensor

from actors.weights.transfer.protocol import Sharding
from tandem.models.architecture import Architecture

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
    kind, size = name.rpartition(".")[0].rpartition(".")[2], sharding.size
    if not model.has_known_names:  # Only the embedded engine is then asked, which holds tensors as they are.
        return torch.atleast_1d(tensor)
    if name in (model.embedding_name, model.head_name):
        return _padded(tensor, 0, VOCABULARY_MULTIPLE).chunk(size)[rank]
    if kind in ("k_proj", "v_proj") and size > model.num_kv_heads:  # Several ranks hold each head.
        return tensor.chunk(model.num_kv_heads)[rank * model.num_kv_heads // size]
    if kind == "gate_up_proj":
        return torch.cat([_shard(model, name.replace("gate_", ""), each, rank, sharding) for each in tensor.chunk(2)])
    if kind.endswith("_proj") and kind != "q_a_proj":
        dim = int(kind in ("o_proj", "down_proj"))
        return _padded(tensor, dim, size * sharding.mlp_multiple if ".mlp." in name else 1).chunk(size, dim)[rank]
    return tensor


def _padded(tensor: Tensor, dim: int, multiple: int) -> Tensor:
    extra = -tensor.shape[dim] % multiple
    return torch.nn.functional.pad(tensor, (0, extra) if dim else (0, 0, 0, extra)) if extra else tensor
