"""Parses a data source: a file, a pattern, a Hub dataset, a prepared file, a built-in task or an environment."""

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal
from urllib.parse import unquote

from tandem.system.errors import did_you_mean
from tandem.system.paths import absolute

BUILTIN_TRAIN = "builtin:lookup"
BUILTINS = [
    name + end
    for name in ("lookup", "lookup-pairs", "arithmetic", "arithmetic-talks", "boxes", "pictures")
    for end in ("", "-eval")
]
DATA_FILE = re.compile(r"\.(jsonl?|ndjson|parquet|pq|csv|tsv)(\.gz)?$", re.IGNORECASE)
HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+(:[\w.-]+){0,2}")
SLICED = re.compile(r"(.*?)@?\[ *(-?\d+)? *: *(-?\d+)? *\]", re.DOTALL)
ENVIRONMENTS: dict[str, dict[str, Any]] = {
    "openenv": {"agent": "tandem.environments.openenv:play", "reward": "from_agent"},
    "reasoning-gym": {"agent": None, "reward": "tandem.environments.reasoning_gym:score"},
    "verifiers": {"agent": "tandem.environments.verifiers:play", "reward": "from_agent"},
}
"""The agent and the reward that come with each library's environments."""


@dataclass(frozen=True)
class EnvironmentName:
    """`LIBRARY:NAME[:PART][?KEY=VALUE&...]`, where the part is `train`, `eval` or `all`."""

    library: str
    name: str
    part: str
    options: dict[str, Any]

    @classmethod
    def parse(cls, text: str) -> "EnvironmentName":
        whole, _, query = text.partition("?")
        library, _, name = whole.partition(":")
        name, part = name.rsplit(":", 1) if name.endswith((":train", ":eval", ":all")) else (name, "train")
        if library == "openenv" and not re.fullmatch(r"https?://[^@\s/]+(/\S*)?", name):
            raise ValueError("should look like openenv:http://HOST:PORT, with no password")
        if library != "openenv" and not re.fullmatch(r"\w[\w/@.-]*", name):
            raise ValueError(f"should look like {library}:NAME, {library}:NAME:eval or {library}:NAME:all")
        options = {}
        for option in filter(None, query.split("&")):
            key, equals, value = map(unquote, option.partition("="))
            if not (key and equals):
                raise ValueError(f"should have options such as ?KEY=VALUE&KEY=VALUE, but has {option!r}")
            options[key] = value
            with suppress(ValueError):
                options[key] = json.loads(value.lower() if value in ("True", "False") else value)
        return cls(library, name, part, options)


@dataclass(frozen=True)
class Source:
    kind: Literal["file", "hub", "prepared", "builtin", "environment"]
    name: str
    start: int | None = None
    stop: int | None = None

    @classmethod
    def parse(cls, text: str) -> "Source":
        """Reads `OWNER/NAME` as a Hub dataset, unless that path exists here or ends like a data file."""
        start = stop = None
        if not os.path.lexists(text) and (sliced := SLICED.fullmatch(text)):
            text, (start, stop) = sliced[1], (int(each) if each else None for each in sliced.groups()[1:])
        kind, _, name = text.partition(":")
        if kind == "builtin":
            if name not in BUILTINS:
                raise ValueError(f"should be one of the built-in {', '.join(BUILTINS)}.{did_you_mean(name, BUILTINS)}")
            return cls("builtin", name, start, stop)
        if kind == "prepared":
            return cls("prepared", name, start, stop)
        if kind in ENVIRONMENTS:
            EnvironmentName.parse(text)
            return cls("environment", text, start, stop)
        if HUB_ID.fullmatch(text) and not (DATA_FILE.search(text) or os.path.lexists(text)):
            return cls("hub", text, start, stop)
        return cls("file", str(absolute(text)), start, stop)

    @property
    def rows_needed(self) -> int | None:
        """How many rows must be read from the start to cover the slice, or None if all of them."""
        return self.stop if self.stop and min(self.stop, self.start or 0) >= 0 else None

    def __str__(self) -> str:
        whole = f"{self.kind}:{self.name}" if self.kind in ("builtin", "prepared") else self.name
        bounds = ":".join("" if each is None else str(each) for each in (self.start, self.stop))
        return whole if bounds == ":" else f"{whole}@[{bounds}]"
