"""Takes Tandem, the user's code and small data files to someone else's cluster, as the job's working directory."""

import filecmp
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path

from driver.display.terminal import show
from driver.preflight.data import matching, names_something
from driver.settings.load import Request
from driver.staging.relocation import paths_in, relocated
from driver.staging.snapshot import CODE, FILES, Snapshot
from tandem.config.hidden import required_secrets
from tandem.config.schema import Config
from tandem.run.secrets import FILE_VARIABLE, load, store
from tandem.system import paths
from tandem.system.errors import InputError
from tandem.system.hidden_values import MAY_BE_SECRET

SHIPPED = "TANDEM_SHIPPED"
HIDDEN_FILE = "hidden.json"
MAX_DATA_BYTES, MAX_BYTES = 50 << 20, 100 << 20
OURS_OR_THEIRS = '[ -x "$0" ] && exec "$0" "$@"; exec python "$@"'


def entrypoint(request: Request) -> list[str]:
    named = request.config.cluster.python
    python = [named] if named else ["sh", "-c", OURS_OR_THEIRS, sys.executable]
    return [*python, "-P", "-m", "driver.staging.train_here", *request.arguments()]


def variables(config: Config) -> dict[str, str]:
    return {SHIPPED: "1", "PYTHONPATH": os.pathsep.join(map(str, [CODE, *_libraries(config)]))}


def only_there(config: Config) -> Path | None:
    """A model or a file that this machine lacks, and the cluster may have."""
    named = [*chain(*paths_in(config)), *filter(None, [config.checkpoint.load, config.checkpoint.reference])]
    return next((path for path in named if not names_something(path)), None)


@contextmanager
def packed(request: Request) -> Iterator[Path]:
    config = request.config
    snapshot = Snapshot(paths.CODE_ROOT, shares_disk=False)
    snapshot.add_users_code(config, _libraries(config))
    files = [each for path in paths_in(config)[1] if not path.is_dir() for each in matching(path) if each.is_file()]
    room = MAX_DATA_BYTES
    for file in sorted(set(files), key=lambda each: each.stat().st_size):
        if (room := room - file.stat().st_size) < 0:
            show(f"Over {MAX_DATA_BYTES >> 20} MiB of data can't go along, so the cluster has to have {file} too.")
            break
        snapshot.add(file)
    if snapshot.num_bytes > MAX_BYTES:
        raise InputError(
            f"The job's files have {snapshot.num_bytes >> 20} MiB, and {MAX_BYTES >> 20} can go to the cluster. Keep "
            "your code in a folder of its own, and name that as run.workdir."
        )
    with tempfile.TemporaryDirectory(prefix="tandem-") as scratch:
        snapshot.write(folder := Path(scratch) / "job")
        # Ray lists a job's flags and variables, but not its files. What is named like a credential stays here.
        store(folder / HIDDEN_FILE, _hidden_values(request))
        yield folder


def hidden_on_arrival() -> dict[str, str]:
    return load({FILE_VARIABLE: str(paths.CODE_ROOT.parent / HIDDEN_FILE)}) if SHIPPED in os.environ else {}


def _hidden_values(request: Request) -> dict[str, str]:
    config = request.config
    arguments = {name: each for name, each in config.hook_args.items() if not MAY_BE_SECRET.search(name)}
    variables = {name: each for name, each in config.env.items() if not MAY_BE_SECRET.search(name)}
    return {name: request.secrets[name] for name in required_secrets(variables, arguments | {"": config.reward.terms})}


def on_arrival(request: Request) -> Request:
    """In the job. A cluster that has the same files at the same paths uses those, with whatever lies beside them."""
    if not os.environ.pop(SHIPPED, None):
        return request
    env = {name: value for name, value in request.config.env.items() if name != "PYTHONPATH"}  # The job's has those.
    request = replace(request, config=request.config.model_copy(update={"env": env}))
    copies = paths.CODE_ROOT.parent / FILES
    files = [each for each in copies.rglob("[!.]*") if each.is_file()]
    if all(_same(each, "/" / each.relative_to(copies)) for each in files):
        return request

    def moved(path: Path) -> Path:
        return copy if names_something(copy := copies.parent / Snapshot.place_of(path)) else path

    entries = [paths.absolute(each) for each in os.environ["PYTHONPATH"].split(os.pathsep) if each]
    os.environ["PYTHONPATH"] = os.pathsep.join(str(moved(each)) for each in entries)
    return replace(
        request, config=relocated(request.config, moved, lambda path: path if path.is_dir() else moved(path))
    )


def _same(copy: Path, original: Path) -> bool:
    return os.access(original, os.R_OK) and filecmp.cmp(copy, original, shallow=False)


def _libraries(config: Config) -> list[Path]:
    entries = ({**os.environ, **config.env}).get("PYTHONPATH", "").split(os.pathsep)
    return [path for each in entries if each and (path := paths.absolute(each)) != paths.CODE_ROOT]
