"""`metrics.jsonl`, and the numbers that go into it."""

import json
import math
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tandem.run import trace
from tandem.sample import Sample, step_of

Metrics = dict[str, float]


def append(path: Path, line: dict[str, Any]) -> None:
    with path.open("a+b") as file:
        if file.tell():
            file.seek(-1, 2)
            if file.read(1) != b"\n":  # A crash cut the last line short. Its step will be trained again.
                file.seek(0)
                file.truncate(file.read().rfind(b"\n") + 1)
        file.write(json.dumps(line).encode() + b"\n")


def read(path: Path) -> list[dict[str, Any]]:
    return read_from(path, 0)[0]


def read_from(path: Path, offset: int) -> tuple[list[dict[str, Any]], int]:
    """The whole lines after so many bytes, and where the next one begins."""
    lines, text = [], b""
    with suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(offset)
        text = file.read()
    for each in text.split(b"\n")[:-1]:
        with suppress(ValueError):
            if isinstance(line := json.loads(each), dict) and isinstance(line.get("step"), int):
                lines.append(line)
    return lines, offset + text.rfind(b"\n") + 1


def is_step(line: dict[str, Any]) -> bool:
    """Otherwise it is an evaluation."""
    return "step_seconds" in line


def eval_key(set_name: str, key: str) -> str:
    return f"eval/{set_name}/{key}" if set_name else f"eval/{key}"


def summarize(samples: Sequence[Sample]) -> Metrics:
    """A part of the reward is averaged over the samples that have it."""
    rewards = [sample.reward for sample in samples if sample.reward is not None]
    parts = defaultdict(list)
    for name, value in (each for sample in samples for each in sample.parts.items()):
        parts[name if name == "accuracy" else f"reward/{name}"].append(value)
    return {
        "reward": statistics.fmean(rewards),
        **{name: statistics.fmean(values) for name, values in parts.items()},
        "reward_failures": len(samples) - len(rewards),
        "response_length": statistics.fmean(sample.num_own for sample in samples),
        "truncated": statistics.fmean(sample.finish_reason == "length" for sample in samples),
        **count_tokens(samples),
    }


def count_tokens(samples: Sequence[Sample]) -> Metrics:
    """What stands between the model's turns counts as prompt."""
    own = sum(sample.num_own for sample in samples)
    total = sum(len(sample.prompt_tokens) + len(sample.response_tokens) for sample in samples)
    return {"prompt_tokens": total - own, "response_tokens": own}


def staleness(samples: Sequence[Sample], trained: int) -> Metrics:
    """How many steps the weights that sampled a token are behind those of step `trained`."""
    ages: Counter[int] = Counter()
    for sample in (each for each in samples if each.weight_version):
        ends = [*(first for first, _ in sample.later_versions), len(sample.response_tokens)]
        for (first, version), end in zip(sample.versions, ends, strict=True):
            ages[trained - step_of(version)] += end - first
    return {"staleness": statistics.fmean(ages, list(ages.values())), "max_staleness": max(ages)}


def pass_at_k(samples: Sequence[Sample]) -> Metrics:
    """The unbiased estimate of Chen et al. (2021), for powers of 2 and for all samples. A failed one is left out."""
    right = defaultdict(list)
    for sample in samples:
        if sample.reward is not None:
            right[sample.group].append(sample.parts["accuracy"] >= 1)
    most = max(map(len, right.values()))
    return {
        f"pass@{k}": statistics.fmean(
            1 - math.comb(each.count(False), k) / math.comb(len(each), k) for each in right.values() if len(each) >= k
        )
        for k in range(1, most + 1)
        if most > 1 and (k == most or k.bit_count() == 1)
    }


class Stopwatch:
    """Times one step, from its creation, and the named phases in it."""

    def __init__(self) -> None:
        self._start = time.perf_counter()
        self._phases: Metrics = {}

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            with trace.span(phase):
                yield
        finally:
            self._phases[f"{phase}_seconds"] = time.perf_counter() - start

    def read(self) -> Metrics:
        return self._phases | {"step_seconds": time.perf_counter() - self._start}
