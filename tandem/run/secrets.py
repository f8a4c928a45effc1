"""Passes credentials to a job in a private file, because Ray shows a job's arguments and runtime env to anyone."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from tandem.run.folder import RunFolder
from tandem.system import paths
from tandem.system.environment import is_forwarded, is_secret
from tandem.system.errors import InputError
from tandem.system.hidden_values import is_harmless
from tandem.system.publish import write_file

FILE_VARIABLE = "TANDEM_SECRETS_FILE"
NAMES_VARIABLE = "TANDEM_SECRETS_REQUIRED"
NOT_SENT = ("RAY_", FILE_VARIABLE, NAMES_VARIABLE)


def in_shell(shell: Mapping[str, str]) -> dict[str, str]:
    """Returns the shell's credentials, except Ray's, which the cluster has already."""
    return {name: value for name, value in shell.items() if _is_private(name, value) and not name.startswith(NOT_SENT)}


def _is_private(name: str, value: str) -> bool:
    return is_secret(name, value) or (is_forwarded(name) and not is_harmless(name, value))


def file_for(run_dir: Path) -> Path:
    return paths.home() / "secrets" / f"{RunFolder(run_dir).key}.json"


def store(path: Path, secrets: Mapping[str, str]) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_file(path, json.dumps(dict(secrets)), mode=0o600)


def of_all_runs() -> Iterator[dict[str, str]]:
    return (load({FILE_VARIABLE: str(path)}) for path in (paths.home() / "secrets").glob("*.json"))


def job_variables(path: Path, required: Iterable[str]) -> dict[str, str]:
    """Returns the variables that tell a job where its secrets are, and which of them the user named."""
    return {FILE_VARIABLE: str(path), NAMES_VARIABLE: ",".join(required)}


def load(env: Mapping[str, str]) -> dict[str, str]:
    """Reads the job's secrets. On a node that can't see the file, the required ones must be in `env` already."""
    with suppress(KeyError, OSError):
        return json.loads(Path(env[FILE_VARIABLE]).read_text())
    if missing := [name for name in env.get(NAMES_VARIABLE, "").split(",") if name and name not in env]:
        raise InputError(
            f"{', '.join(missing)} should have come in {env[FILE_VARIABLE]}, which the cluster can't read. Put "
            "TANDEM_HOME on storage that it shares, or set such secrets on the cluster. A value that is no secret "
            "can be named in the setting `public`."
        )
    return {}
