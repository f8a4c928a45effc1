"""Collects the data that the report shows for a run, from its folder alone."""

import math
import statistics
from collections import Counter, defaultdict
from contextlib import suppress
from itertools import groupby
from typing import Any

from tandem.config.documents import read_document
from tandem.config.hidden import Hider
from tandem.report.samples import SELECTION, Wanted, samples_of
from tandem.report.timeline import faults, timeline
from tandem.run import metrics
from tandem.run.folder import RunFolder
from tandem.run.metrics import Line
from tandem.run.status import status_of
from tandem.system.errors import InputError

MAX_POINTS = 1000
NOT_CURVES = ("step", "attempt", "time", "flops")
PHASES = {"generate_seconds": "generating", "train_seconds": "training", "sync_seconds": "syncing weights"}


def summarize(folder: RunFolder, wanted: Wanted = SELECTION, num_runs: int = 1) -> dict[str, Any]:
    """A page with many runs shows fewer samples of each."""
    status, lines, record = status_of(folder), metrics.read(folder.metrics), folder.record()
    attempts = _attempts(record.get("attempts", []), lines, alive=bool(status.job_pid))
    return {
        "state": status.state,
        "error": status.error,
        "step": status.step,
        "steps": status.steps,
        "settings": shown_settings(folder),
        "curves": curves(lines),
        "seconds": seconds_spent(lines, attempts),
        "attempts": attempts,
        "timeline": timeline(lines, attempts),
        "faults": faults(lines, attempts, record.get("faults", [])),
        **samples_of(folder, wanted, num_runs),
    }


def values_by_key(lines: list[Line]) -> dict[str, list[tuple[int, float]]]:
    by_key = defaultdict(list)
    for line in metrics.latest(lines):
        for key, value in line.items():
            if key not in NOT_CURVES and isinstance(value, int | float) and math.isfinite(value):
                by_key[key].append((line["step"], value))
    return by_key


def curves(lines: list[Line]) -> dict[str, list[list[float]]]:
    """Returns each metric's points: [step, value], or [last step, mean, min, max] where steps are merged."""
    return {key: _downsampled(points) for key, points in values_by_key(lines).items()}


def seconds_spent(lines: list[Line], attempts: list[Line]) -> dict[str, float]:
    """Splits the attempts' time by phase. The time between two attempts is not counted."""
    spent, trained = Counter[str](), set[int]()
    clocks, first = {each["number"]: each["began"] for each in attempts}, {each["number"] for each in attempts}
    for line in lines:
        timed, attempt = line.get("step_seconds", 0) + line.get("eval/seconds", 0), line.get("attempt")
        if attempt in clocks:
            untimed = max(0, line["time"] - timed - clocks[attempt])
            spent["starting" if attempt in first else "saving and other"] += untimed
            clocks[attempt], first = line["time"], first - {attempt}
        if not metrics.is_step(line):
            spent["evaluating"] += timed
        elif line["step"] in trained:
            spent["training again"] += timed
        else:
            trained.add(line["step"])
            spent.update({name: line.get(key, 0) for key, name in PHASES.items()})
    return {name: round(seconds, 2) for name, seconds in spent.items() if seconds}


def _downsampled(points: list[tuple[int, float]]) -> list[list[float]]:
    size, sampled = math.ceil(len(points) / MAX_POINTS), []
    for start in range(0, len(points), size):
        steps, values = zip(*points[start : start + size], strict=True)
        shown = values if size == 1 else (statistics.fmean(values), min(values), max(values))
        sampled.append([steps[-1], *(float(f"{each:.5g}") for each in shown)])
    return sampled


def _attempts(recorded: list[Line], lines: list[Line], *, alive: bool) -> list[Line]:
    trained = groupby(filter(metrics.is_step, lines), lambda line: line.get("attempt"))
    steps = {number: [line["step"] for line in group] for number, group in trained}
    return [
        {"end": "Running." if alive and each is recorded[-1] else "Killed, or its machine was lost."}
        | each
        | {"steps": [min(done), max(done)] if (done := steps.get(each["number"])) else None}
        for each in recorded
    ]


def saved_settings(folder: RunFolder) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    with suppress(InputError):  # A run that is starting has none yet.
        for name, value in read_document(folder.config_file).items():
            flat |= {f"{name}.{key}": each for key, each in value.items()} if isinstance(value, dict) else {name: value}
    return flat


def shown_settings(folder: RunFolder) -> dict[str, str]:
    return {
        key: _display_value(key, each) for key, each in saved_settings(folder).items() if each not in (None, [], {})
    }


def _display_value(key: str, value: Any) -> str:
    """Hides every variable and hook argument, harmless or not, because reports get passed around."""
    if key.startswith(("env.", "hook_args.")):
        return "(hidden)"
    if key == "reward.add":
        return str({Hider().url(name): weight for name, weight in value.items()})
    return Hider().url(value) if key == "reward.name" else str(value)
