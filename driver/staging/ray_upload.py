"""Uploads a Snapshot to someone else's Ray cluster, as the job's working directory."""

import filecmp
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path

from driver.preflight.data import names_something
from driver.settings.load import RunRequest
from driver.staging.relocation import paths_in, python_path_entries, relocated, without_python_path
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
SAME_PYTHON_OR_DEFAULT = '[ -x "$0" ] && exec "$0" "$@"; exec python "$@"'


def entrypoint(request: RunRequest) -> list[str]:
    named = request.config.cluster.python
    python = [named] if named else ["sh", "-c", SAME_PYTHON_OR_DEFAULT, sys.executable]
    script = CODE / paths.shipped("train.py").relative_to(paths.CODE_ROOT)  # Ray starts the job in the uploaded folder.
    return [*python, "-P", str(script), *request.arguments()]


def variables(config: Config) -> dict[str, str]:
    entries = [CODE, *python_path_entries(os.environ | config.env)]
    return {SHIPPED: "1", "PYTHONPATH": os.pathsep.join(map(str, entries))}


def missing_here(config: Config) -> Path | None:
    """Returns a model or a file of the run that this machine lacks, and that the cluster may have."""
    named = [*chain(*paths_in(config)), *filter(None, [config.checkpoint.load, config.checkpoint.reference])]
    return next((path for path in named if not names_something(path)), None)


@contextmanager
def working_dir_for(request: RunRequest) -> Iterator[Path]:
    config = request.config
    snapshot = Snapshot(paths.CODE_ROOT, shares_disk=False)
    snapshot.add_user_code(config)
    for entry in filter(Path.is_dir, python_path_entries(os.environ | config.env)):
        snapshot.add_code(entry)
    snapshot.add_data(config, MAX_DATA_BYTES)
    if snapshot.num_bytes > MAX_BYTES:
        raise InputError(
            f"The job's files have {snapshot.num_bytes >> 20} MiB, and {MAX_BYTES >> 20} can go to the cluster. Keep "
            "your code in a folder of its own, and name that as run.workdir."
        )
    with tempfile.TemporaryDirectory(prefix="tandem-") as scratch:
        snapshot.write(folder := Path(scratch) / "job")
        # Ray lists a job's flags and variables, but not its files. Values named like credentials are never uploaded.
        store(folder / HIDDEN_FILE, _hidden_values(request))
        yield folder


def uploaded_hidden_values() -> dict[str, str]:
    return load({FILE_VARIABLE: str(paths.CODE_ROOT.parent / HIDDEN_FILE)}) if SHIPPED in os.environ else {}


def _hidden_values(request: RunRequest) -> dict[str, str]:
    config = request.config
    arguments = {name: each for name, each in config.hook_args.items() if not MAY_BE_SECRET.search(name)}
    variables = {name: each for name, each in config.env.items() if not MAY_BE_SECRET.search(name)}
    urls = {"": [*config.rewards, config.judge.url, config.run.webhook]}
    return {name: request.secrets[name] for name in required_secrets(variables, arguments | urls)}


def with_uploaded_paths(request: RunRequest) -> RunRequest:
    """In the job, points the settings at the uploaded files, unless the cluster has the same at the same paths."""
    if not os.environ.pop(SHIPPED, None):
        return request
    copies, env = paths.CODE_ROOT.parent / FILES, request.config.env

    def original(path: Path) -> Path:
        return "/" / path.relative_to(copies) if path.is_relative_to(copies) else path

    def restore_paths(config: Config) -> Config:
        return relocated(config.model_copy(update={"env": env}), original, original)

    # The job has its PYTHONPATH already.
    request = replace(request, config=without_python_path(request.config), restore_paths=restore_paths)
    files = [each for each in copies.rglob("[!.]*") if each.is_file()]
    if all(_same(each, original(each)) for each in files):
        return request

    def moved(path: Path) -> Path:
        return copy if names_something(copy := copies.parent / Snapshot.place_of(path)) else path

    entries = [paths.absolute(each) for each in os.environ["PYTHONPATH"].split(os.pathsep) if each]
    os.environ["PYTHONPATH"] = os.pathsep.join(str(moved(each)) for each in entries)
    config = relocated(request.config, code=moved, data=lambda path: path if path.is_dir() else moved(path))
    return replace(request, config=config)


def _same(copy: Path, original: Path) -> bool:
    return os.access(original, os.R_OK) and filecmp.cmp(copy, original, shallow=False)
