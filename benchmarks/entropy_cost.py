"""Times the trainer's step with and without the `entropy` metric, in turn, on a model of SmolLM2-135M's shape."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch.distributed as dist

from actors.compute import device
from actors.doctor import fixtures
from actors.trainer.patches.setup import start_megatron
from tandem.planner.parallelism import Parallelism
from tandem.sample import Sample

SIZES = {"num_hidden_layers": 30, "hidden_size": 576, "intermediate_size": 1536, "vocab_size": 49152}
SIZES |= {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    arguments = parser.parse_args()

    compute = device.choose(arguments.device, "float32" if arguments.device == "cpu" else "bfloat16")
    dist.init_process_group(compute.backend, store=dist.HashStore(), rank=0, world_size=1)
    start_megatron(compute, Parallelism())
    with tempfile.TemporaryDirectory() as folder:
        trainer: Any = fixtures.make_trainer(fixtures.save_model(Path(folder), SIZES), compute, lr=0)
    prompt, gradient = fixtures.random_tokens(16, 0), trainer._passes.gradient
    batch = [Sample.of_tokens(prompt, fixtures.random_tokens(120, n), reward=n % 2) for n in range(1, 9)]

    def seconds(with_entropy: bool) -> float:
        trainer._passes.gradient = lambda *given, learns, entropy: gradient(*given, learns=learns, entropy=with_entropy)
        started = time.perf_counter()
        trainer.train(batch, 1)
        return time.perf_counter() - started

    orders = [(False, True), (True, False)] * (1 + arguments.rounds // 2)
    rounds = [{each: seconds(each) for each in order} for order in orders][2:]  # The first two warm up.
    costs = [each[True] / each[False] - 1 for each in rounds]
    error, step = statistics.stdev(costs) / len(costs) ** 0.5, statistics.median(each[False] for each in rounds)
    print(
        f"{compute}: a step of {step:.2f} s takes {statistics.fmean(costs):+.1%}, with a standard error of {error:.1%}."
    )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
