"""Times a GRPO step of Tandem beside one of TRL: the same model, prompts, cores, dtype and number of tokens."""

import argparse
import json
import statistics
import sys
from pathlib import Path

from actors.compute import device
from benchmarks import timed
from benchmarks.shapes import SHAPES, write_prompts
from benchmarks.subject import scratch_home
from benchmarks.timed import Timed, print_table
from driver.cluster import head
from driver.display.terminal import stage
from driver.prepare.conversion import converted
from driver.prepare.hub import ModelSource
from driver.settings.load import model_name
from tandem.batch.packing import pack_all
from tandem.models.config import read_architecture
from tandem.run.journal import read_batch

HEADER = ["Shape", "Skipping", "Step, s", "Times faster", "With our kernel in TRL"]
HEADER += ["Floor, s", "Of the floor", "Other work", "Start, s", "To step 10, s", "GiB"]


def floor_flops(run: Timed, model: Path) -> float:
    """The products of a step: what a group shares is generated once, and trained once if at all."""
    shape, totals = read_architecture(model), []
    for line in run.steps[1:]:
        samples = read_batch(run.folder / "rollouts", line["step"])
        totals.append(pack_all(samples).flops(shape) + line["flops"])
    return statistics.fmean(totals)


def response_tokens(run: Timed) -> float:
    """With those of tools, as TRL counts them."""
    batches = (read_batch(run.folder / "rollouts", line["step"]) for line in run.steps[1:])
    return statistics.fmean(sum(len(each.response_tokens) for each in batch) for batch in batches)


def other_share(run: Timed) -> float:
    """Of the steps' time, that in which no server has a request and the ranks don't compute."""
    steps = run.steps[1:]
    other = sum(line["server_idle"] * line["step_seconds"] - line["update_seconds"] for line in steps)
    return other / sum(line["step_seconds"] for line in steps)


def start_and_memory(run: Timed) -> list[str]:
    tenth = "".join(f"{line['time'] - run.started:.1f}" for line in run.steps[9:10])
    return [f"{run.start_up:.1f}", tenth, f"{run.peak_gib:.1f}"]


