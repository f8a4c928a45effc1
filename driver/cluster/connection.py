"""Connects to the Ray cluster that a job goes to: this home's head, or a foreign cluster that someone else started."""

import logging
import os
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from driver.cluster import head
from tandem.system.environment import LOOPBACK, bypass_proxy
from tandem.system.errors import InputError
from tandem.system.hardware import Node


@dataclass(frozen=True)
class Cluster:
    client: Any
    """Ray's JobSubmissionClient."""

    def nodes(self) -> list[Node]:
        """Returns the nodes with Ray's counts. Only a job on the nodes can read their kind of GPU and NVLink."""
        from ray.util.state import list_nodes

        alive = list_nodes(self.client.get_address(), filters=[("state", "=", "ALIVE")], limit=10_000, timeout=30)
        totals = [(node.node_ip, node.resources_total) for node in alive]
        return [Node(address, total.get("CPU", 0), int(total.get("GPU", 0))) for address, total in totals]


def foreign_address(address: str | None) -> str | None:
    """Returns `cluster.address` or RAY_ADDRESS, unless it names our own head, as it does after `tandem env`."""
    address = address or os.environ.get("RAY_ADDRESS") or None
    ours = head.running() if address else None
    return None if ours and address in (ours.address, ours.dashboard) else address


def connect_to_head(ours: head.Head) -> Cluster:
    os.environ.pop("RAY_AUTH_TOKEN", None)  # It would override the head's token file.
    os.environ.update(ours.client_env())
    return _connect(ours.dashboard)


def connect_to_foreign(address: str) -> Cluster:
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname, parts.port or {"http": 80, "https": 443}.get(parts.scheme)
    except ValueError:
        host = port = None
    if not host or not port or parts.scheme not in ("", "http", "https"):
        raise InputError(f"The Ray address {address!r} should look like http://HOST:8265 or HOST:6379.")
    if not head.port_open(host, port):
        raise InputError(
            f"Nothing answers at the Ray address {address}. Start that cluster, or leave out --cluster.address and "
            "unset RAY_ADDRESS, and Tandem starts a head of its own."
        )
    os.environ.update(bypass_proxy([host], os.environ))
    if host in (LOOPBACK, "localhost"):
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    if not parts.scheme and (problem := head.status_problem(address, {})):
        raise InputError(f"At the Ray address {address}, {problem}\nA dashboard's address starts with http://.")
    return _connect(address)


def _connect(address: str) -> Cluster:
    # Ray reads its token settings on import, and lets this variable win over any address that it is given.
    os.environ["RAY_API_SERVER_ADDRESS"] = address
    from ray.job_submission import JobSubmissionClient

    for name in (JobSubmissionClient.__module__, "ray.dashboard.modules.dashboard_sdk", "ray._private.runtime_env"):
        logging.getLogger(name).setLevel(logging.WARNING)
    try:
        return Cluster(JobSubmissionClient(address))
    except Exception as error:  # Ray's, requests' and gRPC's errors share no other base.
        raise InputError(f"The Ray cluster at {address} takes no jobs from here: {error}") from None
