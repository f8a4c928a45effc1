"""Syncs Modal's volumes, where a node sees another's writes only after the writer commits and the reader reloads.

The launcher's process on each node does both on request. On any other storage, these functions do nothing.
"""

import json
import os
import socket
from pathlib import Path

from tandem.system.errors import RunError

SOCKET = "TANDEM_VOLUMES_SOCKET"
SECONDS = 3600


def needs_commits() -> bool:
    return SOCKET in os.environ


def commit(*folders: Path) -> None:
    _ask("commit", folders)


def reload(*folders: Path) -> None:
    """Fetches other nodes' commits, once no file on the volumes is open here. They may look empty meanwhile."""
    _ask("reload", folders)


def _ask(action: str, folders: tuple[Path, ...]) -> None:
    if not needs_commits():
        return
    try:
        with socket.socket(socket.AF_UNIX) as link:
            link.settimeout(SECONDS)
            link.connect(os.environ[SOCKET])
            link.sendall(json.dumps([action, *map(str, folders)]).encode() + b"\n")
            problem = json.loads(link.makefile("rb").readline())
    except (OSError, ValueError) as error:
        problem = str(error)
    if problem:
        raise RunError(f"The {action} of {folders[0]} failed: {problem}")
