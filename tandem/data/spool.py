"""A data set's records in a private temporary file: any of a million is at hand, whatever becomes of the source."""

import bisect
import hashlib
import os
import tempfile
import weakref
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic_core import from_json, to_json

from tandem.data import arithmetic, lookup
from tandem.data.records import FORMATS, MAX_BYTES, MAX_ROW_BYTES, Records, is_parquet, read_records, too_large
from tandem.data.source import Source
from tandem.errors import InputError

MAX_ROWS = 20_000_000


class Spool:
    def __init__(self, source: Source, files: Sequence[Path], columns: Sequence[str]) -> None:
        self.source, self._file = source, tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as we do)
        weakref.finalize(self, self._file.close)
        self._ends, self._lines, self._hash = array("q", [0]), array("q"), hashlib.sha256()
        self._origins: list[tuple[int, str]] = []
        if source.kind == "builtin":
            self._take(f"{source}, row", enumerate(map(to_json, _builtin(source.name)), start=1))
        for path in files:
            if len(self._lines) != self.source.rows_needed:
                self._take(f"{path}, {'row' if is_parquet(path) else 'line'}", read_records(path, columns))
        self._file.flush()
        self.indices = range(len(self._lines))[source.start : source.stop]
        if not self.indices:
            raise InputError(
                f"{source} has no rows{f': the slice takes none of {len(self._lines)}' * bool(self._lines)}."
            )

    @property
    def identity(self) -> str:
        """Follows the contents, and not the files' names or line ends."""
        start = f" from row {self.indices.start} on" * bool(self.indices.start)
        return f"{len(self.indices)} rows{start}, digest {self._hash.hexdigest()[:16]}"

    def where(self, index: int) -> str:
        _, origin = self._origins[bisect.bisect(self._origins, index, key=lambda each: each[0]) - 1]
        return f"{origin} {self._lines[index]}"

    def record(self, index: int) -> dict[str, Any]:
        start = self._ends[index]
        try:
            record = from_json(os.pread(self._file.fileno(), self._ends[index + 1] - start, start))
        except ValueError as error:
            reason = str(error).replace("line 1 ", "")
            if "surrogate" in reason or "hex escape" in reason:
                raise InputError(f"{self.where(index)}: a \\u escape is half of a character.") from None
            raise InputError(f"{self.where(index)}: not JSON ({reason}). {FORMATS}") from None
        if not isinstance(record, dict):
            raise InputError(f"{self.where(index)}: not a JSON object. {FORMATS}")
        return record

    def __iter__(self) -> Iterator[tuple[int, dict[str, Any]]]:
        return ((index, self.record(index)) for index in self.indices)

    def _take(self, origin: str, records: Records) -> None:
        self._origins.append((len(self._lines), origin))
        for line, text in records:
            if len(text) > MAX_ROW_BYTES:
                raise too_large(f"{origin} {line}")
            self._hash.update(text)
            self._lines.append(line)
            self._ends.append(end := self._ends[-1] + self._file.write(text))
            if end > MAX_BYTES or len(self._lines) > MAX_ROWS:
                limits = f"{MAX_BYTES >> 30} GiB or {MAX_ROWS:,} rows"
                raise InputError(
                    f"{self.source} is over the limit of {limits}. A slice, as @[:1000000], takes its start."
                )
            if len(self._lines) == self.source.rows_needed:
                return


def _builtin(name: str) -> list[dict[str, Any]]:
    held_out = name.endswith("-eval")
    if name.startswith("lookup"):
        return lookup.lookup_rows(held_out=held_out)
    return arithmetic.talks(held_out=held_out) if "talks" in name else arithmetic.questions(held_out=held_out)
