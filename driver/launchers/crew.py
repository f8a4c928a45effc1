"""The line from the first node to each of the others. Over it they start together, and leave together."""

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
Meanwhile = Callable[[], object]
"""Is called again and again during a wait, and may end it by raising."""


@dataclass(frozen=True)
class NodeRank:
    rank: int
    hosts: Sequence[str]

    def describe(self, rank: int) -> str:
        return f"{self.hosts[rank]} (node {rank})"


class RendezvousServer:
    """The first node's end. Each node learns its own address from the connection, so none has to probe for it."""

    def __init__(self, place: NodeRank) -> None:
        self._place = place
        self._lines: dict[int, Connection] = {}
        self.addresses = {0: LOOPBACK}

    def gather(self, port: int, key: bytes, seconds: float, meanwhile: Meanwhile) -> None:
        place, deadline = self._place, time.monotonic() + seconds
        if len(place.hosts) == 1:
            return
        try:
            listener = socket.create_server(("", port), backlog=len(place.hosts))
        except OSError as error:
            raise RunError(f"{place.hosts[0]} can't listen on port {port}: {error.strerror}. Set another.") from None
        with listener:
            listener.settimeout(POLL_SECONDS)
            while missing := [rank for rank in range(1, len(place.hosts)) if rank not in self._lines]:
                if time.monotonic() > deadline:
                    raise RunError(
                        f"{', '.join(map(place.describe, missing))} did not join {place.hosts[0]}:{port} in "
                        f"{seconds:g} seconds (join_minutes). Leave it out, or allow more time."
                    )
                with suppress(TimeoutError):
                    threading.Thread(target=self._greet, args=(listener.accept()[0], key), daemon=True).start()
                meanwhile()

    def tell(self, **message: Any) -> None:
        for line in list(self._lines.values()):
            with suppress(OSError):
                line.send_bytes(json.dumps(message).encode())

    def news(self) -> dict[str, int | None]:
        """From the nodes that have ended their work: an exit status, or None for one that is gone."""
        news: dict[str, int | None] = {}
        for rank, line in list(self._lines.items()):
            try:
                if line.poll():
                    news[self._place.describe(rank)] = json.loads(line.recv_bytes())
            except (EOFError, OSError):
                news[self._place.describe(rank)] = None
                del self._lines[rank]
        return news

    def _greet(self, link: socket.socket, key: bytes) -> None:
        """A stranger's connection holds up nobody."""
        with suppress(AuthenticationError, AssertionError, EOFError, OSError):
            ours, theirs, line = link.getsockname()[0], link.getpeername()[0], _line_over(link)
            deliver_challenge(line, key)
            answer_challenge(line, key)
            rank = int(line.recv_bytes())
            self.addresses |= {0: ours, rank: theirs}
            self._lines[rank] = line


class RendezvousClient:
    """Another node's end."""

    def __init__(self, place: NodeRank, port: int, key: bytes, seconds: float, meanwhile: Meanwhile) -> None:
        self._first, deadline = place.describe(0), time.monotonic() + seconds
        while True:
            try:  # The first node's name may not even resolve yet.
                with socket.socket() as link:
                    link.settimeout(10)
                    link.connect((place.hosts[0], port))
                    self.address, self.first_address = link.getsockname()[0], link.getpeername()[0]
                    self._line = _line_over(link)
                if not self._line.poll(10):
                    raise TimeoutError("something else listens there")
                answer_challenge(self._line, key)
                deliver_challenge(self._line, key)
                self._line.send_bytes(b"%d" % place.rank)
                return
            except (AuthenticationError, AssertionError, EOFError, OSError) as error:
                if time.monotonic() > deadline:
                    raise RunError(
                        f"{place.describe(place.rank)} could not join {self._first} on port {port} in {seconds:g} "
                        f"seconds (join_minutes): {error}"
                    ) from None
            meanwhile()
            time.sleep(2 * POLL_SECONDS)

    def hear(self) -> dict[str, Any]:
        """Empty if nothing comes within a moment."""
        try:
            return json.loads(self._line.recv_bytes()) if self._line.poll(POLL_SECONDS) else {}
        except (EOFError, OSError):
            raise RunError(f"{self._first} is gone.") from None

    def report(self, exit_code: int) -> None:
        with suppress(OSError):
            self._line.send_bytes(b"%d" % exit_code)


def _line_over(link: socket.socket) -> Connection:
    """A node that loses power is missed after about two minutes."""
    link.settimeout(None)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in ((socket.TCP_KEEPIDLE, 30), (socket.TCP_KEEPINTVL, 15), (socket.TCP_KEEPCNT, 6)):
        link.setsockopt(socket.IPPROTO_TCP, option, value)
    return Connection(link.detach())