class Comparison:
    def __init__(self, arguments: argparse.Namespace, scratch: Path) -> None:
        self._arguments, self._scratch = arguments, scratch
        self._model = ModelSource.of(model_name(arguments.model)).fetch(weights=True)
        converted(self._model, stage)
        self._dtype = arguments.dtype or ("bfloat16" if arguments.gpu else "float32")
        self.rate = 0.0
        """The best so far, since a shared machine's varies."""
        self._ours: list[tuple[list[str], Timed, float]] = []
        self.theirs: list[list[str]] = []

    def add(self, name: str) -> None:
        prompts = write_prompts(name, self._scratch / f"{name}.jsonl", self._arguments.gsm8k)
        steps = self._arguments.steps or SHAPES[name].steps
        peers = [] if self._arguments.alone else self._peers(name, prompts, steps)
        for skip in (True, False):
            compute = device.choose("cuda" if self._arguments.gpu else "cpu", self._dtype)
            self.rate, run = max(self.rate, compute.peak_flops), self._tandem(name, prompts, steps, skip)
            if len(tokens := {response_tokens(run), *(each.mean("response_tokens") for each in peers)}) > 1:
                sys.exit(f"Tandem and TRL generated different numbers of tokens a step: {sorted(tokens)}.")
            seconds = run.mean("step_seconds")
            ratios = [*(f"{peer.mean('step_seconds') / seconds:.2f}" for peer in peers), "", ""][:2]
            cells = [name, "on" if skip else "off", f"{seconds:.2f}", *ratios]
            self._ours.append((cells, run, floor_flops(run, self._model)))
            phases = (f"{key} {run.mean(f'{key}_seconds'):.2f} s" for key in ("generate", "train", "sync"))
            print(*self.ours()[-1], *phases, sep=", ", file=sys.stderr)

    def ours(self) -> list[list[str]]:
        rows = []
        for cells, run, flops in self._ours:
            floor = flops / self.rate
            rows.append([*cells, f"{floor:.2f}", f"{run.mean('step_seconds') / floor:.2f}", f"{other_share(run):.1%}"])
            rows[-1] += start_and_memory(run)
        return rows

    def _peers(self, name: str, prompts: Path, steps: int) -> list[Timed]:
        """TRL at its best micro-batch size: as it comes, and on a CPU also with our matrix kernel."""
        arguments = self._arguments

        def run(kernel: str, size: int) -> Timed:
            flags = {"model": self._model, "shape": name, "prompts-file": prompts, "steps": steps, "dtype": self._dtype}
            flags |= {"micro-batch": size, "kernel": kernel, "device": "cuda" if arguments.gpu else "cpu"}
            flags |= {"options": json.dumps(arguments.trl), "lora": arguments.lora}
            found = timed.trl(self._scratch / f"{name}-trl-{kernel}-{size}", flags)
            self.theirs.append([name, kernel, str(size), f"{found.mean('step_seconds'):.2f}", *start_and_memory(found)])
            print("TRL", *self.theirs[-1], sep=", ", file=sys.stderr)
            return found

        sizes = arguments.trl_micro_batch or SHAPES[name].trl_micro_batches
        runs = {size: run("stock" if arguments.gpu else "Tandem's", size) for size in sizes}
        best = min(runs, key=lambda size: runs[size].mean("step_seconds"))
        return [runs[best]] if arguments.gpu else [run("stock", best), runs[best]]

    def _tandem(self, name: str, prompts: Path, steps: int, skip: bool) -> Timed:
        settings = SHAPES[name].settings(prompts) | {"model": self._model, "run.steps": steps, "data.shuffle": False}
        settings |= {"rollout.ignore_eos": True, "trainer.dtype": self._dtype, "trainer.skip_zero_advantage": skip}
        settings |= {"cluster.gpus_per_node": int(self._arguments.gpu), "lora.rank": self._arguments.lora or "null"}
        settings |= dict(each.split("=", 1) for each in self._arguments.settings)
        try:
            return timed.tandem(self._scratch / f"{name}-tandem-{skip}", settings)
        finally:
            head.down()  # Each run starts its own, and an idle one would take a little of the peer's cores.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="for Tandem, such as rollout.engine=sglang")
    parser.add_argument("--model", default="smollm2", help="as for `tandem run`")
    parser.add_argument("--gpu", action="store_true", help="each side gets one GPU, and Tandem serves with SGLang")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="defaults to bfloat16 on a GPU")
    parser.add_argument("--shapes", nargs="+", choices=list(SHAPES), default=list(SHAPES))
    parser.add_argument("--steps", type=int, help="instead of each shape's own number")
    parser.add_argument("--gsm8k", type=Path, help="GSM8K's train.jsonl; without it, the Hub's copy is used")
    parser.add_argument("--trl-micro-batch", type=int, nargs="+", help="instead of each shape's own sizes")
    parser.add_argument("--trl", type=json.loads, default={}, help="""more of GRPOConfig, as '{"use_vllm": true}'""")
    parser.add_argument("--lora", type=int, default=0, help="the rank of an adapter, which TRL gets through peft")
    parser.add_argument("--alone", action="store_true", help="leave TRL out")
    arguments = parser.parse_args()
    if arguments.steps is not None and arguments.steps < 2:
        parser.error("--steps must be at least 2, since the first step is not counted")
    if not all("=" in each for each in arguments.settings):
        parser.error("a setting is written as KEY=VALUE")
    with scratch_home() as scratch:
        comparison = Comparison(arguments, scratch)
        for name in arguments.shapes:
            comparison.add(name)
    print_table(["Shape", "TRL's products", "Micro-batch", "Step, s", *HEADER[-3:]], comparison.theirs)
    print_table(HEADER, comparison.ours())
    print(f"\nThe floors are at {comparison.rate / 1e9:,.0f} GFLOP/s.")


if __name__ == "__main__":
    main()
