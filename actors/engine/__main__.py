"""Serves a model over SGLang's protocol. The key that clients must send is read from TANDEM_SERVER_KEY."""

import argparse
import asyncio
import os
import socket
import sys
import threading
from pathlib import Path

from actors.compute.quick_imports import quick_imports
from tandem.planner.server_memory import DEDICATED_FRACTION
from tandem.system.environment import LOOPBACK, SERVER_KEY
from tandem.system.errors import TandemError


async def serve(arguments: argparse.Namespace, listener: socket.socket, key: str) -> None:
    # Imported late: the socket already queues requests, and a wrong flag costs no wait.
    with quick_imports(on_cpu=arguments.device == "cpu"):
        from aiohttp import web

        from actors.compute import device
        from actors.engine.decoder import Decoder
        from actors.engine.server import EngineServer

        def load() -> Decoder:
            compute = device.choose(arguments.device, arguments.dtype)
            print(f"Loading {arguments.model_path}: {compute}.", flush=True)
            return Decoder(arguments.model_path, compute, arguments.max_total_tokens, arguments.mem_fraction_static)

        server = EngineServer(load, key)
    runner = web.AppRunner(server.application(), access_log=None, handler_cancellation=True)
    await runner.setup()
    await web.SockSite(runner, listener, backlog=1024).start()
    host, port = listener.getsockname()
    print(f"Serving {arguments.model_path} at http://{host}:{port}.", flush=True)
    await server.run()


def exit_with_owner() -> None:
    """Exits when the owning process does. Standard input is a pipe from it, and closes however it dies."""
    os.read(0, 1)
    os._exit(0)


def main() -> None:
    parser = argparse.ArgumentParser("python -m actors.engine", description=__doc__)
    parser.add_argument("--model-path", type=Path, required=True)
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--max-total-tokens", type=int, help="the size of the KV cache")
    fraction = "the fraction of a GPU's free memory for weights and KV cache"
    parser.add_argument("--mem-fraction-static", type=float, default=DEDICATED_FRACTION, help=fraction)
    parser.add_argument("--host", default=LOOPBACK)
    parser.add_argument("--port", type=int, default=30000)
    parser.add_argument("--socket-fd", type=int, help="serve on the owner's socket, and exit when the owner does")
    arguments = parser.parse_args()
    if not os.environ.get(SERVER_KEY):
        parser.error(f"set {SERVER_KEY} to the key that clients must send")

    try:
        if arguments.socket_fd is None:
            listener = socket.create_server((arguments.host, arguments.port))
        else:
            listener = socket.socket(fileno=arguments.socket_fd)
            threading.Thread(target=exit_with_owner, daemon=True).start()
        asyncio.run(serve(arguments, listener, os.environ[SERVER_KEY]))
    except (TandemError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
