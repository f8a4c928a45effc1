"""Spells out a sweep: a folder and a command line for each combination of values."""

import hashlib
import itertools
import json
import math
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from driver.api.inputs import config_of
from driver.settings.load import as_flag
from tandem.run.folder import RunFolder
from tandem.system.errors import InputError

MAX_RUNS, MAX_NAME_CHARS = 256, 40
Over = Mapping[str, Sequence[str]]
"""The values of each key that varies, as text."""


@dataclass(frozen=True)
class Grid:
    folder: Path
    runs: dict[str, list[str]]
    """The arguments of each run, by the name of its folder."""

    @classmethod
    def of(cls, arguments: Sequence[str], over: Over) -> "Grid":
        _check(over)
        base = _without(arguments, over.keys())
        first = [as_flag(key, values[0]) for key, values in over.items()]
        config, folder = config_of([*base, *first]), sweep_folder([*base, *first])
        for key in ("export", "hub_repo"):
            if getattr(config.checkpoint, key):
                raise InputError(f"A sweep's runs can't share checkpoint.{key}. Leave it out, and use their `hf/`.")
        if _without(base, ["run.on_failure"]) == base:  # Servers that wait for a restart would keep the next run out.
            base.append("--run.on_failure=free")
        base = [*_without(base, ["run.dir"]), *[f"--wandb.group={folder.name}"] * (not config.wandb.group)]
        labels, runs = _labels(over), {}
        for values in itertools.product(*over.values()):
            name = "_".join(f"{label}-{_as_name(value)}" for label, value in zip(labels, values, strict=True))
            runs[name] = [*base, *map(as_flag, over, values), f"--run.dir={folder / name}"]
        return cls(folder, runs)


def sweep_folder(arguments: Sequence[str]) -> Path:
    """Returns `--run.dir` if that is given, or else the folder that one run would have, with `-sweep`."""
    folder = config_of(arguments).run.dir
    if _without(arguments, ["run.dir"]) == list(arguments):
        folder = folder.with_name(f"{folder.name}-sweep")
    if RunFolder(folder).record_file.exists():
        raise InputError(f"{folder} holds one run, and a sweep needs a folder for its runs. Give another --run.dir.")
    return folder


def read_over(texts: Sequence[str]) -> Over:
    """Parses each `KEY=A,B`. Values with commas in them are given as a JSON list."""
    over = {}
    for key, _, text in (each.removeprefix("--").partition("=") for each in texts):
        if key in over:
            raise InputError(f"--over has {key} twice. Give all its values at once, as {key}=A,B.")
        try:
            values = json.loads(text) if text.startswith("[") else [each.strip() for each in text.split(",")]
        except ValueError:
            values = [""]
        if not key or "" in values:
            raise InputError(f"--over {key} should look like KEY=A,B, or have a JSON list after the `=`.")
        over[key] = [each if isinstance(each, str) else json.dumps(each) for each in values]
    return over


def _check(over: Over) -> None:
    if not over:
        raise InputError("Nothing varies. Give --over KEY=A,B for each key that does, such as --over run.seed=0,1.")
    for key, values in over.items():
        if key in ("run.dir", "run.tag"):
            raise InputError(f"A sweep names its runs itself, so {key} can't vary.")
        if not values or len(set(values)) < len(values):
            raise InputError(f"The values of {key} should be one or more, and each of them once.")
    if (size := math.prod(map(len, over.values()))) > MAX_RUNS:
        raise InputError(f"The sweep has {size:,} runs, and the limit is {MAX_RUNS}.")


def _labels(over: Over) -> list[str]:
    """Names each key by its last word, or by all of them where that says too little."""
    last = Counter(key.rpartition(".")[2] for key in over) + Counter(["name"])
    return [_as_name(short if last[short := key.rpartition(".")[2]] == 1 else key) for key in over]


def _as_name(value: str) -> str:
    """A value that is changed to fit a folder's name gets a digest, so that it meets no other."""
    name = re.sub(r"[^\w.+-]+", "-", re.split("[/:]", value.rstrip("/"))[-1])[:MAX_NAME_CHARS]
    return name if name == value else f"{name}-{hashlib.sha256(value.encode()).hexdigest()[:6]}"


def _without(arguments: Sequence[str], keys: Collection[str]) -> list[str]:
    kept, is_dropped = [], False
    for word in arguments:
        if word.startswith("--"):
            flag, equals, _ = word[2:].partition("=")
            kept += [word] * (flag not in keys)
            is_dropped = flag in keys and not equals
        else:
            kept += [word] * (not is_dropped)
            is_dropped = False
    return kept
