"""A weight sync of SmolLM2 beside a bare gloo broadcast of the same bytes, and the memory that it takes."""

import argparse
import json
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from functools import partial
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from actors.cluster.rendezvous import host_store, join_store
from actors.compute import device
from actors.doctor.fixtures import make_trainer
from actors.doctor.pair import Pair
from actors.servers.process import ServerSpec
from actors.trainer.patches.setup import start_megatron
from benchmarks.timed import MALLOC_RELEASING
from driver.prepare.hub import ModelSource
from tandem.planner.parallelism import Parallelism
from tandem.system.environment import LOOPBACK, MALLOC_TUNING, python_path, torch_network

PATIENCE = timedelta(minutes=20)
MIB = 2**20

Measure = Callable[[Pair], Sequence[float]]


def receive_bare(port: int, num_bytes: int, rounds: int) -> None:
    group = dist.ProcessGroupGloo(join_store(LOOPBACK, port, 2, PATIENCE), 1, 2, PATIENCE)
    buffer = torch.zeros(num_bytes, dtype=torch.uint8)
    for _ in range(rounds):
        broadcast_bare(group, buffer)


def broadcast_bare(group: dist.ProcessGroupGloo, buffer: torch.Tensor) -> None:
    """One call, between buffers that both sides have touched. It ends when the receiver has it all."""
    group.broadcast(buffer, 0).wait()  # type: ignore[attr-defined]
    group.barrier().wait()  # type: ignore[attr-defined]


def seconds_of(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def compare_time(pair: Pair, rounds: int) -> tuple[float, float]:
    """Medians, taken in turns. The first round is left out."""
    buffer = torch.ones(sum(tensor.nbytes for _, tensor in pair.trainer.tensors()), dtype=torch.uint8)
    store = host_store(LOOPBACK, 2, PATIENCE)
    peer = multiprocessing.get_context("spawn").Process(target=receive_bare, args=(store.port, len(buffer), rounds + 1))
    peer.start()
    group = dist.ProcessGroupGloo(store, 0, 2, PATIENCE)
    times = [
        (seconds_of(lambda: pair.push("broadcast", "timed")), seconds_of(lambda: broadcast_bare(group, buffer)))
        for _ in range(rounds + 1)
    ]
    peer.join()
    ours, bare = map(statistics.median, zip(*times[1:], strict=True))
    return ours, bare


def extra_mib(pair: Pair) -> list[float]:
    """How far a sync lifts the peak resident memory of the trainer, and of the server's largest process."""

    def peak(pid: int) -> float:
        return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1024

    server = psutil.Process(pair.process.pid)
    pids = [os.getpid(), max([server, *server.children()], key=lambda each: each.memory_info().rss).pid]
    pair.push("broadcast", "first")  # Until then, the server's weights may only be mapped from their file.
    for pid in pids:
        Path(f"/proc/{pid}/clear_refs").write_text("5")
    before = list(map(peak, pids))
    pair.push("broadcast", "measured")
    return [peak(pid) - then for pid, then in zip(pids, before, strict=True)]


def measure(how: Measure, launch: ServerSpec, bucket_mib: int) -> Sequence[float]:
    compute = device.choose("cpu", "float32")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    start_megatron(compute, Parallelism())
    trainer = make_trainer(launch.model, compute)
    with (
        tempfile.TemporaryDirectory() as scratch,
        Pair(trainer, launch, dict(os.environ), Path(scratch), bucket_mib * MIB) as pair,
    ):
        pair.connect("gloo")
        return how(pair)


def in_new_process(tunables: str, how: Measure, launch: ServerSpec, bucket_mib: int) -> Sequence[float]:
    """glibc reads its settings as a process starts. The server inherits them."""
    os.environ["GLIBC_TUNABLES"] = tunables
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, how, launch, bucket_mib).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sglang-python", help="without it, only the embedded engine is measured")
    parser.add_argument("--sglang-options", type=json.loads, default={}, help="a JSON object")
    parser.add_argument("--bucket-mib", type=int, nargs="+", default=[128, 512])
    parser.add_argument("--rounds", type=int, default=21)
    arguments = parser.parse_args()

    os.environ.update(torch_network(LOOPBACK) | python_path(os.environ))
    model = ModelSource.of("smollm2").fetch(weights=True)
    print(
        "| Server | Bucket, MiB | Sync, s | Bare broadcast, s | Ratio | Extra MiB: trainer | server |",
        "|---" * 7 + "|",
        sep="\n",
    )
    for engine in ["embedded", "sglang"] if arguments.sglang_python else ["embedded"]:
        launch = ServerSpec(
            engine, model, "cpu", "float32", python=arguments.sglang_python, options=arguments.sglang_options
        )
        for size in arguments.bucket_mib:
            # Time with a run's allocator settings, and memory without: they would keep a freed buffer resident.
            ours, bare = in_new_process(MALLOC_TUNING, partial(compare_time, rounds=arguments.rounds), launch, size)
            here, there = in_new_process(MALLOC_RELEASING, extra_mib, launch, size)
            print(
                f"| {engine} | {size} | {ours:.3f} | {bare:.3f} | {ours / bare:.2f} | {here:.0f} | {there:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
