"""Reads the current folder's `.env`. All of it is treated as secret, since a name doesn't always tell."""

import io
import os
import re
from pathlib import Path

from tandem.system.environment import check_variables
from tandem.system.errors import InputError
from tandem.system.text import read_text

FILE = Path(".env")
LOCAL_ONLY = re.compile(r"RAY_\w+|CUDA_VISIBLE_DEVICES|TANDEM_HOME|PATH|PYTHONPATH|HOME")
"""These variables only steer the submitting command, so the job doesn't get them."""


def read(path: Path = FILE) -> dict[str, str]:
    if not path.is_file():
        return {}
    from dotenv import dotenv_values
    from dotenv.parser import parse_stream

    text = read_text(path)
    for binding in parse_stream(io.StringIO(text)):
        if binding.error or (binding.key and binding.value is None):  # The line is not shown: it may be a secret.
            original = binding.original.string
            line = binding.original.line + original.count("\n", 0, len(original) - len(original.lstrip()))
            raise InputError(f"{path.absolute()}, line {line}: this is not NAME=value, or a quote is left open.")
    try:
        return check_variables(dotenv_values(stream=io.StringIO(text)))
    except InputError:
        raise InputError(f"{path.absolute()}: a name has something other than letters, digits and _.") from None


def load() -> None:
    """Adds the file's variables to the environment. Those that the shell has set already are kept."""
    for name, value in read().items():
        os.environ.setdefault(name, value)


def for_the_job() -> dict[str, str]:
    return {name: os.environ.get(name, value) for name, value in read().items() if not LOCAL_ONLY.fullmatch(name)}
