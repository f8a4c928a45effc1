"""Finds a user's function by its name. This runs the user's code, so the driver leaves it to another process."""

import hashlib
import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from tandem.errors import InputError, did_you_mean


@dataclass(frozen=True)
class Plugin:
    function: Callable[[Any], Any]
    identity: str
    """Changes when the function's file does, and not when it moves."""


def load_plugin(kind: str, name: str, workdir: Path, argument: str) -> Plugin:
    """`kind` and `argument` are for messages."""
    source, colon, attribute = name.rpartition(":")
    if not colon:
        raise InputError(f"The {kind} {name!r} should be named as file.py:function or package.module:function.")
    if source.endswith(".py") and not Path(source).is_file():
        raise InputError(f"The {kind}'s file {source} does not exist.")
    try:
        module = _import(source, workdir)
    except (Exception, SystemExit) as error:
        raise InputError(f"The {kind} {name} can't be imported: {type(error).__name__}: {error}") from None
    function = getattr(module, attribute, None)
    if not callable(function):
        raise InputError(f"{source} has no function {attribute!r}.{did_you_mean(attribute, dir(module))}")
    try:
        inspect.signature(function).bind(argument)
    except TypeError:
        raise InputError(f"The {kind} {name} should take one argument, the {argument}.") from None
    file = Path(module.__file__ or "")
    code = hashlib.sha256(file.read_bytes()).hexdigest()[:16] if file.is_file() else None
    return Plugin(function, f"{attribute} in code {code}" if code else name)


def load_agent(name: str, workdir: Path) -> Plugin:
    agent = load_plugin("agent", name, workdir, "talk")
    if not inspect.iscoroutinefunction(agent.function):
        raise InputError(f"The agent {name} should be an async function.")
    return agent


def users_traceback(error: BaseException) -> str:
    """Without the frame that called the user's function, or asyncio's."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__)[1:] if "/asyncio/" not in frame.filename]
    return "".join([*traceback.format_list(frames), *traceback.format_exception_only(error)])[-8000:]


@cache
def _import(source: str, workdir: Path) -> ModuleType:
    # A .pyc is trusted by size and whole seconds, so it can hide a quick edit.
    sys.dont_write_bytecode = True
    sys.path.append(str(workdir))
    if not source.endswith(".py"):
        return importlib.import_module(source)
    sys.path.append(str(Path(source).parent))
    name = f"tandem_plugin_{hashlib.sha256(source.encode(errors='replace')).hexdigest()[:8]}"
    spec = importlib.util.spec_from_file_location(name, source)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
