"""How many bytes `rollout.sync delta` moves after real bfloat16 steps, and whether the server then has every bit."""

import argparse
import os
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import torch.distributed as dist

from actors.compute import device
from actors.doctor.fixtures import make_trainer
from actors.doctor.pair import Pair
from actors.servers.client import Sampling, ServerClient
from actors.servers.process import ServerSpec
from actors.trainer.patches.setup import start_megatron
from actors.weights.transfer.checksums import served_checksums
from actors.weights.transfer.protocol import Sharding
from benchmarks.timed import print_table
from driver.prepare.hub import ModelSource
from tandem.chat.tokenizer import Tokenizer
from tandem.models.served import served_tensors
from tandem.planner.parallelism import Parallelism
from tandem.sample import Sample
from tandem.system.environment import LOOPBACK, python_path, torch_network


def received_bytes() -> int:
    """All that has crossed the loopback interface, so run nothing else in this network namespace."""
    return psutil.net_io_counters(pernic=True)["lo"].bytes_recv


def holds_every_bit(pair: Pair) -> bool:
    async def checksums(client: ServerClient) -> dict[str, str]:
        return (await client.checksums(action="raw_checksum"))[0]["checksums"]

    ours = dict(pair.trainer.tensors())
    parts = {name: {each: ours[each] for each in own} for name, own in served_tensors(pair.model).items()}
    return pair.ask(checksums) == {k: served_checksums(pair.model, own, Sharding())[0] for k, own in parts.items()}


def sampled_batch(pair: Pair, prompt: list[int], step: int) -> list[Sample]:
    tokens = np.array(prompt, np.int32)
    replies = pair.ask(ServerClient.generate, [tokens] * 8, range(8 * step, 8 * step + 8), Sampling(24, 1))
    return [replace(Sample.of_tokens(tokens, each.tokens), reward=n % 2) for n, each in enumerate(replies)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--lr", type=float, default=1e-6)
    arguments = parser.parse_args()

    os.environ.update(torch_network(LOOPBACK) | python_path(os.environ))
    model, compute = ModelSource.of("smollm2").fetch(weights=True), device.choose("cpu", "bfloat16")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    start_megatron(compute, Parallelism())
    trainer, spec, rows = make_trainer(model, compute), ServerSpec("embedded", model, "cpu", "bfloat16"), []
    trainer.optimizer.settings = trainer.optimizer.settings.model_copy(update={"lr": arguments.lr})
    prompt, size = (
        Tokenizer(model).encode("Once upon a time", rendered=False),
        sum(each.nbytes for _, each in trainer.tensors()),
    )
    with tempfile.TemporaryDirectory() as scratch, Pair(trainer, spec, os.environ, Path(scratch), 128 << 20) as pair:
        for step in range(arguments.steps + 1):
            if step:
                trainer.train(sampled_batch(pair, prompt, step), step)
            before, started = received_bytes(), time.perf_counter()
            pair.push("delta", str(step))
            moved, seconds = received_bytes() - before, time.perf_counter() - started
            rows.append([str(step), f"{moved / 2**20:.1f}", f"{moved / size:.1%}", f"{seconds:.2f}"])
            rows[-1].append("yes" if holds_every_bit(pair) else "NO")
    print_table(["After step", "MiB moved", "Of the model's bytes", "Seconds", "Every bit equal"], rows)


if __name__ == "__main__":
    main()
