"""Parses the lists and objects that a table's cells hold as text."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

WORD = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|,\s*dtype=[^)]*|[\w.+-]+|\S""")


def from_text(text: str) -> Any:
    """Parses JSON, or the Python literals that pandas and `datasets` write."""
    for read in (json.loads, _from_python):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return read(text.strip())
    raise ValueError(f"should be JSON, but is {text!r:.60}")


def as_object(value: Any) -> dict[str, Any] | None:
    if isinstance(value, str) and value.startswith("{"):
        with suppress(ValueError):
            value = from_text(value)
    return value if isinstance(value, dict) else None


def is_printed(value: Any) -> bool:
    """Says whether `value` is Python's repr of a list or dict that contains strings."""
    with suppress(ValueError):
        if isinstance(value, str) and value.startswith(("[", "{")) and "'" in value:
            return isinstance(from_text(value), list | dict)
    return False


def is_blank(value: Any) -> bool:
    """Says whether a cell is empty: None, "", [] or NaN."""
    return value in (None, "", []) or value != value


def _from_python(text: str) -> Any:
    """Also reads NumPy's forms: `['a' 'b']`, and inside a dict `array(['a', 'b'], dtype=object)`."""
    words: list[str] = []
    for word in WORD.findall(text):
        if word == "...":
            raise ValueError("NumPy has left entries out")
        if word != "array" and not (word.startswith(",") and word != ","):
            follows_a_value = words and words[-1] not in "[{(,:" and word not in "]}),:"
            words += [",", word] if follows_a_value else [word]
    return ast.literal_eval(" ".join(words))
