"""Every scored sample of a run: a Parquet file a step, a row a sample. `pandas.read_parquet(folder)` opens it."""

import json
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tandem.errors import RunError
from tandem.publish import write_file
from tandem.sample import Sample

SCHEMA = pa.schema(
    {
        "step": pa.int64(),
        "group": pa.int64(),
        "row": pa.int64(),
        "prompt": pa.large_string(),
        "response": pa.large_string(),
        "reward": pa.float64(),
        "finish_reason": pa.string(),
        "weight_version": pa.string(),
        "label": pa.large_string(),
        "metadata": pa.large_string(),
        "prompt_tokens": pa.large_list(pa.int32()),
        "response_tokens": pa.large_list(pa.int32()),
        "logprobs": pa.large_list(pa.float32()),
    }
)
AS_JSON = ("label", "metadata")
"""Their types differ from file to file, and even from row to row."""


class Journal:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @property
    def last_step(self) -> int:
        return max(self._steps(), default=0)

    def __contains__(self, step: int) -> bool:
        return self._path(step).exists()

    def write(self, step: int, samples: Sequence[Sample]) -> None:
        columns = {name: [getattr(sample, name) for sample in samples] for name in SCHEMA.names[1:]}
        for name in AS_JSON:
            columns[name] = [json.dumps(value, ensure_ascii=False) for value in columns[name]]
        sink = pa.BufferOutputStream()
        pq.write_table(pa.table({"step": [step] * len(samples), **columns}, schema=SCHEMA), sink, compression="zstd")
        write_file(self._path(step), sink.getvalue().to_pybytes())

    def read(self, step: int) -> list[Sample]:
        try:
            table = pq.ParquetFile(self._path(step)).read()
        except (OSError, pa.ArrowException) as error:
            raise RunError(f"The journal's {self._path(step)} can't be read: {error}") from None
        columns = {}
        for field in list(SCHEMA)[1:]:
            if pa.types.is_large_list(field.type):
                columns[field.name] = [cell.values.to_numpy() for cell in table[field.name]]
            else:
                values = table[field.name].to_pylist()
                columns[field.name] = list(map(json.loads, values)) if field.name in AS_JSON else values
        return [Sample(**dict(zip(columns, row, strict=True))) for row in zip(*columns.values(), strict=True)]

    def set_aside(self, after_step: int, attempt: int) -> None:
        """Moves away batches that came from weights which the run will now never have. Readers skip `_` folders."""
        aside = self._folder / f"_set_aside_by_attempt_{attempt}"
        for step in sorted(self._steps(), reverse=True):  # Newest first: if this is cut short, no gap is left.
            if step > after_step:
                aside.mkdir(exist_ok=True)
                self._path(step).rename(aside / self._path(step).name)

    def _steps(self) -> list[int]:
        return [int(path.stem[5:]) for path in self._folder.glob("step_*.parquet") if path.stem[5:].isdigit()]

    def _path(self, step: int) -> Path:
        return self._folder / f"step_{step:07d}.parquet"
