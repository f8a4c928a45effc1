"""Saves and loads Megatron's torch_dist checkpoints. Every rank calls these together."""

import errno
import pickle
import shutil
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing.core import CheckpointingException
from torch.distributed.checkpoint import CheckpointException, FileSystemReader, TensorStorageMetadata

from actors.trainer.model import Policy
from actors.trainer.optimizer import Optimizer
from tandem.errors import InputError, RunError, full_disk
from tandem.run import checkpoints


class Saving:
    """A checkpoint that a thread is writing. With `copy`, training may go on meanwhile."""

    def __init__(self, folder: Path, policy: Policy, optimizer: Optimizer | None, *, copy: bool) -> None:
        self.folder, self._started, self.seconds = folder, time.monotonic(), 0.0
        self._device = next(policy.parameters()).device
        with _explaining(folder):
            folder.mkdir(parents=True, exist_ok=True)
            state = _state(policy, optimizer, loading=False)
            self._request = dist_checkpointing.save(state, str(folder), async_sharded_save=True)
        # From a GPU, this is a copy already.
        buckets = self._request.preload_fn() if self._request.preload_fn else []
        if copy and self._device.type == "cpu":
            for _, _, (_, tensors) in buckets:
                tensors[:] = [(item, tensor.clone()) for item, tensor in tensors]
        thread = ThreadPoolExecutor(1)
        self._writing = thread.submit(self._write, buckets, dist.get_rank())
        thread.shutdown(wait=False)

    def written(self) -> bool:
        """By every rank."""
        done = torch.tensor(int(self._writing.done()), device=self._device)
        dist.all_reduce(done, dist.ReduceOp.MIN)
        return bool(done)

    def finish(self) -> dict[str, str]:
        """Waits for all ranks, writes the metadata, and returns the checksums of the tensors' files."""
        with _explaining(self.folder):
            own = self._writing.result()
            for finalize in self._request.finalize_fns:
                finalize()
        parts: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(parts, own)
        return {name: checksum for part in parts for name, checksum in part.items()}

    def _write(self, buckets: list[Any], rank: int) -> dict[str, str]:
        if self._request.async_fn:
            _, _, results = self._request.async_fn_args
            self._request.async_fn(rank, buckets, results)
        sums = checkpoints.checksums(self.folder.glob(f"__{rank}_*"))
        self.seconds = time.monotonic() - self._started
        return sums


@contextmanager
def _explaining(folder: Path) -> Iterator[None]:
    """torch's writer hides the cause of a failed write, so the free space is looked up."""
    try:
        yield
    except (CheckpointException, OSError, RuntimeError) as raised:
        error: BaseException = raised
        if folder.exists() and shutil.disk_usage(folder).free < 1 << 20:
            error = OSError(errno.ENOSPC, "No space left for a checkpoint", str(folder.parent.parent))
        if failure := full_disk(error):
            raise failure from None
        if isinstance(error, CheckpointException):  # It is no Exception, and Ray would take it for a crash.
            raise RunError(f"The checkpoint {folder.name} could not be written: {error}") from None
        raise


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
    try:  # Not with Megatron's reader, which in 0.16 fails on torch 2.15's metadata.
        stored = FileSystemReader(path).read_metadata().state_dict_metadata
    except (ValueError, EOFError, pickle.UnpicklingError) as error:
        raise InputError(
            f"The checkpoint {path} is damaged, or was written by a newer torch than {torch.__version__}: {error}"
        ) from None
    saved = {
        key: tuple(entry.size)
        for key, entry in stored.items()
        if isinstance(entry, TensorStorageMetadata) and not key.startswith("optimizer.")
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
