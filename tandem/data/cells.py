"""Lists and objects that a table holds as text."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

WORD = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|,\s*dtype=[^)]*|[\w.+-]+|\S""")


def from_text(text: str) -> Any:
    """As JSON has it, or as pandas and `datasets` write it."""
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
    """Whether it is what Python prints for a list or an object that has text in it."""
    with suppress(ValueError):
        if isinstance(value, str) and value.startswith(("[", "{")) and "'" in value:
            return isinstance(from_text(value), list | dict)
    return False


def is_blank(value: Any) -> bool:
    """The ways in which a table says that a row has nothing in a column."""
    return value in (None, "", []) or value != value


def _from_python(text: str) -> Any:
    """NumPy prints a list as `['a' 'b']`, and inside an object as `array(['a', 'b'], dtype=object)`."""
    words: list[str] = []
    for word in WORD.findall(text):
        if word == "...":
            raise ValueError("NumPy has left entries out")
        if word != "array" and not (word.startswith(",") and word != ","):
            follows_a_value = words and words[-1] not in "[{(,:" and word not in "]}),:"
            words += [",", word] if follows_a_value else [word]
    return ast.literal_eval(" ".join(words))
