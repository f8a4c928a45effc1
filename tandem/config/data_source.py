"""Parses a data source: a file, a pattern, a Hub dataset, a prepared file or a built-in task, with any slice."""

import os
import re
from dataclasses import dataclass
from typing import Literal

from tandem.system.errors import did_you_mean
from tandem.system.paths import absolute

BUILTIN_TRAIN = "builtin:lookup"
BUILTINS = [name + end for name in ("lookup", "arithmetic", "arithmetic-talks", "boxes") for end in ("", "-eval")]
DATA_FILE = re.compile(r"\.(jsonl?|ndjson|parquet|pq|csv|tsv)(\.gz)?$", re.IGNORECASE)
HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+(:[\w.-]+){0,2}")
SLICED = re.compile(r"(.*?)@?\[ *(-?\d+)? *: *(-?\d+)? *\]", re.DOTALL)


@dataclass(frozen=True)
class Source:
    kind: Literal["file", "hub", "prepared", "builtin"]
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
