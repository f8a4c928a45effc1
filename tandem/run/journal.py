"""The journal keeps every scored sample of a run, in a Parquet file for each step. `pandas.read_parquet` opens it."""

import io
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tandem.columns import LISTS, LOGPROBS, as_lists, flattened
from tandem.run.batch_files import last_step, path_of, steps_in
from tandem.run.fence import Fence
from tandem.run.turns import TurnFiles
from tandem.sample import Sample
from tandem.system.errors import RunError

SCHEMA = pa.schema(
    {
        "step": pa.int64(),
        "group": pa.int64(),
        "row": pa.int64(),
        "prompt": pa.large_string(),
        "response": pa.large_string(),
        "reward": pa.float64(),
        "parts": pa.large_string(),
        "finish_reason": pa.string(),
        "weight_version": pa.string(),
        "label": pa.large_string(),
        "metadata": pa.large_string(),
        "messages": pa.large_string(),
        "prompt_tokens": pa.large_list(pa.int32()),
        "response_tokens": pa.large_list(pa.int32()),
        "logprobs": pa.large_list(pa.float32()),
        "mask": pa.large_list(pa.bool_()),
        "later_versions": pa.large_string(),
        "source": pa.string(),
    }
)
"""A sample's further per-token columns follow these, each under its own name."""
OTHERS = "other_sequences"
"""This column comes last, if an episode of the batch has several sequences. It holds lists of rows like the others."""
ROWS_AT_A_TIME = 128
AS_JSON = ("parts", "label", "metadata", "messages", "later_versions")
"""These are stored as JSON text, because their types differ from file to file, and even from row to row."""
_as_json = json.JSONEncoder(ensure_ascii=False).encode


def read_batch(folder: Path, step: int) -> list[Sample]:
    return _decode(path_of(folder, step))


class Journal:
    """The session's access to the journal. Folders named `_...` hold what is no valid batch, and readers skip them."""

    def __init__(self, fence: Fence) -> None:
        self._fence, self._folder = fence, fence.folder
        self._groups = self._folder / "_groups"
        self.turns = TurnFiles(fence)

    def __contains__(self, step: int) -> bool:
        return path_of(self._folder, step).exists()

    @property
    def last_step(self) -> int:
        return last_step(self._folder)

    def read(self, step: int) -> list[Sample]:
        return read_batch(self._folder, step)

    def write(self, step: int, samples: Sequence[Sample]) -> None:
        self._fence.write(path_of(self._folder, step), _encode(step, samples))
        self._drop_groups(lambda each: each <= step)

    def write_group(self, step: int, samples: Sequence[Sample]) -> None:
        """Saves a finished group at once, so that it survives if the session dies before the batch is complete."""
        self._fence.check()
        self._groups.mkdir(exist_ok=True)
        path = self._groups / f"step_{step:07d}_group_{samples[0].group}.parquet"
        self._fence.write(path, _encode(step, samples, compression="none"), durable=False)

    def write_evaluation(self, step: int, name: str, samples: Sequence[Sample]) -> None:
        self._fence.check()
        folder = self._folder / "_eval" / name
        folder.mkdir(parents=True, exist_ok=True)
        self._fence.write(path_of(folder, step), _encode(step, samples))

    def read_groups(self, step: int) -> dict[int, list[Sample]]:
        groups = {}
        for path in self._groups.glob(f"step_{step:07d}_group_*.parquet"):
            with suppress(RunError):  # The machine lost power before the file was on disk.
                samples = _decode(path)
                groups[samples[0].group] = samples
        return groups

    def set_aside(self, after_step: int) -> list[int]:
        """Moves away batches that came from weights which the run will now never have. Returns their steps."""
        self._drop_groups(lambda step: step != after_step)
        aside = self._folder / f"_set_aside_{len(list(self._folder.glob('_set_aside_*'))) + 1}"
        later = [step for step in steps_in(self._folder) if step > after_step]
        for step in reversed(later):  # Newest first: if this is cut short, no gap is left.
            self._fence.check()
            aside.mkdir(exist_ok=True)
            self._fence.move(path_of(self._folder, step), path_of(aside, step))
        return later

    def drop_up_to(self, last: int) -> None:
        for folder in (self._folder, *self._folder.glob("_set_aside_*")):
            for step in steps_in(folder):
                if step <= last:
                    self._fence.remove(path_of(folder, step))

    def _drop_groups(self, of_step: Callable[[int], bool]) -> None:
        for path in [*self._groups.glob("step_*.parquet"), *self.turns.folder.glob("step_*.jsonl")]:
            if of_step(int(path.name.split("_")[1])):
                self._fence.remove(path)


