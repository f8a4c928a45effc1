"""On one GPU with random weights: the trainer beside transformers with fused AdamW, the engine beside `generate`."""

import argparse
import gc
import os
import random
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers

from actors.compute import device
from actors.compute.device import Compute
from actors.doctor.fixtures import random_tokens
from actors.engine.decoder import Decoder
from actors.engine.protocol import SamplingParams
from actors.engine.scheduler import Generation, Scheduler
from actors.trainer.patches.setup import start_megatron
from actors.trainer.trainer import StepSettings, Trainer
from driver.settings.load import parse
from tandem.algorithms.presets import Algorithm
from tandem.config.schema import OptimizerConfig
from tandem.models.config import architecture_of
from tandem.models.flops import causal_pairs, forward_flops
from tandem.models.scripts import find_script
from tandem.planner.memory import gib
from tandem.planner.parallelism import Parallelism
from tandem.planner.planning import plan_layout
from tandem.sample import Sample
from tandem.system.environment import LOOPBACK, torch_network
from tandem.system.errors import as_command
from tandem.system.hardware import this_node

TINY = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 96, "moe_intermediate_size": 32}
TINY |= {"vocab_size": 320, "max_position_embeddings": 1024, "num_attention_heads": 8, "num_key_value_heads": 2}
SHORTER = 128
"""A rehearsal's models have TINY's sizes, and its sequences are so many times shorter."""


@dataclass(frozen=True)
class BatchShape:
    model: str
    num_prompts: int
    num_samples: int
    prompt: int
    response: int
    goal: float = 0
    changes: dict[str, Any] = field(default_factory=dict)

    @property
    def config(self) -> dict[str, Any]:
        script = find_script(self.model)
        assert script
        return script.config() | self.changes

    @property
    def length(self) -> int:
        return self.prompt + self.response

    def for_rehearsal(self) -> "BatchShape":
        return replace(
            self, num_prompts=2, prompt=self.prompt // SHORTER, response=self.response // SHORTER, changes=TINY
        )

    def batch(self) -> list[Sample]:
        def sample(group: int, n: int) -> Sample:
            response = random_tokens(self.response, 1000 * (group + 1) + n)
            return Sample.of_tokens(random_tokens(self.prompt, group), response, group, group, reward=n % 2)

        return [sample(group, n) for group in range(self.num_prompts) for n in range(self.num_samples)]


SHAPES = {
    "dense": BatchShape("qwen3-0.6B", 2, 4, 128, 16256, goal=2),
    "shared-prompts": BatchShape("qwen3-4B", 16, 8, 2048, 256, goal=3),
    "experts": BatchShape("qwen3-30B-A3B", 4, 8, 256, 3840, goal=3, changes={"num_hidden_layers": 4}),
}
GENERATED = BatchShape("qwen3-0.6B", 8, 8, 256, 512)


@dataclass(frozen=True)
class Measured:
    seconds: float
    peak_bytes: int
    setting: str
    flops: float = 0


def measure(step: Callable[[], object], rounds: int, setting: str) -> Measured:
    """The median, after a round that compiles and warms up."""
    seconds = []
    torch.cuda.reset_peak_memory_stats()
    for _ in range(1 + rounds):
        torch.cuda.synchronize()
        started = time.perf_counter()
        step()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    return Measured(statistics.median(seconds[1:]), torch.cuda.max_memory_allocated(), setting)


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def our_training(shape: BatchShape, compute: Compute, rounds: int) -> Measured:
    """With the layout and the budget that a run on this GPU would get."""
    model, batch = architecture_of(shape.config, shape.model), shape.batch()
    settings = {"model": shape.model, "rollout.engine": "embedded", "cluster.gpus_per_node": 1}
    settings |= {"data.max_tokens": shape.prompt, "rollout.max_tokens": shape.response}
    planned = plan_layout(parse([f"--{key}={value}" for key, value in settings.items()]).config, [this_node()], model)
    parallel, budget = planned.layout.parallel, planned.layout.token_budget
    trainer = Trainer(model, compute, parallel, OptimizerConfig(), StepSettings(Algorithm(), 1, budget, True, 9))
    for weight in trainer.policy.parameters():
        weight.data.normal_(std=0.02) if weight.dim() > 1 else weight.data.fill_(1)
    trainer.optimizer.megatron.reload_model_params()
    setting = f"{parallel.flags()}, {budget:,} tokens, planned {gib(planned.memory.total)} GiB"
    metrics: dict[str, Any] = {}
    measured = measure(lambda: metrics.update(trainer.train(batch, 1)), rounds, setting)
    return replace(measured, flops=metrics["flops"], setting=f"{setting}. {trainer.policy.description}")


