"""Records what a process spends its time on, as Trace Events for Perfetto. Nothing is recorded before `begin`."""

import itertools
import json
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

Event = dict[str, Any]

MAX_SPANS = 200_000

_spans: deque[tuple[str, float, float, dict[str, object]]] = deque(maxlen=0)


def begin() -> None:
    global _spans
    _spans = deque(_spans, maxlen=MAX_SPANS)


@contextmanager
def span(name: str, **facts: object) -> Iterator[None]:
    """Records the block's start and end. Spans may overlap in any way."""
    start = time.time()
    try:
        yield
    finally:
        _spans.append((name, start, time.time(), facts))


def events(process: str, number: int, since: float) -> list[Event]:
    """Converts the spans that ended after `since`. Slices must nest, so overlapping ones get separate tracks."""
    found: list[Event] = [{"ph": "M", "name": "process_name", "pid": number, "args": {"name": process}}]
    tracks: dict[tuple[str, int], tuple[int, float]] = {}
    for name, start, end, facts in sorted((each for each in list(_spans) if each[2] >= since), key=lambda e: e[1]):
        key = next(key for lane in itertools.count() if (key := (name, lane)) not in tracks or tracks[key][1] <= start)
        if key not in tracks:
            found.append({"ph": "M", "name": "thread_name", "pid": number, "tid": len(tracks), "args": {"name": name}})
        tracks[key] = (track := tracks.get(key, (len(tracks), 0))[0]), end
        times = {"ts": round(start * 1e6), "dur": max(0, round((end - start) * 1e6) - 1)}
        found.append({"ph": "X", "name": name, "pid": number, "tid": track, **times, "args": facts})
    return found


def from_torch(file: Path) -> Iterable[Event]:
    """Reads a trace of torch's profiler, and shifts its times to the wall clock."""
    trace = json.loads(file.read_bytes())
    base = trace.get("baseTimeNanoseconds", 0) / 1000
    return (event | {"ts": event["ts"] + base} if "ts" in event else event for event in trace["traceEvents"])
