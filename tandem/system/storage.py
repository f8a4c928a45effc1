"""Storage on which a node sees another's writes only after a commit there and a reload here: Modal's volumes.

The launcher's process on each node does both on request. Anywhere else, these functions do nothing.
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
    """It waits until no file of their volumes is open on this node, and meanwhile they may look empty."""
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