def their_training(shape: BatchShape, compute: Compute, rounds: int) -> Measured:
    """All in bfloat16, which is its fastest, in the largest micro-batch that fits. It recomputes only if it must."""
    model = their_model(shape, compute).train()
    torch.backends.cuda.enable_cudnn_sdp(True)  # As torch has it by default, and as suits one fixed shape.
    adam = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)
    rows = [[*sample.prompt_tokens.tolist(), *sample.response_tokens.tolist()] for sample in shape.batch()]
    tokens = torch.tensor(rows, device=compute.device)

    def step() -> None:
        adam.zero_grad()
        for part in tokens.split(size):
            logits = model(part[:, :-1], use_cache=False, logits_to_keep=shape.response).logits
            torch.nn.functional.cross_entropy(logits.flatten(0, 1), part[:, shape.prompt :].flatten()).backward()
            del logits
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        adam.step()

    fed, architecture = shape.length - 1, architecture_of(shape.config, shape.model)
    flops = 3 * len(rows) * forward_flops(architecture, fed, causal_pairs(fed, fed), shape.response)
    for recomputes, size in ((recomputes, size) for recomputes in (False, True) for size in (16, 8, 4, 2, 1)):
        if recomputes:
            model.gradient_checkpointing_enable()
        try:
            setting = f"{min(size, len(rows))} sequences{', recomputing' * recomputes}"
            return replace(measure(step, rounds, setting), flops=flops)
        except torch.OutOfMemoryError:
            pass
        free_memory()
    raise torch.OutOfMemoryError(f"transformers can't train one sequence of {shape.model} on this GPU.")


def their_model(shape: BatchShape, compute: Compute) -> Any:
    config = transformers.AutoConfig.for_model(**shape.config)
    with torch.device("meta"):  # Drawing billions of weights on the host would take minutes.
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=compute.dtype)
    model.to_empty(device=compute.device).init_weights()
    return model


def generation(shape: BatchShape, compute: Compute, rounds: int) -> dict[str, Measured]:
    """All sequences at once and to their full length, with no server around either side."""
    model = their_model(shape, compute).eval()
    prompts = [sample.prompt_tokens.tolist() for sample in shape.batch()]
    options = {"do_sample": True, "top_k": 0, "min_new_tokens": shape.response, "max_new_tokens": shape.response}
    tokens, found = torch.tensor(prompts, device=compute.device), {}
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        scheduler = Scheduler(Decoder(Path(folder), compute))

    def ours() -> None:
        params = SamplingParams(max_new_tokens=shape.response)
        scheduler.add([Generation("", each, params, frozenset(), random.Random(n)) for n, each in enumerate(prompts)])
        while scheduler.busy:
            scheduler.step()

    def theirs() -> None:
        model.generate(tokens, attention_mask=torch.ones_like(tokens), cache_implementation=cache, **options)

    found["The embedded engine"] = measure(ours, rounds, "")
    for cache, name in (("dynamic", "`generate`"), ("static", "`generate`, compiled with a static cache")):  # noqa: B007
        found[name] = measure(theirs, rounds, "")
    return found


def show(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=[*SHAPES, "engine"], default=[*SHAPES, "engine"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rehearse", action="store_true", help="with tiny models, whose figures mean nothing")
    arguments = parser.parse_args()
    scaled = BatchShape.for_rehearsal if arguments.rehearse else replace

    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    os.environ.update(torch_network(LOOPBACK))
    compute = device.choose("cuda", "bfloat16")
    dist.init_process_group(compute.backend, store=dist.HashStore(), rank=0, world_size=1)
    start_megatron(compute, Parallelism())
    print(f"{compute}, with torch {torch.__version__} and transformers {transformers.__version__}\n")

    show("Shape", "Trainer", "Tokens/s", "Times faster", "Goal", "MFU", "Peak GiB", "With")
    show(*["---"] * 8)
    for name, shape in ((name, scaled(SHAPES[name])) for name in arguments.cases if name in SHAPES):
        num_tokens, baseline = shape.num_prompts * shape.num_samples * shape.length, 0.0
        for side, train in (("transformers", their_training), ("Tandem", our_training)):
            found = train(shape, device.choose("cuda", "bfloat16"), arguments.rounds)
            free_memory()
            ratio = (f"{baseline / found.seconds:.2f}", shape.goal) if baseline else ("", "")
            mfu, baseline = found.flops / found.seconds / compute.peak_flops, found.seconds
            show(
                name,
                side,
                f"{num_tokens / found.seconds:,.0f}",
                *ratio,
                f"{mfu:.1%}",
                gib(found.peak_bytes),
                found.setting,
            )

    if "engine" in arguments.cases:
        transformers.logging.set_verbosity_error()
        sides = generation(shape := scaled(GENERATED), compute, arguments.rounds)
        print()
        show("Generating", "Tokens/s", "Of the engine's time")
        show(*["---"] * 3)
        for name, found in sides.items():
            rate = shape.num_prompts * shape.num_samples * shape.response / found.seconds
            show(name, f"{rate:,.0f}", f"{found.seconds / next(iter(sides.values())).seconds:.2f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    with as_command():
        main()
