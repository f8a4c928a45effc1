"""Reads text files as editors and shells really save them."""

import codecs
import gzip
import io
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tandem.system.errors import InputError

GZIP = b"\x1f\x8b"
# UTF-32's little-endian mark starts with UTF-16's, so it goes first.
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_text(path: Path) -> str:
    return "".join(read_lines(path))


def read_lines(path: Path, longest: int = -1) -> Iterator[str]:
    """Unzipped, without a byte-order mark and with plain line ends. A line over `longest` comes in pieces."""
    number = 1
    try:
        with path.open("rb") as stored:
            file: Any = gzip.GzipFile(fileobj=stored) if stored.peek(2).startswith(GZIP) else stored
            encoding = next((name for mark, name in MARKS.items() if file.peek(4).startswith(mark)), "utf-8-sig")
            with io.TextIOWrapper(file, encoding, errors="surrogateescape") as text:
                while line := text.readline(longest):
                    if "\0" in line:
                        raise InputError(f"{path} is not UTF-8 text: it holds zero bytes. Save the file as UTF-8.")
                    if not line.isascii():
                        line.encode()  # A bad byte fails here, where its line is known.
                    yield line
                    number += line.endswith("\n")
    except FileNotFoundError:
        raise InputError(f"{path} does not exist.") from None
    except UnicodeError:
        raise InputError(f"{path}, line {number}: this is not UTF-8 text. Save the file as UTF-8.") from None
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
