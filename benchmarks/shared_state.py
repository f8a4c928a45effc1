"""Times a Gated DeltaNet model's step on a long prompt with 8 answers, with the prompt computed once and 8 times."""

import argparse
import statistics
import time

from actors.compute.device import Compute
from actors.doctor import fixtures
from actors.trainer.trainer import Trainer
from benchmarks.lone_trainer import lone_trainer
from tandem.algorithms.presets import Algorithm
from tandem.batch.sharder import BatchSharder
from tandem.models.architecture import Architecture
from tandem.planner.parallelism import Parallelism
from tandem.sample import Sample

SIZES = {"num_hidden_layers": 4, "hidden_size": 512, "intermediate_size": 1792, "vocab_size": 8192}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 1, "linear_num_key_heads": 8, "linear_num_value_heads": 8}
"""One period of Qwen3.5-0.8B's layers, at half its width."""


class Unshared(Parallelism):
    def shares_prefix(self, model: Architecture) -> bool:
        return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt", type=int, default=2048)
    parser.add_argument("--answer", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    arguments = parser.parse_args()

    with lone_trainer(arguments.device, SIZES, "qwen3_5_text") as (trainer, compute):
        compare(trainer, compute, arguments)


def compare(trainer: Trainer, compute: Compute, arguments: argparse.Namespace) -> None:
    prompt, answers = fixtures.random_tokens(arguments.prompt, 0), range(1, 9)
    batch = [Sample.of_tokens(prompt, fixtures.random_tokens(arguments.answer, n), reward=n % 2) for n in answers]
    budget, layouts = arguments.prompt + 8 * arguments.answer, {"shared": Parallelism(), "unshared": Unshared()}
    seconds: dict[str, list[float]] = {name: [] for name in layouts}
    for _ in range(1 + arguments.rounds):  # The first round warms up.
        for name, parallel in layouts.items():
            [shard] = BatchSharder(Algorithm(), trainer.policy.architecture, parallel, budget).shard(batch)
            started, metrics = time.perf_counter(), trainer.train(shard, 1)
            seconds[name].append(time.perf_counter() - started)
            tokens, norm = metrics["computed_tokens"], metrics["grad_norm"]
            print(f"{name}: {seconds[name][-1]:.2f} s, {tokens:,} tokens, gradient norm {norm:.5f}", flush=True)
    shared, unshared = (statistics.median(each[1:]) for each in seconds.values())
    print(f"{compute}: {shared:.2f} s shared and {unshared:.2f} s unshared, a ratio of {unshared / shared:.2f}.")


if __name__ == "__main__":
    main()
