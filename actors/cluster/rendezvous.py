"""The TCP store at which the members of a torch.distributed group find each other."""

import socket
from datetime import timedelta

import torch.distributed as dist


def host_store(address: str, world_size: int, timeout: timedelta) -> dist.TCPStore:
    """Listens on a free port of `address` alone. torch's own socket would listen on every interface."""
    listener = socket.create_server((address, 0))
    port, descriptor = listener.getsockname()[1], listener.detach()
    return dist.TCPStore(address, port, world_size, True, timeout, wait_for_workers=False, master_listen_fd=descriptor)


def join_store(address: str, port: int, world_size: int, timeout: timedelta) -> dist.TCPStore:
    return dist.TCPStore(address, port, world_size, False, timeout)
