"""One of two ranks of test_counts.py, under torchrun. They share the experts."""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from actors.compute import device
from actors.doctor.pair import Pair
from actors.servers.client import ServerClient
from actors.servers.process import ServerSpec
from actors.trainer import roles
from actors.trainer.patches.setup import start_megatron
from actors.weights.transfer.broadcast import BroadcastGroup
from actors.weights.transfer.protocol import Sharding
from actors.weights.transfer.sender import Sender
from tandem.batch.packing import pack_all, padded
from tandem.planner.parallelism import Parallelism
from tests.commands import shell_env
from tests.gpu.counting import group
from tests.pretend_gpu.placement import State, counting
from tests.training import make_trainer

PARALLEL, BUCKET_BYTES = Parallelism(dp=2, ep=2, distributed_optimizer=True), 50_000


def noting(action, function):
    return lambda *arguments, **options: (action(*arguments), function(*arguments, **options))[1]


def train(trainer):
    samples, passes = group(20, 4, 30), []
    trainer.train(samples, 1)
    for each in trainer.trained["policy"].ddp.bucket_groups:
        note = lambda: passes.append(State.counts.kernels["flex_attention_backward"])  # noqa: E731
        each.start_grad_sync = noting(note, each.start_grad_sync)
    with counting() as step:
        trainer.train(samples, 2)
    with trainer.trained["policy"].ddp.no_sync():
        with counting() as forward:
            scores = trainer.policy(padded(pack_all(samples), 256), 1.0)
        with counting() as backward:
            scores.sum().backward()
    return {
        "waits of a forward pass": forward.waits.total(),
        "waits of a backward pass": backward.waits.total(),
        "attention passes left at the first reduction": step.kernels["flex_attention_backward"] - passes[0],
    }


def lead_sync(trainer, folder):
    order = []
    trainer.gather = noting(lambda *_: order.append("gather"), trainer.gather)
    BroadcastGroup._broadcast = noting(lambda *_: order.append("send"), BroadcastGroup._broadcast)
    BroadcastGroup.flush = noting(lambda self: self._under_way and order.append("flush"), BroadcastGroup.flush)
    launch = ServerSpec("embedded", folder, "cuda", "bfloat16")
    with (
        tempfile.TemporaryDirectory() as scratch,
        Pair(trainer, launch, shell_env(), Path(scratch), BUCKET_BYTES) as pair,
    ):
        pair.connect("nccl")
        with counting() as counts:
            pair.push("broadcast", "1.2")
        found = {"buckets": len(pair.sender.buckets), "collectives": counts.collectives, "order": order.copy()}
        held = pair.ask(ServerClient.inspect_weights, pair.model)
        same = held.checksums and not held.differs_from(pair.sender.checksums([Sharding()]))
    return found | {"the server holds our weights": bool(same)}


def main(folder):
    dist.init_process_group("nccl")
    start_megatron(compute := device.choose("cuda", "bfloat16"), PARALLEL)
    small_buckets = partial(roles.DistributedDataParallelConfig, bucket_size=10_000)
    with mock.patch.object(roles, "DistributedDataParallelConfig", small_buckets):
        trainer = make_trainer(folder, PARALLEL, dtype="bfloat16")
    found = train(trainer)
    if dist.get_rank() == 0:
        Path("counts.json").write_text(json.dumps(found | lead_sync(trainer, folder)))
    else:
        sender = Sender(
            trainer.policy.architecture, trainer.gather, compute.device, "bfloat16", BUCKET_BYTES, is_source=False
        )
        sender.broadcast()
        sender.checksums([Sharding()])
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(Path(sys.argv[1]))
