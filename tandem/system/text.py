"""Reads text files: UTF-8, or UTF-16 with a byte-order mark, either of which may be gzipped."""

import codecs
import gzip
import io
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tandem.system.errors import InputError

GZIP = b"\x1f\x8b"
UTF_16 = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def read_text(path: Path) -> str:
    return "".join(read_lines(path))


def read_lines(path: Path, longest: int = -1) -> Iterator[str]:
    """Yields lines without a byte-order mark and with plain line ends. A line over `longest` comes in pieces."""
    number = 1
    with reading(path) as stored:
        file: Any = gzip.GzipFile(fileobj=stored) if stored.peek(2).startswith(GZIP) else stored
        encoding = "utf-16" if file.peek(2).startswith(UTF_16) else "utf-8-sig"
        try:
            with io.TextIOWrapper(file, encoding, errors="surrogateescape") as text:
                while line := text.readline(longest):
                    if 0 in line.encode():  # Text has no zero byte, and a byte that didn't decode fails to encode.
                        raise UnicodeError
                    yield line
                    number += line.endswith("\n")
        except UnicodeError:
            raise InputError(f"{path}, line {number}: this is not UTF-8 text. Save the file as UTF-8.") from None


@contextmanager
def reading(path: Path) -> Iterator[io.BufferedReader]:
    """Opens a user's file. A failure to open, read or unzip it becomes an InputError."""
    try:
        with path.open("rb") as file:
            yield file
    except FileNotFoundError:
        raise InputError(f"{path} does not exist.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} can't be read: {getattr(error, 'strerror', None) or error}.") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not JSON: {error.msg}.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} should hold a JSON object.")
    return content
