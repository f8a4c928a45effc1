"""Reads the rows of CSV files, Parquet files and pandas' JSON tables as plain dicts."""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from tandem.data.schemas import admits_null
from tandem.system.errors import InputError

DELIMITERS = ",;\t|"
LINES_ABOVE_HEADER = 20
DECIMAL_COMMA = re.compile(r"-?[\d.]*\d,\d+")
JSON, NULL = "text that is JSON", "null in every row"

Rows = Iterator[tuple[int, dict[str, Any]]]


def plain(name: str) -> str:
    """Normalizes a column's name, for comparing names where none matches exactly."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def csv_rows(path: Path, lines: Iterator[str], columns: Sequence[str]) -> Rows:
    head = list(islice(lines, LINES_ABOVE_HEADER))
    above, delimiter = _find_header(head, columns[0])
    padded = bool(re.search(f" {re.escape(delimiter)}|{re.escape(delimiter)} ", "".join(head[above : above + 1])))
    csv.field_size_limit(1 << 24)
    reader = csv.reader(chain(head[above:], lines), delimiter=delimiter, skipinitialspace=padded, strict=not padded)
    number = above + 1
    try:
        header = [name.strip() for name in next(reader, [])]
        if twice := [name for name, count in Counter(header).items() if name and count > 1]:
            raise csv.Error(f"two columns are called {twice[0]!r}")
        width = max((at + 1 for at, name in enumerate(header) if name), default=0)
        labels = [name for name in header if delimiter != "," and plain(name) in map(plain, columns[1:])]
        asked = next((name for name in header if plain(name) == plain(columns[0])), "")
        while True:
            number = above + reader.line_num + 1
            if (cells := next(reader, None)) is None:
                return
            bare = list(map(str.strip, cells))
            if not any(bare) or bare == header:
                continue
            if len(cells) < width or any(bare[width:]):
                raise csv.Error(f"the header has {width} cells, and this row has {len(cells)}")
            row = dict(zip(header, bare if padded else cells, strict=False))
            row.pop("", None)  # Such as pandas' index.
            if unclear := labels and [row[name] for name in labels if DECIMAL_COMMA.fullmatch(row[name].strip())]:
                raise InputError(
                    f"{path}, line {number}: the comma in the label {unclear[0]!r} may be a decimal comma. Write "
                    "numbers with a decimal point, and with nothing between the thousands."
                )
            if row.get(asked, "").strip().casefold() in ("total", "grand total"):
                raise InputError(f"{path}, line {number}: this is a spreadsheet's row of totals. Remove it.")
            yield number, row
    except csv.Error as error:
        raise InputError(
            f"{path}, line {number}: {error}. A cell with {delimiter!r}, a quote or a line break goes in quotes, and "
            "its own quotes are doubled."
        ) from None


def _find_header(head: list[str], column: str) -> tuple[int, str]:
    """Returns the number of lines above the header, such as a title or Excel's `sep=;`, and the delimiter."""
    filled = [(above, line) for above, line in enumerate(head) if line.strip(f"{DELIMITERS} \n")]
    for above, line in filled:
        for delimiter in sorted(DELIMITERS, key=line.count, reverse=True):
            if plain(column) in (plain(cell.strip(' "\n')) for cell in line.split(delimiter)):
                return above, delimiter
    above, line = filled[0] if filled else (0, "")
    return above, max(DELIMITERS, key=line.count)


def frame_rows(value: dict[str, Any]) -> list[Any]:
    """Returns the rows of a table that pandas' `to_json` wrote in any `orient`, or [] for another object."""
    match value:
        case {"schema": {"fields": _}, "data": list(rows)}:
            return rows
        case {"columns": list(names), "data": [list(), *_] as rows}:
            return [dict(zip(names, row, strict=True)) for row in rows]
    if not all(isinstance(each, dict) for each in value.values()):
        return []
    if all(map(str.isdigit, value)):
        return list(value.values())
    index = list(next(iter(value.values())))
    same = all(list(column) == index for column in value.values())
    return [{name: column[row] for name, column in value.items()} for row in index] if same else []


def parquet_rows(path: Path) -> Rows:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            nested = {field.name: shape for field in file.schema_arrow if (shape := _shape(field.type))}
            batches = (batch.to_pylist(maps_as_pydicts="lossy") for batch in file.iter_batches(256, use_threads=False))
            for number, row in enumerate(chain.from_iterable(batches), start=1):
                yield number, row | {name: _unpadded(row[name], shape) for name, shape in nested.items()}
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{path} is a damaged or unfinished Parquet file: {error}") from None


def _shape(kind: Any) -> Any:
    """Describes an Arrow type as a dict of fields, a list of its one item, JSON or NULL. Any other type is None."""
    import pyarrow as pa

    if isinstance(kind, pa.JsonType):
        return JSON
    if pa.types.is_struct(kind):
        return {field.name: NULL if pa.types.is_null(field.type) else _shape(field.type) for field in kind}
    if pa.types.is_map(kind):
        return {None: _shape(kind.item_type)}
    return [_shape(kind.value_type)] if pa.types.is_nested(kind) else None


def _unpadded(value: Any, shape: Any, name: str = "") -> Any:
    """Removes the nulls that Arrow pads each row with. Those in tools and calls that may be real stay."""
    if isinstance(value, list):
        return [_unpadded(each, shape[0]) for each in value]
    if not isinstance(value, dict):
        return json.loads(value) if shape == JSON and value is not None else value
    required = value.get("required") if isinstance(value.get("required"), list) else []
    kept = {}
    for key, each in value.items():
        inner = shape.get(key, shape.get(None))
        if each is not None:
            kept[key] = _unpadded(each, inner, key)
        elif (key == "default" and (inner == NULL or admits_null(value))) or (name == "arguments" and inner == NULL):
            kept[key] = None
    for schema in (kept["properties"].get(key) for key in required or () if isinstance(kept.get("properties"), dict)):
        if isinstance(schema, dict) and schema.get("default", "") is None:
            del schema["default"]
    return kept
