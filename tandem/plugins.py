"""Imports a user's function by its name. That runs the user's code, so the driver leaves it to another process."""

import hashlib
import importlib
import importlib.util
import inspect
import os
import re
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from tandem.config.hidden import revealed
from tandem.system.errors import InputError, MissingPackage, did_you_mean, install_command
from tandem.system.paths import CODE_ROOT

OUR_FILES = ("actors/", "tandem/rewards/worker.py", "tandem/slime/", "tandem/algorithms/", "tandem/plugins.py")
OUR_FRAMES = re.compile(
    "|".join(["/asyncio/|/threading.py|<frozen", *(re.escape(f"{CODE_ROOT}/{f}") for f in OUR_FILES)])
)
Given = TypeVar("Given")
Found = TypeVar("Found")


@dataclass(frozen=True)
class UserCode:
    workdir: Path
    files: dict[str, str] = field(default_factory=dict)
    """The text of the plug-ins' files when the job began. A process that is replaced must not pick up an edit."""
    args: dict[str, Any] = field(default_factory=dict)
    """The `args` that hooks in slime's form get."""


@dataclass(frozen=True)
class Plugin:
    function: Callable[[Any], Any]
    identity: str
    """It changes when the function's file is edited, and not when the file is moved."""
    files: dict[str, str] = field(default_factory=dict)


def load_plugin(kind: str, name: str, code: UserCode, argument: str) -> Plugin:
    """Imports a function of one `argument`. A reward, agent or filter in slime's form is wrapped into ours."""
    source, colon, attribute = name.rpartition(":")
    if not colon:
        raise InputError(f"The {kind} {name!r} should be named as file.py:function or package.module:function.")
    if source.endswith(".py") and source not in code.files and not Path(source).is_file():
        raise InputError(f"The {kind}'s file {source} does not exist.")
    try:
        module = _import(source, code)
    except (Exception, SystemExit) as error:
        lacks = isinstance(error, ModuleNotFoundError)
        package = getattr(error, "name", None) if lacks else None
        hint = ". docs/slime.md says what to import in its place" * (package == "slime")
        hint += f". To install it: {install_command('openai')}" * (package == "openai")
        raise (MissingPackage if lacks and package != "slime" else InputError)(
            f"The {kind} {name} can't be imported: {type(error).__name__}: {error}{hint}"
        ) from None
    function = getattr(module, attribute, None)
    if not callable(function):
        raise InputError(f"{source} has no function {attribute!r}.{did_you_mean(attribute, dir(module))}")
    if not _takes(function, 1):
        from tandem.slime import hooks

        num_arguments, wrap = hooks.FORMS.get(kind, (1, None))
        first = next(iter(inspect.signature(function).parameters), "")
        if not (wrap and _takes(function, num_arguments) and first.endswith("args")):
            raise InputError(f"The {kind} {name} should take one argument, the {argument}.")
        function = wrap(function, hooks.namespace({key: revealed(each, os.environ) for key, each in code.args.items()}))
    file = module.__file__ or ""
    if not file.endswith(".py"):
        return Plugin(function, name)
    text = _text(file, code)
    return Plugin(function, f"{attribute} in code {hashlib.sha256(text.encode()).hexdigest()[:16]}", {file: text})


def load_agent(name: str, code: UserCode) -> Plugin:
    return load_plugin("agent", name, code, "talk")


LOADERS: dict[str, Callable[[str, UserCode], Plugin]] = {
    "rollout.agent": load_agent,
    "algorithm.filter": partial(load_plugin, "filter", argument="group"),
    "algorithm.advantage": partial(load_plugin, "advantage function", argument="group"),
    "algorithm.loss": partial(load_plugin, "loss", argument="tokens"),
}


def call_with_retry(function: Callable[[Given], Found], given: Given) -> Found:
    """Calls a user's advantage or loss function, and once more if it raises, so a one-off failure costs nothing."""
    try:
        return function(given)
    except Exception as error:
        print(f"A function failed, and is called again:\n{users_traceback(error)}", file=sys.stderr, flush=True)
    return function(given)


def users_traceback(error: BaseException) -> str:
    """Formats an error in a user's function, without our frames that called it."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return "".join([users_frames(traceback.extract_tb(error.__traceback__)), *traceback.format_exception_only(error)])[
        -8000:
    ]


def users_frames(frames: traceback.StackSummary) -> str:
    return "".join(traceback.format_list([each for each in frames if not OUR_FRAMES.search(each.filename)]))


def _takes(function: Callable[..., Any], num_arguments: int) -> bool:
    try:
        return bool(inspect.signature(function).bind(*range(num_arguments)))
    except TypeError:
        return False


def _text(file: str, code: UserCode) -> str:
    return code.files.get(file) or importlib.util.decode_source(Path(file).read_bytes())


def _import(source: str, code: UserCode) -> ModuleType:
    is_file = source.endswith(".py")
    name = f"tandem_plugin_{hashlib.sha256(os.fsencode(source)).hexdigest()[:8]}" if is_file else source
    sys.dont_write_bytecode = True  # A .pyc is trusted by size and whole seconds, so it can hide a quick edit.
    sys.path += [str(code.workdir), *[str(Path(source).parent)] * is_file]
    spec = importlib.util.spec_from_file_location(name, source) if is_file else importlib.util.find_spec(name)
    if name in sys.modules or not (spec and spec.origin and spec.origin.endswith(".py")):
        return importlib.import_module(name)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    exec(compile(_text(spec.origin, code), spec.origin, "exec"), vars(module))
    return module
