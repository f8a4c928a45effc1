"""Hashes the source code that a process runs, so that a new job can tell whether it has changed."""

import hashlib
import re
from collections.abc import Iterator
from pathlib import Path

from tandem.system import paths

CODE = {"trainer": "actors/trainer", "server": "actors/engine", "session": "actors/rollout"}
"""The folder of each kind of process. Its digest covers that folder and every file of ours that it imports."""
FAMILIES = "tandem/models/families"  # Every process loads these files, and no import statement names them.
# A pattern finds these statements in a tenth of the time that it takes to parse the files.
IMPORT = re.compile(rb"\n *(?:from ((?:actors|tandem)[\w.]*) import (\([^)]*|.*)|import ((?:actors|tandem)[\w.]*))")


def code_digest(part: str) -> str:
    return hashlib.sha256(b"".join(source for _, source in sorted(source_files(part).items()))).hexdigest()[:16]


def source_files(part: str) -> dict[Path, bytes]:
    """Reads the files in a process's folder, and all that they import, directly or not."""
    pending, sources, seen = list[Path](), dict[Path, bytes](), set[str]()
    for folder in (paths.CODE_ROOT / CODE[part], paths.CODE_ROOT / FAMILIES):
        if not (files := list(folder.rglob("[!.]*.py"))):
            raise FileNotFoundError(f"{folder} has no source files. If that code has moved, correct {__file__}.")
        pending += files
    while pending:
        if (file := pending.pop()) not in sources:
            sources[file] = file.read_bytes()
            for name in set(_imported_names(sources[file])) - seen:
                seen.add(name)
                path = paths.CODE_ROOT / name.replace(".", "/")
                pending += filter(Path.is_file, (path.with_suffix(".py"), path / "__init__.py"))
    return sources


def _imported_names(source: bytes) -> Iterator[str]:
    """Yields each dotted name that may be a module: `from a.b import c` gives a, a.b and a.b.c."""
    for package, names, module in IMPORT.findall(b"\n" + source):
        parts = (package or module).decode().split(".")
        yield from (".".join(parts[: end + 1]) for end in range(len(parts)))
        yield from (f"{package.decode()}.{name.decode()}" for name in re.findall(rb"\b[a-z_]\w*", names))
