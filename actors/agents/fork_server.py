"""A node's source of workers. It does the slow imports once, and forks a worker for each connection from the session.

So a worker starts in milliseconds, and the episodes of one that has crashed can each be run again in their own.
"""

import ast
import gc
import hmac
import importlib
import importlib.util
import os
import pickle
import select
import signal
import socket
import sys
from contextlib import suppress

import numpy as np
import psutil

from actors.agents.protocol import KEY_BYTES, AgentSetup, Exited, allow_many_connections, encode
from actors.agents.worker import AgentWorker
from tandem.chat.template import ChatTemplate
from tandem.chat.tokenizer import Tokenizer
from tandem.guard import fork_guarded
from tandem.images.processor import Images
from tandem.images.store import ImageStore
from tandem.system.errors import InputError

KEY_SECONDS = 2


def main() -> None:
    """Its input has the pickled setup, key and listening socket's descriptor. It exits when that input is closed."""
    owner = os.fdopen(os.dup(0), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    setup, key, descriptor = pickle.load(owner)
    listener = socket.socket(fileno=descriptor)
    allow_many_connections()
    os.environ.setdefault("OPENAI_AGENTS_DISABLE_TRACING", "1")  # By default, that package uploads each episode.
    images = Images(setup.model_folder, setup.architecture, ImageStore(setup.images_folder))
    template = ChatTemplate(Tokenizer(setup.model_folder, setup.template, images), setup.template_options)
    with suppress(InputError):  # A hook in slime's form needs no template.
        _ = template.ends
    _import_libraries(setup)
    gc.freeze()  # Collections in the workers then neither scan nor copy what was imported.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while owner.fileno() not in select.select([owner.fileno(), descriptor], [], [])[0]:
        with listener.accept()[0] as connection:
            if _has_key(connection, key) and not os.fork():
                listener.close()
                _become_worker(connection, owner.fileno(), setup, template)


def _has_key(connection: socket.socket, key: bytes) -> bool:
    with suppress(OSError):
        connection.settimeout(KEY_SECONDS)
        return hmac.compare_digest(connection.recv(KEY_BYTES), key)
    return False


def _become_worker(connection: socket.socket, owner: int, setup: AgentSetup, template: ChatTemplate) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    np.random.seed()  # Or all workers would draw the same numbers.
    max_bytes = setup.gib * 2**30 if setup.gib else psutil.virtual_memory().total / 4

    def report(reason: str) -> None:
        connection.sendall(encode(Exited(reason + " (rollout.agent_gib)" * reason.endswith("memory"))))

    fork_guarded([connection.fileno(), owner], max_bytes, report)
    try:
        AgentWorker(connection, setup, template).run()
    finally:
        os._exit(1)


def _import_libraries(setup: AgentSetup) -> None:
    """Imports the installed packages that the agents' files import. The files may open connections, so they wait."""
    texts = [text for file, text in setup.code.files.items() if _holds_an_agent(file, setup)]
    statements = [each for text in texts for each in ast.parse(text).body]
    names = [alias.name for each in statements if isinstance(each, ast.Import) for alias in each.names]
    names += [each.module for each in statements if isinstance(each, ast.ImportFrom) and each.module and not each.level]
    for name in names:
        with suppress(Exception):  # The worker reports it.
            spec = importlib.util.find_spec(name.partition(".")[0])
            if spec and spec.origin and spec.origin.startswith(sys.prefix) and "site-packages" in spec.origin:
                importlib.import_module(name)


def _holds_an_agent(file: str, setup: AgentSetup) -> bool:
    sources = (name.rpartition(":")[0] for name in setup.agents)
    return any(file.endswith((each, f"/{each.replace('.', '/')}.py")) for each in sources)


if __name__ == "__main__":
    main()
