"""Writes environments' rows to files. It runs the environments' code, so the driver starts it as a process."""

import hashlib
import importlib
import json
import sys
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from tandem.config.data_source import EnvironmentName, Source
from tandem.system.errors import InputError
from tandem.system.publish import writing

HELD_OUT_ONE_IN = 10
DEFAULT_ROWS = {"train": 10_000, "all": 10_000, "eval": 200}
"""The number of rows taken from an endless environment, unless a slice says how many."""

Item = tuple[str, dict[str, Any]]
"""A text that identifies a task, and the task's row."""


class Items(NamedTuple):
    each: Iterable[Item]
    is_endless: bool


def rows_of(source: Source) -> Iterator[dict[str, Any]]:
    """An item's own contents decide whether it is held out, so no size, order or option puts it in both parts."""
    named = EnvironmentName.parse(source.name)
    adapter = importlib.import_module(f"tandem.environments.{named.library.replace('-', '_')}")
    items, is_endless = adapter.items(named.name, named.options)
    num_rows = source.rows_needed or (DEFAULT_ROWS[named.part] if is_endless else None)
    if num_rows:  # An endless environment may have nothing for this part.
        items = islice(items, 1000 + 10 * HELD_OUT_ONE_IN * num_rows)
    return islice((row for identity, row in items if named.part in ("all", _part_of(identity))), num_rows)


def _part_of(identity: str) -> str:
    return "train" if int.from_bytes(hashlib.sha256(identity.encode()).digest()) % HELD_OUT_ONE_IN else "eval"


def main(folder: str, *sources: str) -> None:
    """Writes N.rows for the Nth source, or else the reason as N.refused, or as N.unreachable if its server is down."""
    sys.path.append(str(Path.cwd()))
    for number, source in enumerate(sources):
        try:
            with writing(Path(folder, f"{number}.rows")) as file:
                file.writelines(f"{json.dumps(row)}\n".encode() for row in rows_of(Source.parse(source)))
        except InputError as error:
            is_down = isinstance(error.__cause__, OSError)
            Path(folder, f"{number}.{'unreachable' if is_down else 'refused'}").write_text(str(error))
            if not is_down:
                return


if __name__ == "__main__":
    main(*sys.argv[1:])
