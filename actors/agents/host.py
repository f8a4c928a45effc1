"""Starts and ends a node's fork server. On the session's node this is a plain object, and on others a Ray actor."""

import os
import pickle
import secrets
import socket
import sys
from collections.abc import Sequence
from subprocess import PIPE, Popen
from typing import Protocol

from actors.agents.protocol import KEY_BYTES, AgentSetup, HostAddress
from tandem.data.order import apportion, interleave
from tandem.system.environment import LOOPBACK, bypass_proxy, python_path


class AgentHost(Protocol):
    async def address(self, failed: HostAddress | None = None) -> HostAddress:
        """Starts the fork server, unless it is running at another address than `failed`."""


def spread(hosts: Sequence[tuple[AgentHost, int]], num_workers: int | None) -> list[AgentHost]:
    """Returns each worker's host, in proportion to their CPUs."""
    usual = {str(at): min(max(cpus, 2), 16) for at, (_, cpus) in enumerate(hosts)}
    shares = apportion({str(at): cpus for at, (_, cpus) in enumerate(hosts)}, num_workers) if num_workers else usual
    return interleave([[hosts[int(at)][0]] * share for at, share in shares.items()])


class LocalHost:
    def __init__(self, setup: AgentSetup, host: str = LOOPBACK) -> None:
        self._setup, self._host = setup, host
        self._process: Popen[bytes] | None = None
        self._address = HostAddress(host, 0, b"")

    async def address(self, failed: HostAddress | None = None) -> HostAddress:
        if self._process is None or self._process.poll() is not None or failed == self._address:
            self.close()
            command = [sys.executable, "-P", "-m", "actors.agents.fork_server"]
            env = {**os.environ, **python_path(os.environ), **bypass_proxy([], os.environ)}
            with socket.create_server((self._host, 0), backlog=socket.SOMAXCONN) as listener:  # They queue as it loads.
                self._address = HostAddress(self._host, listener.getsockname()[1], secrets.token_bytes(KEY_BYTES))
                self._process = Popen(command, stdin=PIPE, pass_fds=[listener.fileno()], env=env)
                self._send((self._setup, self._address.key, listener.fileno()))
        return self._address

    def close(self) -> None:
        """Closing the fork server's input also makes the guards end their workers."""
        if self._process and self._process.stdin:
            self._process.stdin.close()
            self._process.kill()
            self._process.wait()

    def _send(self, message: object) -> None:
        assert self._process and self._process.stdin
        pickle.dump(message, self._process.stdin)
        self._process.stdin.flush()
