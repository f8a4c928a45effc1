"""The connections from the first node to each other node, over which they start and exit together."""

import json
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any

from tandem.system.environment import LOOPBACK
from tandem.system.errors import RunError

POLL_SECONDS = 0.25
OnPoll = Callable[[], object]
"""Is called repeatedly during a wait, and may end the wait by raising."""


@dataclass(frozen=True)
class NodeRank:
    rank: int
    hosts: Sequence[str]

    def describe(self, rank: int) -> str:
        return f"{self.hosts[rank]} (node {rank})"


class RendezvousServer:
    """Runs on the first node. Each node learns its own address from its connection, so none has to probe for it."""

    def __init__(self, node: NodeRank) -> None:
        self._node = node
        self._connections: dict[int, Connection] = {}
        self.addresses = {0: LOOPBACK}

    def gather(self, port: int, key: bytes, seconds: float, on_poll: OnPoll) -> None:
        node, deadline = self._node, time.monotonic() + seconds
        if len(node.hosts) == 1:
            return
        try:
            listener = socket.create_server(("", port), backlog=len(node.hosts))
        except OSError as error:
            raise RunError(f"{node.hosts[0]} can't listen on port {port}: {error.strerror}. Set `port`.") from None
        with listener:
            listener.settimeout(POLL_SECONDS)
            while missing := [rank for rank in range(1, len(node.hosts)) if rank not in self._connections]:
                if time.monotonic() > deadline:
                    raise RunError(
                        f"{', '.join(map(node.describe, missing))} did not join {node.hosts[0]}:{port} in "
                        f"{seconds:g} seconds (join_minutes). Exclude that node, or allow more time."
                    )
                with suppress(TimeoutError):
                    threading.Thread(target=self._authenticate, args=(listener.accept()[0], key), daemon=True).start()
                on_poll()

    def broadcast(self, **message: Any) -> None:
        for connection in list(self._connections.values()):
            with suppress(OSError):
                connection.send_bytes(json.dumps(message).encode())

    def exit_codes(self) -> dict[str, int | None]:
        """Returns the exit status of each node that has newly ended its script, or None for a node that was lost."""
        exit_codes: dict[str, int | None] = {}
        for rank, connection in list(self._connections.items()):
            try:
                if connection.poll():
                    exit_codes[self._node.describe(rank)] = json.loads(connection.recv_bytes())
            except (EOFError, OSError):
                exit_codes[self._node.describe(rank)] = None
                del self._connections[rank]
        return exit_codes

    def _authenticate(self, sock: socket.socket, key: bytes) -> None:
        """Runs in a thread of its own, so that a stranger's connection blocks nobody."""
        with suppress(AuthenticationError, AssertionError, EOFError, OSError):
            ours, theirs, connection = sock.getsockname()[0], sock.getpeername()[0], _connection_over(sock)
            deliver_challenge(connection, key)
            answer_challenge(connection, key)
            rank = int(connection.recv_bytes())
            self.addresses |= {0: ours, rank: theirs}
            self._connections[rank] = connection


class RendezvousClient:
    """Connects a further node to the first."""

    def __init__(self, node: NodeRank, port: int, key: bytes, seconds: float, on_poll: OnPoll) -> None:
        self._head, deadline = node.describe(0), time.monotonic() + seconds
        while True:
            try:  # The first node's name may not even resolve yet.
                with socket.socket() as sock:
                    sock.settimeout(10)
                    sock.connect((node.hosts[0], port))
                    self.address, self.head_address = sock.getsockname()[0], sock.getpeername()[0]
                    self._connection = _connection_over(sock)
                if not self._connection.poll(10):
                    raise TimeoutError("something else listens there")
                answer_challenge(self._connection, key)
                deliver_challenge(self._connection, key)
                self._connection.send_bytes(b"%d" % node.rank)
                return
            except (AuthenticationError, AssertionError, EOFError, OSError) as error:
                if time.monotonic() > deadline:
                    raise RunError(
                        f"{node.describe(node.rank)} could not join {self._head} on port {port} in {seconds:g} "
                        f"seconds (join_minutes): {error}"
                    ) from None
            on_poll()
            time.sleep(2 * POLL_SECONDS)

    def receive(self) -> dict[str, Any]:
        """Returns the first node's next message, or an empty one if none comes within POLL_SECONDS."""
        try:
            return json.loads(self._connection.recv_bytes()) if self._connection.poll(POLL_SECONDS) else {}
        except (EOFError, OSError):
            raise RunError(f"{self._head} is gone.") from None

    def report(self, exit_code: int) -> None:
        with suppress(OSError):
            self._connection.send_bytes(b"%d" % exit_code)


def _connection_over(sock: socket.socket) -> Connection:
    """Turns on TCP keepalive, which notices a node that lost power after about two minutes."""
    sock.settimeout(None)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in ((socket.TCP_KEEPIDLE, 30), (socket.TCP_KEEPINTVL, 15), (socket.TCP_KEEPCNT, 6)):
        sock.setsockopt(socket.IPPROTO_TCP, option, value)
    return Connection(sock.detach())
