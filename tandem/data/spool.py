"""Copies a data set's records into a temporary file (the spool), for random access even if the source changes.

A large spool that has passed its checks is cached under TANDEM_HOME, so that the job, the session and each restart
don't read and check it again. It holds the records, their offsets, their line numbers, a JSON note and its length.
A job's first session leaves a copy in the same form, so that one which replaces it gets the same rows.
"""

import bisect
import hashlib
import json
import os
import re
import tempfile
import weakref
from array import array
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic_core import from_json, to_json

from tandem.config.data_source import Source
from tandem.data.builtin import arithmetic, boxes, lookup, pictures
from tandem.data.records import FORMATS, MAX_BYTES, MAX_ROW_BYTES, Records, is_parquet, read_records, too_large
from tandem.system import paths
from tandem.system.code_digest import code_digest
from tandem.system.errors import InputError
from tandem.system.publish import writing

MAX_ROWS = 20_000_000
MIN_CACHED_ROWS = 50_000
LONE_SURROGATE = re.compile(rb"(?i)\\ud[89ab]..(?!\\ud[c-f])|(?<!\\ud[89ab]..)\\ud[c-f]")


class Spool:
    def __init__(
        self, source: Source, files: Sequence[Path], columns: Sequence[str], copies: Path | None = None
    ) -> None:
        """A copy in the folder `copies` is read in place of the files, whatever has become of those."""
        self.source, self._stamp = source, _stamp(files, columns)
        self._cache = paths.home() / "data" / _file_name(source)
        self._copy = copies and copies / _file_name((source, list(columns)))
        self.passed: str | None = None
        """Names the checks that these rows have passed, if they came from the cache."""
        if not ((self._copy and self._open(self._copy)) or self._open(self._cache, self._stamp)):
            self._read(files, columns)
        weakref.finalize(self, self._file.close)
        self.indices = range(len(self._lines))[source.start : source.stop]
        if not self.indices:
            reason = f": the slice takes none of {len(self._lines)}" * bool(self._lines)
            raise InputError(f"{source} has no rows{reason}.")

    @property
    def identity(self) -> str:
        """A digest of the rows' contents, which doesn't depend on the files' names or line ends."""
        start = f" from row {self.indices.start} on" * bool(self.indices.start)
        return f"{len(self.indices)} rows{start}, digest {self._digest}"

    def where(self, index: int) -> str:
        _, origin = self._origins[bisect.bisect(self._origins, index, key=lambda each: each[0]) - 1]
        return f"{origin} {self._lines[index]}"

    def record(self, index: int) -> dict[str, Any]:
        start = self._ends[index]
        return self._parse(index, os.pread(self._file.fileno(), self._ends[index + 1] - start, start))

    def __iter__(self) -> Iterator[tuple[int, dict[str, Any]]]:
        ends, read = self._ends, self._file.read
        self._file.seek(ends[self.indices.start])
        return ((index, self._parse(index, read(ends[index + 1] - ends[index]))) for index in self.indices)

    def keep(self, passed: str) -> None:
        """Caches a large spool, replacing the source's earlier one. Failing to write it only costs time later."""
        if len(self._lines) >= MIN_CACHED_ROWS:
            self._write(self._cache, passed)

    def save_copy(self) -> None:
        """Another thread may read the rows meanwhile."""
        if self._copy and not self._copy.exists():
            self._write(self._copy, self.passed)

    def _write(self, path: Path, passed: str | None) -> None:
        facts = {"stamp": self._stamp, "passed": passed, "digest": self._digest, "origins": self._origins}
        note = json.dumps(facts | {"rows": len(self._lines), "bytes": self._ends[-1]}).encode()
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with writing(path, mode=0o600) as file:
                for start in range(0, self._ends[-1], MAX_ROW_BYTES):
                    file.write(os.pread(self._file.fileno(), MAX_ROW_BYTES, start))
                file.seek(file.truncate(self._ends[-1]))
                file.writelines([self._ends.tobytes(), self._lines.tobytes(), note, len(note).to_bytes(8)])

    def _open(self, path: Path, stamp: str | None = None) -> bool:
        with suppress(OSError, EOFError, ValueError, KeyError, OverflowError), path.open("rb") as file:
            end = file.seek(-8, os.SEEK_END)
            file.seek(end - (size := int.from_bytes(file.read(8))))
            note = json.loads(file.read(size))
            if stamp in (None, note["stamp"]):
                file.seek(note["bytes"])
                self._ends, self._lines = array("q"), array("q")
                self._ends.fromfile(file, note["rows"] + 1)
                self._lines.fromfile(file, note["rows"])
                self._file: Any = os.fdopen(os.dup(file.fileno()), "rb")
                self.passed, self._digest, self._origins = note["passed"], note["digest"], note["origins"]
                return True
        return False

    def _read(self, files: Sequence[Path], columns: Sequence[str]) -> None:
        self._file, self._origins = tempfile.TemporaryFile(buffering=1 << 20), []  # noqa: SIM115 (closed with the spool)
        self._ends, self._lines = array("q", [0]), array("q")
        if self.source.kind == "builtin":
            self._append(f"{self.source}, row", enumerate(map(to_json, _builtin(self.source.name)), start=1))
        for path in files:
            if len(self._lines) != self.source.rows_needed:
                self._append(f"{path}, {'row' if is_parquet(path) else 'line'}", read_records(path, columns))
        self._file.seek(0)
        self._digest = hashlib.file_digest(self._file, "sha256").hexdigest()[:16]

    def _append(self, origin: str, records: Records) -> None:
        ends, lines, enough = self._ends, self._lines, self.source.rows_needed
        self._origins.append((len(lines), origin))
        for line, text in records:
            if len(text) > MAX_ROW_BYTES:
                raise too_large(f"{origin} {line}")
            lines.append(line)
            ends.append(end := ends[-1] + self._file.write(text))
            if end > MAX_BYTES or len(lines) > MAX_ROWS:
                raise InputError(
                    f"{self.source} is over the limit of {MAX_BYTES >> 30} GiB or {MAX_ROWS:,} rows. Add a slice "
                    "such as @[:1000000] to use only its first rows."
                )
            if len(lines) == enough:
                return

    def _parse(self, index: int, text: bytes) -> dict[str, Any]:
        try:
            record = from_json(text, cache_strings="keys")
        except ValueError as error:
            if LONE_SURROGATE.search(text):
                raise InputError(f"{self.where(index)}: a \\u escape is half of a character.") from None
            reason = str(error).replace("line 1 ", "")
            raise InputError(f"{self.where(index)}: not JSON ({reason}). {FORMATS}") from None
        if not isinstance(record, dict):
            raise InputError(f"{self.where(index)}: not a JSON object. {FORMATS}")
        return record


def _file_name(key: object) -> str:
    return f"{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.rows"


def _stamp(files: Sequence[Path], columns: Sequence[str]) -> str:
    """Returns the cache's key, which changes with the files and with the code that reads them."""
    stats = {str(path): path.stat() for path in files if path.exists()}
    versions = [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats.items()]
    return repr((versions, list(columns), code_digest("session")))


def _builtin(name: str) -> list[dict[str, Any]]:
    tasks = {"lookup": lookup.lookup_rows, "arithmetic": arithmetic.questions}
    tasks |= {"arithmetic-talks": arithmetic.conversations, "boxes": boxes.box_rows, "lookup-pairs": lookup.pair_rows}
    tasks |= {"pictures": pictures.picture_rows}
    return tasks[name.removesuffix("-eval")](held_out=name.endswith("-eval"))
