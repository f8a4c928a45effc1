"""Saves and loads Megatron's torch_dist checkpoints. Every rank calls these together."""

from pathlib import Path
from typing import Any

import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing.core import CheckpointingException

from actors.trainer.model import Policy
from actors.trainer.optimizer import Optimizer
from tandem import publish
from tandem.errors import InputError


def save(path: Path, policy: Policy, optimizer: Optimizer | None) -> None:
    """`path` appears only once every rank has written its part."""
    if dist.get_rank() == 0:
        publish.begin_folder(path)
    dist.barrier()
    dist_checkpointing.save(_state(policy, optimizer, loading=False), str(publish.draft_of(path)))
    if dist.get_rank() == 0:
        publish.finish_folder(path)
    dist.barrier()


def load(path: Path, policy: Policy, optimizer: Optimizer, *, with_optimizer: bool) -> None:
    """The optimizer starts afresh if the checkpoint has none, or if `with_optimizer` is false."""
    try:
        _check_shapes(path, policy)
        saved = dist_checkpointing.load_common_state_dict(str(path)).get("optimizer") if with_optimizer else None
        with_optimizer = saved is not None
        # Under bfloat16, Adam's state is nested one level deeper, beside the master weights.
        if saved is not None and ("optimizer" in saved) != policy.config.bf16:
            dtype = "float32" if policy.config.bf16 else "bfloat16"
            raise InputError(
                f"The optimizer in {path} goes on only with trainer.dtype {dtype}. "
                "Keep that, or start a new run with --checkpoint.load and --checkpoint.load_optimizer false."
            )
        state = dist_checkpointing.load(_state(policy, optimizer if with_optimizer else None, loading=True), str(path))
    except CheckpointingException as error:
        raise InputError(f"The checkpoint {path} can't be loaded: {error}") from None
    policy.load_state_dict(state["model"])
    if with_optimizer:
        optimizer.load_state_dict(state["optimizer"])
    else:
        optimizer.megatron.reload_model_params()


def _state(policy: Policy, optimizer: Optimizer | None, *, loading: bool) -> dict[str, Any]:
    metadata = {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
    state = {"model": policy.sharded_state_dict(metadata=metadata)}
    if optimizer:
        state["optimizer"] = optimizer.megatron.sharded_state_dict(state, is_loading=loading, metadata=metadata)
    return state


def _check_shapes(path: Path, policy: Policy) -> None:
    """Megatron would fill a larger vocabulary with zeros, and ignore tensors that it has no place for."""
    saved = {
        key: tuple(tensor.global_shape)
        for key, tensor in dist_checkpointing.load_tensors_metadata(str(path)).items()
        if not key.startswith("optimizer.")
    }
    entries = _state(policy, None, loading=True)["model"].values()
    built = [part for entry in entries for part in (entry.build() if hasattr(entry, "build") else [entry])]
    wanted = {
        part.key: tuple(part.global_shape) for part in built if isinstance(part, dist_checkpointing.ShardedTensor)
    }
    for key in sorted(saved.keys() | wanted.keys()):
        if saved.get(key) != wanted.get(key):
            raise InputError(
                f"The checkpoint {path} is of another model: its {key} is {saved.get(key, 'missing')}, "
                f"and this model's is {wanted.get(key, 'missing')}."
            )
