"""Reads and writes `metrics.jsonl`, and times the phases of a step."""

import json
import statistics
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from tandem.run import trace

Metrics = dict[str, float]
Line = dict[str, Any]
"""A line of `metrics.jsonl`."""


def append(path: Path, line: Line) -> None:
    with path.open("a+b") as file:
        if file.tell():
            file.seek(-1, 2)
            if file.read(1) != b"\n":  # A crash cut the last line short. Its step will be trained again.
                file.seek(0)
                file.truncate(file.read().rfind(b"\n") + 1)
        file.write(json.dumps(line).encode() + b"\n")


def read(path: Path) -> list[Line]:
    return read_from(path, 0)[0]


def read_from(path: Path, offset: int) -> tuple[list[Line], int]:
    """Returns the complete lines after `offset` bytes, and the offset of the next line."""
    lines, text = [], b""
    with suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(offset)
        text = file.read()
    for each in text.split(b"\n")[:-1]:
        with suppress(ValueError):
            if isinstance(line := json.loads(each), dict) and isinstance(line.get("step"), int):
                lines.append(line)
    return lines, offset + text.rfind(b"\n") + 1


def is_step(line: Line) -> bool:
    """Says whether the line is a training step's, and not an evaluation's."""
    return "step_seconds" in line


def latest(lines: list[Line]) -> list[Line]:
    """Returns the lines that count, in order: each step's last, and then its last evaluation."""
    # Steps later than the last line's were discarded by a restart, and may never be trained again.
    found = {(line["step"], not is_step(line)): line for line in lines if line["step"] <= lines[-1]["step"]}
    return [found[place] for place in sorted(found)]


class Delay(NamedTuple):
    """The time from the last new step before a fault to the first one after it, less the usual time of a step."""

    before: Line
    after: Line
    seconds: float


def delays(lines: list[Line], stopped: Collection[int]) -> tuple[list[Delay], float]:
    """Returns what faults have cost, and the whole time between new steps. `stopped` attempts ended on purpose."""
    usual, with_fault, newest, had_fault = list[float](), list[Delay](), None, False
    for line in (each for each in lines if is_step(each) and "time" in each):
        had_fault |= "recoveries" in line
        if newest and line["step"] <= newest["step"]:
            continue
        is_restart = newest and line["attempt"] != newest["attempt"]
        if newest and not (is_restart and newest["attempt"] in stopped):
            if is_restart or had_fault:
                with_fault.append(Delay(newest, line, line["time"] - newest["time"]))
            else:
                usual.append(line["time"] - newest["time"])
        newest, had_fault = line, False
    if not sum(usual):
        return [], 0
    step_seconds, total = statistics.median(usual), sum(usual) + sum(each.seconds for each in with_fault)
    return [each._replace(seconds=max(0, each.seconds - step_seconds)) for each in with_fault], total


def lost_fraction(lines: list[Line], stopped: Collection[int]) -> float | None:
    found, total = delays(lines, stopped)
    return sum(each.seconds for each in found) / total if total else None


def eval_key(set_name: str, key: str) -> str:
    return f"eval/{set_name}/{key}" if set_name else f"eval/{key}"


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
