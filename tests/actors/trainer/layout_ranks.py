"""One rank of test_layouts.py, under torchrun. It goes through many layouts, since its imports take the most time."""

import pickle
import sys
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from actors.compute import device
from actors.trainer.memory_checkpoint import HEADER_BYTES, MemoryCheckpoint
from actors.trainer.patches.setup import start_megatron
from tandem.models.adapters.lora import Lora
from tandem.run.checkpoints import Position
from tests.device import DEVICE
from tests.training import gradients, make_trainer, save, train_in_parts, weights

SETTINGS = {"updates": 2, "budget": 48, "weight_decay": 0.1, "clip_grad": 0.5, "lr": 3e-4}
SETTINGS["eps"] = 1e-5  # Or Adam makes a whole step of the rounding error in a gradient of nearly 0.
SETTINGS["algorithm"] = {"average": "token"}
EVERYTHING = {"name": "gspo", "clip_low": 0.01, "clip_high": 0.01, "kl": 0.1, "entropy": 0.01, "tis": 2}
"""The loss that needs the most from the ranks: sums by sample and over the vocabulary, and a second model."""
SAVED_AFTER = 2
WITH_ADAPTER = ("tp", "pp-tied", "ep", "tp-pp", "tp-cp-ep")


def train(trainer, batches, checkpoint=None, first=1):
    metrics = []
    for step, batch in enumerate(batches[first - 1 :], start=first):
        metrics.append(trainer.train(batch, step))
        trainer.offload.sleep()
        if checkpoint and step == SAVED_AFTER:
            save(trainer, checkpoint)
    gaps = trainer.measure(batches[0][:3])
    # As in a run, only some ranks take part.
    return {
        "metrics": metrics,
        "gaps": gaps,
        "weights": dist.get_rank() in trainer.policy.parallel.one_copy and weights(trainer),
    }


def resume(folder, batches, checkpoint, parallel=None, dtype="float32"):
    trainer = make_trainer(folder, parallel, dtype=dtype, **SETTINGS)
    assert trainer.load(checkpoint)
    return train(trainer, batches, first=SAVED_AFTER + 1)


def resumes_from_memory(first, second, batch, file):
    """Returns the size of this rank's in-memory checkpoint, once `second` has gone on from it exactly as `first`."""
    file.touch()
    MemoryCheckpoint(file, "").save(first.trained.values(), Position(), "")
    MemoryCheckpoint(file, "").load(second.trained.values())
    for trainer in (first, second):
        trainer.train(batch, 9)
    held = [[each for role in one.trained.values() for each in role.model.parameters()] for one in (first, second)]
    torch.testing.assert_close(*held, rtol=0, atol=0)
    return file.stat().st_size - HEADER_BYTES


def with_everything(folder, batch, parallel=None, dtype="float32"):
    return make_trainer(folder, parallel, dtype=dtype, **SETTINGS | {"algorithm": EVERYTHING}).train(batch, 1)


def in_parts(folder, batch, parallel, dtype):
    """Twice, since Megatron overlaps the reduction only from the second step on."""
    trainer = make_trainer(folder, parallel, dtype=dtype, budget=48, lr=0)
    return [train_in_parts(trainer, batch, [2], [1, 0]) for _ in range(2)]


def adapted_ppo(folder, batches, parallel=None, checkpoint=None):
    """Trains an adapter and a critic for two steps. With a checkpoint, another trainer takes over after the first."""
    options = SETTINGS | {"algorithm": {"name": "ppo"}, "critic": {"warmup_steps": 0, "lr": 1e-3}, "lora": Lora(4, 8)}
    (trainer := make_trainer(folder, parallel, **options)).train(batches[0], 1)
    if checkpoint:
        save(trainer, checkpoint)
        dist.barrier()
        trainer = make_trainer(folder, parallel, **options)
        assert trainer.load(checkpoint)
    found = trainer.train(batches[-1], 2) | {"bytes": held_bytes(trainer)}
    if checkpoint:
        file = Path(f"{checkpoint}-{dist.get_rank()}.memory")
        found["in_memory"] = resumes_from_memory(trainer, make_trainer(folder, parallel, **options), batches[0], file)
    return found


def gradient(folder, batch, parallel):
    """Each rank has all of it only without a distributed optimizer."""
    trainer = make_trainer(folder, replace(parallel, distributed_optimizer=False), budget=48, lr=0, clip_grad=1e9)
    for _ in range(2):  # Only from the second step on is it added up while the backward pass runs.
        trainer.train(batch, 1)
    return gradients(trainer)


def held_bytes(trainer):
    def distinct(tensors):
        return sum({each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}.values())

    parameters = [each for role in trainer.trained.values() for each in role.model.parameters()]
    state = [each for role in trainer.trained.values() for each in role.optimizer.state()]
    return distinct([*parameters, *(each.main_grad for each in parameters if each.requires_grad), *state])


def main(jobs):
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    for name, (folder, parallel, dtype, batches, other_checkpoint) in pickle.loads(jobs.read_bytes()).items():
        print("Beginning", name, flush=True)
        start_megatron(device.choose(DEVICE, dtype), parallel)
        assert parallel.replica_of(dist.get_rank()) == parallel_state.get_data_parallel_rank()
        trainer = make_trainer(folder, parallel, dtype=dtype, **SETTINGS)
        found = {"bytes": held_bytes(trainer), "unbroken": train(trainer, batches, jobs.parent / name)}
        fresh, file = make_trainer(folder, parallel, dtype=dtype, **SETTINGS), jobs.parent / f"{name}-{dist.get_rank()}"
        found["in_memory"] = resumes_from_memory(trainer, fresh, batches[0], file)
        dist.barrier()
        found["resumed"] = resume(folder, batches, other_checkpoint, parallel, dtype)
        found["everything"] = with_everything(folder, batches[0], parallel, dtype)
        found["in_parts"] = in_parts(folder, batches[-1], parallel, dtype)
        if name in WITH_ADAPTER:
            found["adapted"] = adapted_ppo(folder, batches, parallel, jobs.parent / f"{name}-adapted")
        if parallel.ep > 1 and dtype == "float32":
            found["gradient"] = gradient(folder, batches[-1], parallel)
        torch.save(found, jobs.parent / f"{name}-{dist.get_rank()}.pt")
        parallel_state.destroy_model_parallel()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
