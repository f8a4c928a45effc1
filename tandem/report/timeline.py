"""Tells from a run's metrics what the trainer and the servers did at each moment, and what each fault cost."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from tandem.run import metrics
from tandem.run.metrics import Line
from tandem.run.status import ended_on_purpose

Phases = list[tuple[str, float]]
"""What one side did, in order, each with its seconds."""
COLUMNS, LONGEST_DOWN = 400, 0.1
"""The time between a fault and the next attempt is drawn as this share of the run's work at most."""


def timeline(lines: list[Line], attempts: list[Line]) -> Line | None:
    """Divides the run into equal columns, and gives each side's share of each, in percent, by what it did."""
    if not (spans := list(_spans(lines, attempts))):
        return None
    ends = np.cumsum([sum(seconds for _, seconds in trainer) for _, trainer, _ in spans])
    if not (total := float(ends[-1])):
        return None
    edges, sides = np.linspace(0, total, COLUMNS + 1), {}
    by_side = {"trainer": [phase for _, trainer, _ in spans for phase in trainer]}
    if any(map(_generates, lines)):
        by_side["servers"] = [phase for _, _, servers in spans for phase in servers]
    for side, phases in by_side.items():
        names, seconds = np.array([name for name, _ in phases]), np.array([each for _, each in phases])
        clock = np.append(0, seconds.cumsum())
        so_far = {name: np.append(0, (seconds * (names == name)).cumsum()) for name in dict.fromkeys(names.tolist())}
        shares = {name: np.diff(np.interp(edges, clock, each)) * 100 * COLUMNS / total for name, each in so_far.items()}
        sides[side] = {name: each.round().astype(int).tolist() for name, each in shares.items() if each.any()}
    at = np.minimum(ends.searchsorted(edges[:-1] + total / COLUMNS / 2), len(spans) - 1)
    return {"seconds": total, "steps": [spans[each][0] for each in at], "sides": sides}


def faults(lines: list[Line], attempts: list[Line], recorded: list[Line]) -> list[Line]:
    ends, found = {each["number"]: each["end"] for each in attempts}, []
    for before, after, seconds in metrics.delays(lines, ended_on_purpose(attempts))[0]:
        place = (before["attempt"], before["step"]), (after["attempt"], after["step"])
        told = [each["what"] for each in recorded if place[0] < (each["attempt"], each["step"]) <= place[1]]
        ended = [ends.get(number, "") for number in range(before["attempt"], after["attempt"])]
        causes = [*(each for each in ended if not any(each in text for text in told)), *told]
        found.append({"step": after["step"], "what": " ".join(causes) or "See logs/job.log.", "seconds": seconds})
    return found


def _spans(lines: list[Line], attempts: list[Line]) -> Iterator[tuple[int, Phases, Phases]]:
    """Yields consecutive spans of time, each with its step and the phases of the trainer and of the servers."""
    by_attempt, stopped, newest, clock = defaultdict(list), ended_on_purpose(attempts), 0, None
    for line in lines:
        by_attempt[line.get("attempt")].append(line)
    longest_down = LONGEST_DOWN * sum(line.get("step_seconds", 0) for line in lines)
    for attempt in attempts:
        if clock is not None:
            down = [("down", min(longest_down, max(0, attempt["began"] - clock)))]
            yield newest, down, down
        clock, between = attempt["began"], "starting"
        for line in by_attempt[attempt["number"]]:
            timed = line.get("step_seconds", 0) + line.get("eval/seconds", 0)
            untimed = [(between, max(0, line["time"] - timed - clock))]
            yield line["step"], untimed, untimed
            if metrics.is_step(line):
                yield line["step"], *_phases(line, is_retrained=line["step"] <= newest)
                newest = max(newest, line["step"])
            else:
                yield line["step"], [("waiting for the servers", timed)], [("evaluating", timed)]
            clock, between = line["time"], "saving and other"
        clock = None if attempt["number"] in stopped else clock


def _generates(line: Line) -> bool:
    return "reward" in line or "server_idle" in line


def _phases(line: Line, *, is_retrained: bool) -> tuple[Phases, Phases]:
    """Only the amount of overlap and of the servers' work is known. They are drawn last and first in their phase."""
    whole, sync = line["step_seconds"], line.get("sync_seconds", 0)
    waiting = max(0, line.get("generate_seconds", 0) - line.get("overlap_seconds", 0))
    busy = min(whole - sync, whole * (1 - line["server_idle"])) if "server_idle" in line else waiting
    training = "training again" if is_retrained else "training"
    trainer = [("waiting for the servers" if _generates(line) else "saving and other", waiting)]
    trainer += [(training, whole - sync - waiting), ("syncing weights", sync)]
    return trainer, [("generating", busy), ("waiting for the trainer", whole - sync - busy), ("syncing weights", sync)]
