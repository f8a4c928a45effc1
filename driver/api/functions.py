"""Names a Python function for a run. One that no module has, as in a notebook's cell, is pickled into a file."""

import base64
import dis
import functools
import hashlib
import inspect
import io
import marshal
import operator
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from tandem.system.environment import is_secret
from tandem.system.errors import InputError, naming_bad_paths
from tandem.system.publish import write_file

MAX_BYTES, MIN_SECRET_CHARS = 64 << 20, 8
CACHED: Any = type(functools.cache(len))
FILE = '''"""Tandem saved this function from a script or a notebook, with the values that it uses."""

import base64, linecache, pickle, sys

if sys.version_info[:2] != {version}:
    raise ImportError("It was saved by Python %d.%d, and no other can load it." % {version})
# Its lines, for tracebacks.
for _file, _lines in {sources}.items():
    linecache.cache[_file] = 0, None, [_lines.get(n, "\\n") for n in range(1, max(_lines) + 1)], _file

{name} = pickle.loads(base64.b64decode({payload}))
'''


@naming_bad_paths()
def name_for(key: str, function: Callable[..., Any], folder: Path) -> str:
    """Returns `file.py:function` or `package.module:function`."""
    name = getattr(function, "__name__", "")
    module = sys.modules.get(getattr(function, "__module__", None) or "__main__")
    if module and module.__name__ != "__main__" and getattr(module, name, None) is function:
        is_alone = not module.__package__ and str(getattr(module, "__file__", "")).endswith(".py")
        return f"{module.__file__ if is_alone else module.__name__}:{name}"
    name = name if name.isidentifier() else key.partition(".")[0]
    try:
        _FunctionPickler(file := io.BytesIO()).dump(function)
        payload, fingerprint = file.getvalue(), _Fingerprint(function)
    except Exception as error:  # Each object may refuse in its own way.
        remedy = "A client, a lock or a decorator may hold it. Create that inside the function, or use a file."
        raise InputError(
            f"{key}: {name} uses something that can't be sent to another process: {error}. {remedy}"
        ) from None
    _check(f"{key}: {name}", payload)
    folder.mkdir(parents=True, exist_ok=True)
    if not (path := folder / f"{name}_{fingerprint.digest}.py").exists():
        facts = {"version": tuple(sys.version_info[:2]), "sources": repr(fingerprint.sources), "name": name}
        write_file(path, FILE.format(**facts, payload=base64.b64encode(payload)))
    return f"{path}:{name}"


def _check(what: str, payload: bytes) -> None:
    if len(payload) > MAX_BYTES:
        raise InputError(f"{what} uses values of over {MAX_BYTES >> 20} MiB. Have it read them from a file.")
    for name, value in os.environ.items():
        if is_secret(name, value) and len(value) >= MIN_SECRET_CHARS and os.fsencode(value) in payload:
            raise InputError(f"{what} holds the value of {name}, which would be saved. Read os.environ inside it.")


class _FunctionPickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is CodeType:  # cloudpickle gives all code one file name, so a traceback can't find its lines.
            return marshal.loads, (marshal.dumps(value),)
        if type(value) is CACHED and not _is_importable(value):  # It would be pickled by its name.
            return functools.lru_cache(**value.cache_parameters()), (value.__wrapped__,)
        if type(value) is functools.cached_property:
            return functools.cached_property, (value.func,), {"attrname": value.attrname}
        return super().reducer_override(value)


class _Fingerprint(_FunctionPickler):
    """A digest of a function's code and values that is the same in a new interpreter, so that its run resumes.

    A pickle isn't: it has the cell's temporary file, a set's order, and which equal strings are one object.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
        self.sources: dict[str, dict[int, str]] = {}
        """The lines of the functions, by file and number."""
        self._seen: dict[int, object] = {}
        self.dump([sys.version_info[:2], function])
        self.digest = hashlib.sha256(file.getvalue()).hexdigest()[:12]

    def persistent_id(self, value: Any) -> Any:
        """Gives what stands for a value in the digest, or None for the value itself."""
        if type(value) in (str, bytes):
            return int.from_bytes(hashlib.sha256(repr(value).encode()).digest())
        if type(value) in (set, frozenset):
            return sorted(value, key=repr)
        if type(value) is tuple:
            return list(value)
        if isinstance(value, ModuleType):
            return [value.__name__]
        if isinstance(value, CodeType):
            return [value.co_code, value.co_consts, value.co_names]
        if not isinstance(value, FunctionType | type) or _is_importable(value):
            return None
        if id(value) in self._seen:
            return [value.__qualname__]
        self._seen[id(value)] = value
        if isinstance(value, type):
            own = {name: each for name, each in vars(value).items() if callable(each) or not name.startswith("_")}
            return [value.__bases__, own]
        with suppress(OSError):
            lines, first = inspect.getsourcelines(value.__code__)
            self.sources.setdefault(value.__code__.co_filename, {}).update(enumerate(lines, max(1, first)))
        used = {name: value.__globals__[name] for name in _names(value.__code__) if name in value.__globals__}
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, cells, used]


def _is_importable(value: Any) -> bool:
    with suppress(AttributeError):
        found = operator.attrgetter(value.__qualname__)(sys.modules.get(value.__module__))
        return found is value and value.__module__ != "__main__"
    return value.__module__ == "builtins"  # Types such as None's have no name there, and cloudpickle knows them.


def _names(code: CodeType) -> Iterator[str]:
    """Yields the globals that the code reads."""
    yield from (each.argval for each in dis.get_instructions(code) if each.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    for inner in code.co_consts:
        yield from _names(inner) if isinstance(inner, CodeType) else ()
