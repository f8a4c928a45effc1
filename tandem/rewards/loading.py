"""Finds the function that `reward.name` names. This runs the user's code, so only reward workers call it."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from tandem.errors import InputError, did_you_mean
from tandem.rewards.builtin import REWARDS
from tandem.sample import Sample


def load_reward(name: str, search_path: Path) -> tuple[Callable[[Sample], Any], Path | None]:
    """The function, and the user's file that holds it."""
    if name in REWARDS:
        return REWARDS[name], None
    source, colon, attribute = name.rpartition(":")
    if not colon:
        raise InputError(
            f"Unknown reward {name!r}.{did_you_mean(name, REWARDS)} Give a built-in ({', '.join(REWARDS)}), "
            "file.py:function or package.module:function."
        )
    if source.endswith(".py") and not Path(source).is_file():
        raise InputError(f"reward.name: {source} does not exist.")
    try:
        module = _import(source, search_path)
    except (Exception, SystemExit) as error:
        raise InputError(f"The reward {name} can't be imported: {type(error).__name__}: {error}") from None
    function = getattr(module, attribute, None)
    if not callable(function):
        raise InputError(f"reward.name: {source} has no function {attribute!r}.{did_you_mean(attribute, dir(module))}")
    try:
        inspect.signature(function).bind("sample")
    except TypeError:
        raise InputError(f"The reward {name} should take one argument, the sample.") from None
    return function, Path(module.__file__) if module.__file__ else None


def _import(source: str, search_path: Path) -> ModuleType:
    # A .pyc is trusted by size and whole seconds, so it can hide a quick edit.
    sys.dont_write_bytecode = True
    sys.path.append(str(search_path))
    if not source.endswith(".py"):
        return importlib.import_module(source)
    sys.path.append(str(Path(source).parent))
    spec = importlib.util.spec_from_file_location("tandem_user_reward", source)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
