"""Credentials reach a job in a private file. Ray shows a job's arguments and runtime env to anyone who asks."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path

from tandem import paths
from tandem.environment import is_secret
from tandem.publish import write_file

FILE_VARIABLE = "TANDEM_SECRETS_FILE"


def in_shell(shell: Mapping[str, str]) -> dict[str, str]:
    """The shell's credentials, except Ray's own: the cluster already has the right ones."""
    return {name: value for name, value in shell.items() if is_secret(name, value) and not name.startswith("RAY_")}


def file_for(run_dir: Path) -> Path:
    return paths.home() / "secrets" / f"{hashlib.sha256(os.fsencode(run_dir)).hexdigest()[:16]}.json"


def store(path: Path, secrets: Mapping[str, str]) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_file(path, json.dumps(dict(secrets)), mode=0o600)


def load(path: str | None) -> dict[str, str]:
    """Nothing on a node that doesn't see the file, where the cluster's own environment has to serve."""
    try:
        return json.loads(Path(path).read_text()) if path else {}
    except OSError:
        return {}
