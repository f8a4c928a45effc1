"""`metrics.jsonl`, and the numbers that go into it."""

import json
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tandem.sample import Sample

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
    lines = []
    for text in path.read_text().splitlines() if path.exists() else []:
        with suppress(json.JSONDecodeError):
            lines.append(json.loads(text))
    return lines


def summarize(samples: Sequence[Sample]) -> Metrics:
    rewards = [sample.reward for sample in samples if sample.reward is not None]
    return {
        "reward": statistics.fmean(rewards),
        "accuracy": statistics.fmean(reward >= 1 for reward in rewards),
        "reward_failures": len(samples) - len(rewards),
        "truncated": statistics.fmean(sample.finish_reason == "length" for sample in samples),
        "prompt_tokens": sum(len(sample.prompt_tokens) for sample in samples),
        "response_tokens": sum(len(sample.response_tokens) for sample in samples),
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
            yield
        finally:
            self._phases[f"{phase}_seconds"] = time.perf_counter() - start

    def read(self) -> Metrics:
        return self._phases | {"step_seconds": time.perf_counter() - self._start}
