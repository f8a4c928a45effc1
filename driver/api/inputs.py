"""Turns settings that are Python objects into flags. Functions and rows become files in the run's `inputs/`."""

import hashlib
import io
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pydantic_core import PydanticSerializationError, to_json

from driver.api.functions import name_for
from driver.launchers.site import split_site_flags
from driver.settings.launchers import LAUNCHERS
from driver.settings.load import SECTIONS, TASK_KEYS, as_flag, parse
from tandem.config.schema import Config
from tandem.system.errors import InputError, naming_bad_paths
from tandem.system.publish import write_file

Settings = Mapping[str, Any]
"""Values by dotted key, or in nested dicts as in a YAML file."""
Experiment = str | os.PathLike[str] | None


def config_of(arguments: Sequence[str]) -> Config:
    return parse(split_site_flags(arguments)[1]).config


def flags_of(settings: Settings, folder: Path | None) -> list[str]:
    """Saves the functions and rows in `folder`. Without one, they get made-up names, which is enough to parse."""
    if not isinstance(settings, Mapping):
        raise InputError(f'The settings should be a dict, such as {{"model": "qwen"}}, and not {settings!r:.60}.')
    return [as_flag(key, _plain(key, value, folder)) for key, value in _flattened(settings, "")]


def _flattened(settings: Settings, prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        key = f"{prefix}{name}"
        is_task = f"{key}." in TASK_KEYS or (key.startswith(tuple(TASK_KEYS)) and not _is_splits(value))
        if isinstance(value, Mapping) and value and (key in SECTIONS or key in LAUNCHERS or is_task):
            yield from _flattened(value, f"{key}.")
        else:
            yield key, value


def _plain(key: str, value: Any, folder: Path | None) -> Any:
    is_data = key in ("data.train", "data.eval") or key.startswith(tuple(TASK_KEYS))
    if _is_splits(value):
        raise InputError(f"{key} has several splits. Give one of them, such as data[{next(iter(value))!r}].")
    if is_data and isinstance(value, Mapping) and value:
        raise InputError(f"{key} is a dict, as a slice of a Dataset is. Give a list of rows, or data.select(range(N)).")
    if is_data and (isinstance(value, list | tuple) or hasattr(value, "to_parquet")):
        return _saved_rows(key, value, folder) if folder else "rows.jsonl"
    if callable(value):
        return name_for(key, value, folder) if folder else f"function.py:f{id(value)}"
    if key == "reward.add" and isinstance(value, Mapping):
        return {_plain(key, name, folder): weight for name, weight in value.items()}
    return json.loads(_as_json(value, key))


def _is_splits(value: Any) -> bool:
    return isinstance(value, dict) and hasattr(value, "column_names")


@naming_bad_paths()
def _saved_rows(key: str, rows: Any, folder: Path) -> str:
    if hasattr(rows, "to_parquet"):  # a datasets.Dataset or a pandas.DataFrame
        rows.to_parquet(file := io.BytesIO())
        content, suffix = file.getvalue(), "parquet"
    else:
        lines = (_as_json(row, f"Row {number} of {key}") + b"\n" for number, row in enumerate(rows))
        content, suffix = b"".join(lines), "jsonl"
    folder.mkdir(parents=True, exist_ok=True)
    if not (path := folder / f"{key}-{hashlib.sha256(content).hexdigest()[:12]}.{suffix}").exists():
        write_file(path, content)
    return str(path)


def _as_json(value: Any, what: str) -> bytes:
    def other(each: Any) -> Any:
        if isinstance(each, np.generic | np.ndarray):
            return each.tolist()
        raise TypeError(f"it holds a {type(each).__name__}")

    try:
        return to_json(value, bytes_mode="base64", fallback=other)
    except (PydanticSerializationError, TypeError, ValueError) as error:
        raise InputError(f"{what} can't be written as JSON: {str(error).rpartition(': ')[2]}.") from None
