"""Runs the doctor's checks in order."""

import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers

from actors.compute import device
from actors.doctor import fixtures, serving, training
from actors.doctor.pair import Pair
from actors.doctor.report import Report
from actors.servers.process import ServerSpec
from actors.trainer.patches.setup import start_megatron
from tandem.models.config import read_architecture
from tandem.planner.parallelism import Parallelism

BUCKET_BYTES = 256 << 20


def examine(kind: str, scratch: Path, sglang: str | None, options: dict[str, Any]) -> int:
    """`sglang` is the path of SGLang's interpreter, if it is installed. Returns how many checks failed."""
    half, report = device.choose(kind, "bfloat16"), Report()
    dtype, length, limit = ("bfloat16", 256, 0.05) if half.on_gpu else ("float32", 16, 1e-4)
    compute = device.choose(kind, dtype)
    model = "the shape of Qwen2.5-0.5B" if half.on_gpu else "a tiny model"
    print(f"torch {torch.__version__}, {compute}, with {model}")
    print(f"Layers: {half.layers}.")
    transformers.logging.disable_progress_bar()
    dist.init_process_group(compute.backend, store=dist.HashStore(), rank=0, world_size=1)
    start_megatron(compute, Parallelism())
    folder = fixtures.save_model(scratch / "model", fixtures.QWEN_HALF_B if half.on_gpu else fixtures.TINY)

    report.check("attention kernel", training.attention, read_architecture(folder), half)
    report.check("trainer in bfloat16", training.gradient, folder, half)
    for family, sizes in fixtures.SPARSE.items():
        sparse = fixtures.save_model(scratch / family, sizes, family)
        report.check(f"{family} in bfloat16", training.gradient, sparse, half)
    trainer = fixtures.make_trainer(folder, compute)
    report.check("trainer speed", training.speed, trainer, length)
    report.check("trainer memory", training.memory, trainer, compute)

    for engine in ["embedded", "sglang"] if sglang else ["embedded"]:
        spec = ServerSpec(engine, folder, kind, dtype, colocated=True, python=sglang, options=options)
        trainer.offload.sleep()
        with report.trying(f"{engine} start"), Pair(trainer, spec, os.environ, scratch, BUCKET_BYTES) as pair:
            report.check(f"{engine} memory", serving.memory, pair, compute)
            for mode, name in (("handles", "handles"), ("disk", "disk"), ("broadcast", "gloo")):
                report.check(f"{engine} sync by {name}", serving.sync, pair, mode, "gloo", limit)
            report.check(f"{engine} speed", serving.speed, pair, length)

        if not compute.on_gpu or torch.cuda.device_count() < 2:
            report.line("skipped", f"{engine} sync by NCCL", "it needs two GPUs")
            continue
        env = os.environ | {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[1]}
        spec = ServerSpec(engine, folder, kind, dtype, python=sglang, options=options)
        with report.trying(f"{engine} start"), Pair(trainer, spec, env, scratch, BUCKET_BYTES) as pair:
            report.check(f"{engine} sync by NCCL", serving.sync, pair, "broadcast", "nccl", limit)
    if not sglang:
        report.line("skipped", "sglang", "it is not installed: `make setup-gpu`, or give --rollout.python")
    dist.destroy_process_group()
    return report.num_failed
