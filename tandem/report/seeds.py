"""Merges the runs that differ only in their seed, into a mean and a standard deviation."""

import json
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from tandem.report.summary import MAX_POINTS, saved_settings, shown_settings, values_by_key
from tandem.run import metrics
from tandem.run.folder import RunFolder

OF_ONE_RUN = ("run.seed", "run.dir", "run.tag", "wandb.name")
HELD_OUT = re.compile(r"eval/(.*/)?(accuracy|loss)")
LAST_SHARE = 0.1
"""A training metric's final value is its mean over this share of the steps."""


def over_seeds(folders: Sequence[RunFolder], *, always: bool = False) -> list[dict[str, Any]]:
    """Returns each configuration's curves and final values. Without `always`, only if one has several seeds."""
    groups, settings = defaultdict(list), {folder: saved_settings(folder) for folder in folders}
    repeats = defaultdict[tuple[str, Any], int](int)
    for folder, own in filter(lambda each: each[1], settings.items()):
        others = json.dumps({key: each for key, each in own.items() if key not in OF_ONE_RUN}, default=str)
        repeats[others, own.get("run.seed")] += 1  # A second run with the same seed is no further seed.
        groups[others, repeats[others, own.get("run.seed")]].append(folder)
    if not (always or any(len(group) > 1 for group in groups.values())):
        return []
    firsts = [settings[group[0]] for group in groups.values()]
    keys = dict.fromkeys(key for each in firsts for key in each if key not in OF_ONE_RUN)
    varied = [key for key in keys if any(each.get(key) != firsts[0].get(key) for each in firsts)]
    return [_merged(group, varied) for group in groups.values()]


def as_text(folders: Sequence[RunFolder]) -> str:
    merged = over_seeds(folders, always=True)
    keys = list(dict.fromkeys(key for each in merged for key in each["final"]))
    table = [["", "finished", *keys]]
    for each in merged:
        table.append([each["name"], f"{each['finished']} of {each['runs']}", *(each["final"].get(k, "") for k in keys)])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)


def _merged(group: list[RunFolder], varied: list[str]) -> dict[str, Any]:
    by_step = defaultdict[str, defaultdict[int, list[float]]](lambda: defaultdict(list))
    final, finished = defaultdict[str, list[float]](list), [each.record()["state"] == "finished" for each in group]
    for folder, is_finished in zip(group, finished, strict=True):
        found = values_by_key(metrics.read(folder.metrics))
        trained = "reward" if "reward" in found else "loss"
        for key, points in found.items():
            for step, value in points:
                by_step[key][step].append(value)
            if is_finished and (key == trained or HELD_OUT.fullmatch(key)):
                last = points[-math.ceil(LAST_SHARE * len(points)) :] if key == trained else points[-1:]
                final[key].append(statistics.fmean(value for _, value in last))
    shown = shown_settings(group[0])
    return {
        "name": ", ".join(f"{key} {shown.get(key, 'null').rpartition('/')[2]}" for key in varied) or "all",
        "runs": len(group),
        "finished": sum(finished),
        "final": {key: _with_spread(values) for key, values in final.items()},
        "curves": {key: _band(each) for key, each in by_step.items()},
    }


def _band(by_step: dict[int, list[float]]) -> list[list[float]]:
    """Returns [step, mean, mean less the deviation, mean plus it]. Where steps are merged, each is their mean."""
    steps, points = sorted(by_step), []
    size = math.ceil(len(steps) / MAX_POINTS)
    for own in (steps[start : start + size] for start in range(0, len(steps), size)):
        mean, spread = (statistics.fmean(of(by_step[step]) for step in own) for of in (statistics.fmean, _deviation))
        points.append([own[-1], *(float(f"{each:.5g}") for each in (mean, mean - spread, mean + spread))])
    return points


def _deviation(values: list[float]) -> float:
    """The same as `statistics.stdev`, whose exact fractions would take most of a sweep's report."""
    mean = sum(values) / len(values)
    return math.sqrt(sum((each - mean) ** 2 for each in values) / max(1, len(values) - 1))


def _with_spread(values: list[float]) -> str:
    return f"{statistics.fmean(values):.3f}" + f" ± {_deviation(values):.3f}" * (len(values) > 1)
