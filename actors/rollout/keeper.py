"""A keeper owns one server process and nothing else, so that no edit of the user's ever has to replace it."""

import os
import secrets
import socket
import subprocess
import sys
from typing import Any

from actors.node import enter_node, share_cores
from actors.rollout.client import ServerInfo
from tandem.environment import SERVER_KEY
from tandem.plan import Plan


def serving_settings(plan: Plan) -> dict[str, Any]:
    """Servers that were started with other values than these are replaced."""
    layout = plan.layout
    return {
        "model": (plan.model_folder, plan.learning["model"]),
        "servers": (layout.num_servers, layout.bundle, layout.dtype, plan.one_node),
        "env": plan.env,
    }


class Keeper:
    def __init__(self, index: int, settings: dict[str, Any]) -> None:
        self._index, self._settings = index, settings
        self._running: tuple[subprocess.Popen[bytes], ServerInfo] | None = None

    def settings(self) -> dict[str, Any]:
        return self._settings

    def ensure_server(self, plan: Plan) -> ServerInfo:
        """Returns at once. Requests queue on the socket until the server has loaded its model."""
        if self._running is None or self._running[0].poll() is not None:
            self._running = self._start(plan)
        return self._running[1]

    def _start(self, plan: Plan) -> tuple[subprocess.Popen[bytes], ServerInfo]:
        address, log = enter_node(plan, f"server-{self._index}")
        share_cores(plan, plan.layout.num_servers)
        key = secrets.token_urlsafe(32)
        # The keeper binds the port and hands it on, so nobody can take it in between.
        with socket.create_server((address, 0), backlog=1024) as listener:
            command = [sys.executable, "-P", "-m", "actors.engine", f"--model-path={plan.model_folder}"]
            command += [f"--device={plan.layout.device}", f"--dtype={plan.layout.dtype}"]
            process = subprocess.Popen(
                [*command, f"--socket-fd={listener.fileno()}"],
                stdin=subprocess.PIPE,
                pass_fds=[listener.fileno()],
                env={**os.environ, SERVER_KEY: key},
            )
            return process, ServerInfo(f"http://{address}:{listener.getsockname()[1]}", key, process.pid, log)
