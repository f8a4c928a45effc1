"""Collects the data that the report shows for a run, from its folder alone."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from itertools import groupby
from typing import Any

from tandem.config.documents import read_document
from tandem.config.hidden import Hider
from tandem.report import excerpts
from tandem.run import batch_files, metrics
from tandem.run.folder import RunFolder
from tandem.run.status import status_of
from tandem.system.errors import InputError

Line = dict[str, Any]

MAX_POINTS, MAX_BATCHES = 1000, 24
NOT_CURVES = ("step", "attempt", "time", "flops")
PHASES = {"generate_seconds": "generating", "train_seconds": "training", "sync_seconds": "syncing weights"}


def summarize(folder: RunFolder, steps: Sequence[int] = ()) -> dict[str, Any]:
    """Includes the batches of `steps` in full or, without `steps`, the first groups of a selection of batches."""
    status, lines = status_of(folder), metrics.read(folder.metrics)
    attempts = _attempts(folder.record().get("attempts", []), lines, alive=bool(status.job_pid))
    return {
        "state": status.state,
        "error": status.error,
        "step": status.step,
        "steps": status.steps,
        "settings": _settings(folder),
        "curves": curves(lines),
        "seconds": seconds_spent(lines, attempts),
        "attempts": attempts,
        "batches": list(_batches(folder, steps)),
    }


def curves(lines: list[Line]) -> dict[str, list[list[float]]]:
    """Returns each metric's points: [step, value], or [last step, mean, min, max] where steps are merged."""
    # Steps later than the last line's were discarded by a restart, and may never be trained again.
    latest = {(line["step"], metrics.is_step(line)): line for line in lines if line["step"] <= lines[-1]["step"]}
    by_key = defaultdict(list)
    for (step, _), line in sorted(latest.items(), key=lambda each: each[0]):
        for key, value in line.items():
            if key not in NOT_CURVES and isinstance(value, int | float) and math.isfinite(value):
                by_key[key].append((step, value))
    return {key: _downsampled(points) for key, points in by_key.items()}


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


def _settings(folder: RunFolder) -> dict[str, str]:
    with suppress(InputError):  # A run that is starting has none yet.
        flat: dict[str, Any] = {}
        for name, value in read_document(folder.config_file).items():
            flat |= {f"{name}.{key}": each for key, each in value.items()} if isinstance(value, dict) else {name: value}
        return {key: _display_value(key, value) for key, value in flat.items() if value not in (None, [], {})}
    return {}


def _display_value(key: str, value: Any) -> str:
    """Hides every variable and hook argument, harmless or not, because reports get passed around."""
    if key.startswith(("env.", "hook_args.")):
        return "(hidden)"
    if key == "reward.add":
        return str({Hider().url(name): weight for name, weight in value.items()})
    return Hider().url(value) if key == "reward.name" else str(value)


def _batches(folder: RunFolder, wanted: Sequence[int]) -> Iterator[Line]:
    kept = batch_files.steps_in(folder.rollouts)
    if missing := [step for step in wanted if step not in kept]:
        has = f"steps {kept[0]} to {kept[-1]}" if kept else "no step"
        raise InputError(f"{folder.rollouts} has no step {missing[0]}. It has {has}.")
    stride = 2 ** math.ceil(math.log2(max(1, len(kept) / MAX_BATCHES)))  # The same steps stay as the run grows.
    spread = [step for step in kept if step % stride == 0 or step in (kept[0], kept[-1])]
    places = [(f"step {step}", folder.rollouts, step) for step in wanted or spread]
    for held_out in [] if wanted else [folder.rollouts / "_eval", *sorted(folder.rollouts.glob("_eval/*/"))]:
        name = "held out" if held_out.parent == folder.rollouts else held_out.name
        steps = batch_files.steps_in(held_out)
        places += [(f"{name}, step {step}", held_out, step) for step in sorted({*steps[:1], *steps[-1:]})]
    for title, place, step in places:
        if groups := excerpts.of_step(place, step, excerpts.AMPLE if wanted else excerpts.BRIEF):
            yield {"title": title, "trained": place == folder.rollouts, "groups": list(map(asdict, groups))}