def _encode(step: int, samples: Sequence[Sample], compression: str = "zstd") -> bytes:
    # Dictionaries and statistics would take most of the time, and save little.
    options = {"use_dictionary": False, "write_statistics": False, "write_page_checksum": True}
    dtypes = {name: each.dtype for sample in samples for name, each in sample.columns.items() if name != LOGPROBS}
    entries = {name: pa.from_numpy_dtype(LISTS.get(name, each)) for name, each in dtypes.items()}
    entries |= {name: pa.large_list(each) for name, each in entries.items() if name in LISTS}
    schema = pa.schema([*SCHEMA, *((name, pa.large_list(each)) for name, each in entries.items())])
    if any(sample.other_sequences for sample in samples):
        schema = schema.append(pa.field(OTHERS, pa.large_list(pa.struct(schema))))
    with pq.ParquetWriter(sink := io.BytesIO(), schema, compression=compression, **options) as writer:
        for start in range(0, len(samples), ROWS_AT_A_TIME):
            writer.write_batch(_as_rows(step, samples[start : start + ROWS_AT_A_TIME], schema))
    return sink.getvalue()


def _as_rows(step: int, samples: Sequence[Sample], schema: pa.Schema) -> pa.RecordBatch:
    columns = {name: [getattr(sample, name) for sample in samples] for name in SCHEMA.names[1:]}
    columns |= {name: [sample.columns.get(name) for sample in samples] for name in schema.names[len(SCHEMA) :]}
    for name in LISTS.keys() & columns.keys():
        columns[name] = _nested_lists(name, columns[name])
    for name in AS_JSON:
        columns[name] = list(map(_as_json, columns[name]))
    columns["response"] = [text.encode() for text in columns["response"]]  # pyarrow would leave a copy in each.
    if OTHERS in schema.names:
        nested = [each for sample in samples for each in sample.other_sequences]
        rows = _as_rows(step, nested, schema.remove(len(schema) - 1)).to_struct_array()
        offsets = [0, *accumulate(len(sample.other_sequences) for sample in samples)]
        columns[OTHERS] = pa.LargeListArray.from_arrays(offsets, rows)
    return pa.RecordBatch.from_pydict({"step": [step] * len(samples), **columns}, schema=schema)


def _nested_lists(name: str, by_sample: list[np.ndarray | None]) -> pa.Array:
    own = [np.zeros(0, object) if each is None else each for each in by_sample]
    flat, lengths = flattened({name: np.concatenate([np.zeros(0, object), *own])}, name)
    by_token = pa.LargeListArray.from_arrays(np.append(0, lengths.cumsum()), flat)
    is_missing = pa.array([each is None for each in by_sample], pa.bool_())
    return pa.LargeListArray.from_arrays(np.cumsum([0, *map(len, own)]), by_token, mask=is_missing)


def _as_array(name: str, cell: pa.LargeListScalar) -> np.ndarray:
    if name in LISTS:
        return as_lists(name, cell.values.flatten().to_numpy(), cell.values.value_lengths().to_numpy())
    return cell.values.to_numpy(zero_copy_only=False)


def _decode(path: Path) -> list[Sample]:
    try:
        return _as_samples(pq.ParquetFile(path, page_checksum_verification=True).read())
    except (OSError, pa.ArrowException) as error:
        raise RunError(f"The journal's {path} can't be read: {error}") from None


def _as_samples(table: pa.Table) -> list[Sample]:
    columns: dict[str, list[Any]] = {}
    for field in list(table.schema)[1:]:
        if field.name == OTHERS:
            columns[OTHERS] = [_as_samples(pa.RecordBatch.from_struct_array(cell.values)) for cell in table[OTHERS]]
        elif pa.types.is_large_list(field.type):
            columns[field.name] = [_as_array(field.name, cell) if cell.is_valid else None for cell in table[field.name]]
        else:
            values = table[field.name].to_pylist()
            columns[field.name] = list(map(json.loads, values)) if field.name in AS_JSON else values
    columns["later_versions"] = [list(map(tuple, each)) for each in columns["later_versions"]]
    more = {name: columns.pop(name) for name in table.column_names if name not in (*SCHEMA.names, OTHERS)}
    columns["columns"] = [{k: v[row] for k, v in more.items() if v[row] is not None} for row in range(len(table))]
    return [Sample(**dict(zip(columns, row, strict=True))) for row in zip(*columns.values(), strict=True)]
