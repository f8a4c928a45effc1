"""Splits a script's flags, and a MODEL_ARGS file, into words as a shell would."""

import shlex
from pathlib import Path

from tandem.models.scripts import all_scripts, find_script
from tandem.system.errors import InputError, did_you_mean
from tandem.system.processes import output_of

PRINT_MODEL_ARGS = 'source "$0" > /dev/null && printf "%s\\0" "${MODEL_ARGS[@]}"'


def split(text: str) -> list[str]:
    """Splits the text by shell quoting, and expands nothing."""
    try:
        return shlex.split(text.replace("\\\n", " "))
    except ValueError as error:  # The text is not shown: it may hold a key.
        raise InputError(f"The script's flags can't be split into words: {error}.") from None


def model_args(name: str | None) -> list[str]:
    """Returns the MODEL_ARGS of the user's path `scripts/models/NAME.sh`, which bash sources, or else of ours."""
    if name is None:
        return []
    if (path := Path(f"scripts/models/{name}.sh").absolute()).is_file():
        words = output_of(["bash", "-c", PRINT_MODEL_ARGS, str(path)], f"{path} can't be sourced", 60)
        return list(filter(None, words.split("\0")))
    if script := find_script(name):
        return list(script.arguments)
    hint = did_you_mean(name, (each.name for each in all_scripts()))
    raise InputError(f"There is no model script {name!r}.{hint} A model needs none: give None.")
