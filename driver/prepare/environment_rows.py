"""Turns environments into files of rows under TANDEM_HOME, which the run then reads like any others."""

import hashlib
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from importlib import metadata
from pathlib import Path

from driver.prepare.scratch import scratch_beside
from tandem.config.data_source import EnvironmentName, Source
from tandem.environments import listing
from tandem.system import paths
from tandem.system.environment import bypass_proxy
from tandem.system.errors import InputError, MissingPackage, install_command

SECONDS = 3600
QUIET_SECONDS = 10


def write(sources: Iterable[Source], workdir: Path, env: Mapping[str, str]) -> dict[Source, Path | str]:
    """Returns each source's file, or why its server can't be reached. One process lists all, since imports are slow."""
    folder, kept = paths.home() / "data", {source: _kept_name(source) for source in sources}
    found: dict[Source, Path | str] = {
        s: folder / name for s, name in kept.items() if name and (folder / name).exists()
    }
    if not (missing := [source for source in kept if source not in found]):
        return found
    with scratch_beside(folder / "environments") as scratch:
        _list(missing, scratch, workdir, env)
        for number, source in enumerate(missing):
            rows, refused, unreachable = (scratch / f"{number}.{end}" for end in ("rows", "refused", "unreachable"))
            if rows.exists():
                found[source] = rows.replace(folder / (kept[source] or _file_name(rows.read_bytes())))
            elif unreachable.exists():
                found[source] = f"{source}: {unreachable.read_text()}"
            elif refused.exists():
                raise InputError(f"{source}: {refused.read_text()}")
            else:
                raise InputError(f"{source} failed:\n{(scratch / 'log').read_text(errors='replace')[-2000:].strip()}")
    return found


def _kept_name(source: Source) -> str | None:
    """Only reasoning-gym's rows are reused. A taskset or a server can change without a new version to show it."""
    library = EnvironmentName.parse(source.name).library
    try:
        version = "" if library == "openenv" else metadata.version(library)
    except metadata.PackageNotFoundError:
        raise MissingPackage(f"{source} needs the package {library}: {install_command(library)}") from None
    if library != "reasoning-gym":
        return None
    code = [Path(listing.__file__).with_name(name).read_bytes() for name in ("listing.py", "reasoning_gym.py")]
    return _file_name(repr((source.name, source.rows_needed, version, code)).encode())


def _file_name(key: bytes) -> str:
    return f"{hashlib.sha256(key).hexdigest()[:16]}_environment.jsonl"


def _list(sources: Sequence[Source], folder: Path, workdir: Path, env: Mapping[str, str]) -> None:
    command = [sys.executable, "-P", "-m", listing.__name__, str(folder), *map(str, sources)]
    # Some generators draw from sets, whose order would differ in each process.
    env = {**env, **bypass_proxy([], env), "PYTHONHASHSEED": "0"}
    with (folder / "log").open("wb") as log:
        process = subprocess.Popen(command, cwd=workdir, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    try:
        if not _ends_within(process, QUIET_SECONDS):
            print("Listing the environments' tasks. A slice such as @[:1000] lists fewer.", file=sys.stderr, flush=True)
        if not _ends_within(process, SECONDS):
            raise InputError(f"The environments' tasks were not listed in {SECONDS} seconds. Add a slice: @[:1000].")
    finally:
        process.kill()


def _ends_within(process: subprocess.Popen[bytes], seconds: float) -> bool:
    try:
        process.wait(seconds)
    except subprocess.TimeoutExpired:
        return False
    return True
