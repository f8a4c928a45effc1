"""A keeper owns one server process and nothing else, so that no edit of the user's ever has to replace it."""

import os
import secrets
import socket
import subprocess
import sys
from dataclasses import dataclass
from typing import Any

from actors.node import enter_node, share_cores
from actors.rollout.client import ServerInfo
from tandem.environment import SERVER_KEY
from tandem.plan import Plan
from tandem.run.changes import code_digest
from tandem.run.pulse import Pulse

EXIT_SECONDS = 120


def serving_settings(plan: Plan) -> dict[str, Any]:
    """Servers that were started with other values than these are replaced."""
    layout = plan.layout
    return {
        "model": (plan.model_folder, plan.learning["model"]),
        "number": layout.num_servers,
        "placement": (layout.bundle, plan.one_node),
        "dtype": layout.dtype,
        "engine": (plan.config.rollout.engine, code_digest("server")),
        "environment": plan.env,
    }


@dataclass
class Running:
    process: subprocess.Popen[bytes]
    info: ServerInfo


class Keeper:
    def __init__(self, index: int, settings: dict[str, Any]) -> None:
        self._index, self._settings = index, settings
        self._running: Running | None = None
        self._pulse: Pulse | None = None

    def settings(self) -> dict[str, Any]:
        return self._settings

    def ensure_server(self, plan: Plan, failed: ServerInfo | None) -> ServerInfo:
        """Returns at once. Requests queue on the socket until the server has loaded its model."""
        if self._running and self._running.info == failed:
            self._running.process.kill()
            self._running.process.wait(EXIT_SECONDS)  # Its GPU's memory is free only then.
        if self._running is None or self._running.process.poll() is not None:
            self._running = self._start(plan)
        info, older = self._running.info, self._pulse
        facts = {"url": info.url, "gpus": plan.layout.bundle.get("GPU", 0)}
        self._pulse = Pulse(plan.folder.pulse(f"server-{self._index}"), lambda: facts, info.pid)
        if older:
            older.close()
        return info

    def _start(self, plan: Plan) -> Running:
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
            return Running(process, ServerInfo(f"http://{address}:{listener.getsockname()[1]}", key, process.pid, log))
