"""Times the trainer's step with and without the `entropy` metric, in turn, on a model of SmolLM2-135M's shape."""

import argparse
import statistics
import time
from typing import Any

from actors.compute.device import Compute
from actors.doctor import fixtures
from benchmarks.lone_trainer import lone_trainer
from tandem.sample import Sample

SIZES = {"num_hidden_layers": 30, "hidden_size": 576, "intermediate_size": 1536, "vocab_size": 49152}
SIZES |= {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    arguments = parser.parse_args()

    with lone_trainer(arguments.device, SIZES) as (trainer, compute):
        compare(trainer, compute, arguments)


def compare(trainer: Any, compute: Compute, arguments: argparse.Namespace) -> None:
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


if __name__ == "__main__":
    main()
