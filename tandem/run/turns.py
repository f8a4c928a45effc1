"""Journals each turn and tool result of a batch's episodes as it finishes, until the batch itself is journalled.

The parts of a response that weight syncs have interrupted are kept as turns too.
"""

import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import orjson

from tandem.columns import LISTS, as_lists, flattened
from tandem.run.fence import Fence
from tandem.sample import Reply

Recorded = dict[str, Reply | str]
"""What an episode has been given so far, by the keys of its requests: turns, and tools' results as JSON."""
EpisodeId = tuple[int, int]
"""The number of an episode's group, and its index in the group."""
Entry = tuple[EpisodeId, str, Reply | str]


class TurnFiles:
    """A session appends lines of JSON to a file of its own for each step, so that a replaced one spoils nothing."""

    def __init__(self, fence: Fence) -> None:
        self._fence, self.folder = fence, fence.folder / "_turns"

    def append(self, step: int, entries: Sequence[Entry]) -> None:
        self._fence.check()
        path = self.folder / f"step_{step:07d}_{self._fence.drafts.name[-8:]}.jsonl"
        if not path.exists():
            self.folder.mkdir(exist_ok=True)
            self._fence.write(path, b"", durable=False)
        lines = [orjson.dumps([*where, _stored(value)], option=orjson.OPT_SERIALIZE_NUMPY) for *where, value in entries]
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_APPEND), "wb") as file:
            file.write(b"\n".join([b"", *lines]))  # The first break ends a line that a full disk cut.

    def read(self, step: int) -> defaultdict[EpisodeId, Recorded]:
        episodes = defaultdict[EpisodeId, Recorded](dict)
        for path in self.folder.glob(f"step_{step:07d}_*.jsonl"):
            for line in path.read_bytes().split(b"\n"):
                with suppress(ValueError):  # A crash cut the line short.
                    (group, index), key, stored = orjson.loads(line)
                    episodes[group, index][key] = stored if isinstance(stored, str) else _as_reply(**stored)
        return episodes


def _stored(value: object) -> object:
    if not isinstance(value, Reply):
        return value
    columns = {
        name: flattened(value.columns, name) if name in LISTS else (each.dtype.name, each)
        for name, each in value.columns.items()
    }
    return vars(value) | {"columns": columns}


def _as_reply(tokens: list, columns: dict, finish_reason: str, weight_version: str, later_versions: list) -> Reply:
    arrays = {name: np.array(each[1], each[0]) for name, each in columns.items() if name not in LISTS}
    arrays |= {name: as_lists(name, *map(np.array, each)) for name, each in columns.items() if name in LISTS}
    return Reply(np.array(tokens, np.int32), arrays, finish_reason, weight_version, list(map(tuple, later_versions)))
