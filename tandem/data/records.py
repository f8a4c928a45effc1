"""Reads a data file of any format as records, each as JSON text with its line number. All but JSON are streamed."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path

from pydantic_core import to_json

from tandem.data import tables
from tandem.system.errors import InputError
from tandem.system.text import read_lines, reading

MAX_BYTES = 4 << 30
MAX_ROW_BYTES = 16 << 20
MAX_JSON_CHARS = 256 << 20
FORMATS = "Data is JSON Lines, JSON, CSV or Parquet, with a row such as " + '{"prompt": "2+2?", "label": "4"}.'
UNREADABLE = {b"PK\3\4": "a workbook or an archive", b"\xd0\xcf\x11\xe0": "a workbook"}
UNREADABLE |= dict.fromkeys((b"ARRO", b"\xff" * 4), "Arrow")
WHITESPACE = re.compile(r"[\s\ufeff]*")
FRAME = re.compile(rb'\{\s*"(\d+|columns|schema|[^"]*"\s*:\s*\{\s*"\d+)"\s*:')

Records = Iterator[tuple[int, bytes]]


def is_parquet(path: Path) -> bool:
    return _magic(path) == b"PAR1"


def is_csv(path: Path) -> bool:
    return bool(re.search(r"\.(csv|tsv|txt)(\.gz)?$", path.name, re.IGNORECASE))


def read_records(path: Path, columns: Sequence[str]) -> Records:
    """Picks the reader for the file's format. `columns` are the expected ones, by which a CSV's header is found."""
    if kind := UNREADABLE.get(_magic(path)):
        raise InputError(f"{path} is {kind}, which can't be read. {FORMATS}")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_BYTES >> 30} GiB for a data set.")
    if is_parquet(path):
        return _encoded(path, tables.parquet_rows(path))
    lines = read_lines(path, MAX_ROW_BYTES)
    head = []
    for line in lines:
        head.append(line)
        if not WHITESPACE.fullmatch(line):
            break
    first, rest = "".join(head).lstrip("\ufeff \t\n"), chain(head, lines)
    if first.startswith("version https://git-lfs"):
        raise InputError(f"{path} is only a Git LFS pointer. `git lfs pull` fetches the data.")
    if is_csv(path) and not first.startswith("{"):
        return _encoded(path, tables.csv_rows(path, _whole_lines(path, rest), columns))
    if first.startswith("[") or first.rstrip().endswith(("{", "[", ",")):
        return _expand_dataframe(_document(path, rest))
    return _expand_dataframe(_json_lines(_whole_lines(path, rest)))


def too_large(where: str) -> InputError:
    return InputError(f"{where}: the row is over the limit of {MAX_ROW_BYTES >> 20} MiB.")


def _magic(path: Path) -> bytes:
    with reading(path) as file:
        return file.read(4)


def _whole_lines(path: Path, pieces: Iterator[str]) -> Iterator[str]:
    for number, line in enumerate(pieces, start=1):
        if len(line) >= MAX_ROW_BYTES:
            raise too_large(f"{path}, line {number}")
        yield line.lstrip("\ufeff")  # Files joined with cat keep their byte-order marks.


def _json_lines(lines: Iterator[str]) -> Records:
    for number, line in enumerate(lines, start=1):
        if text := line.strip():
            yield number, text.encode()


def _expand_dataframe(records: Records) -> Records:
    """Splits a table into rows if pandas wrote it as one object, as it does unless asked for records."""
    if not (first := next(records, None)):
        return
    if FRAME.match(first[1]):
        with suppress(ValueError):
            if rows := tables.frame_rows(json.loads(first[1])):
                yield from ((first[0], to_json(row)) for row in rows)
                first = None
    yield from chain([first] if first else [], records)


def _encoded(path: Path, rows: Iterator[tuple[int, object]]) -> Records:
    for number, row in rows:
        try:
            yield number, to_json(row, bytes_mode="base64", fallback=str)
        except ValueError:
            raise InputError(f"{path}, line {number}: a \\u escape is half of a character.") from None


def _document(path: Path, pieces: Iterator[str]) -> Records:
    """Reads JSON that isn't one row a line: arrays of rows, or rows that each take several lines."""
    held, size = [], 0
    for piece in pieces:
        held.append(piece)
        if (size := size + len(piece)) > MAX_JSON_CHARS:
            raise InputError(f"{path} is over the limit of {MAX_JSON_CHARS >> 20} MiB for JSON. Save it as JSON Lines.")
    text = "".join(held)
    del held
    return _encoded(path, _values(path, text))


def _values(path: Path, text: str) -> Iterator[tuple[int, object]]:
    decoder, at, counted, line, in_array = json.JSONDecoder(), 0, 0, 1, False
    while (at := WHITESPACE.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        if text[at] == "," or text[at] == ("]" if in_array else "["):
            in_array, at = in_array != (text[at] != ","), at + 1
            continue
        line, counted = line + text.count("\n", counted, at), at
        try:
            value, at = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", error)
            raise InputError(f"{path}, line {getattr(error, 'lineno', line)}: not JSON ({reason}). {FORMATS}") from None
        yield line, value
    if in_array:
        raise InputError(f"{path} is cut short: its array never ends.")
