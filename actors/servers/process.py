"""Starts and ends the process of one server, or of its part on one node."""

import json
import math
import os
import secrets
import socket
import sys
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from subprocess import PIPE, Popen
from typing import Any

import psutil

from actors.servers.client import ServerInfo
from tandem.config.sglang import as_arguments
from tandem.models.config import read_architecture
from tandem.models.served import config_overrides
from tandem.models.table import FP8_BLOCK
from tandem.planner.server_memory import COLOCATED_FRACTION
from tandem.system.environment import LOOPBACK, SERVER_KEY
from tandem.system.processes import kill
from tandem.system.text import read_json

EXIT_SECONDS = 120


@dataclass(frozen=True)
class ServerSpec:
    engine: str
    model: Path
    device: str
    dtype: str
    size: int = 1
    num_nodes: int = 1
    node_rank: int = 0
    colocated: bool = False
    python: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    hang_seconds: float = 60
    peers: tuple[str, ...] = ()
    """The addresses of all the nodes that the server spans."""


class ServerProcess:
    """Starts the process without waiting for it. The server answers once it has loaded its model."""

    def __init__(
        self, spec: ServerSpec, address: str, log: Path, env: Mapping[str, str], leader: ServerInfo | None = None
    ) -> None:
        """On a server's further nodes, `leader` is the first node's info, which gives the key and the rendezvous."""
        self._held, self._address = ExitStack(), address
        key, port, rendezvous = leader.key if leader else secrets.token_hex(24), self._hold_port(), None
        env, descriptors = {**env, SERVER_KEY: key}, []
        if spec.engine == "sglang":
            if spec.num_nodes > 1:
                rendezvous = leader.rendezvous if leader else f"{address}:{self._hold_port().getsockname()[1]}"
            command = _sglang_command(spec, address, port.getsockname()[1], rendezvous)
            env = self._sglang_defaults(spec) | env
            if env.get("CUDA_DEVICE_MAX_CONNECTIONS") == "1":  # That is for Megatron, and would queue SGLang's streams.
                del env["CUDA_DEVICE_MAX_CONNECTIONS"]
            env["PATH"] = os.pathsep.join([str(Path(command[0]).parent), env.get("PATH", os.defpath)])  # for its ninja
        else:
            port.listen(1024)  # Requests queue here while it loads.
            descriptors = [port.fileno()]
            command = [sys.executable, "-P", "-m", "actors.engine", f"--model-path={spec.model}"]
            command += [f"--device={spec.device}", f"--dtype={spec.dtype}", f"--socket-fd={port.fileno()}"]
            command += [f"--mem-fraction-static={COLOCATED_FRACTION}"] * spec.colocated
        with log.open("ab") as output:
            self._process = Popen(command, stdin=PIPE, stdout=output, stderr=output, pass_fds=descriptors, env=env)
        self.pid, self._children = self._process.pid, set[psutil.Process]()
        self.info = leader or ServerInfo(f"http://{address}:{port.getsockname()[1]}", key, self.pid, log, rendezvous)
        if descriptors:
            port.close()  # Or a dead server's port would go on taking connections.

    def exit_code(self) -> int | None:
        """Polls the process. It also records the children, which SGLang leaves behind when it crashes."""
        if (code := self._process.poll()) is None:
            with suppress(psutil.Error):
                self._children.update(psutil.Process(self.pid).children(recursive=True))
        return code

    def is_frozen(self) -> bool:
        with suppress(psutil.Error):
            return psutil.Process(self.pid).status() == psutil.STATUS_STOPPED
        return False

    def end(self) -> None:
        """Kills the server and its children, and waits until their GPU memory is free."""
        self.exit_code()
        self._process.kill()
        kill(self._children, EXIT_SECONDS)
        self._process.communicate(timeout=EXIT_SECONDS)
        self._held.close()

    def _hold_port(self) -> socket.socket:
        """Reserves a free port by binding it. As long as we don't listen on it, SGLang can."""
        held = self._held.enter_context(socket.socket())
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind((self._address, 0))
        return held

    def _sglang_defaults(self, spec: ServerSpec) -> dict[str, str]:
        # By default, SGLang finds its address by probing the route to a public one.
        env = {"SGLANG_HOST_IP": self._address, "SGLANG_HEALTH_CHECK_TIMEOUT": str(math.ceil(spec.hang_seconds))}
        if spec.num_nodes == 1:  # Its ranks would otherwise meet at a port that is open on every interface.
            folder = self._held.enter_context(tempfile.TemporaryDirectory(prefix="tandem-sglang-"))
            env["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{folder}/store"
        # With data-parallel attention its parts unpickle what reaches them over TCP, so only they may connect.
        peers = dict.fromkeys([LOOPBACK, self._address, *spec.peers])
        env |= {"SGLANG_ZMQ_ALLOWED_PEERS": ",".join(peers), "SGLANG_ZMQ_SOURCE_IP": self._address}
        if spec.colocated and spec.device == "cuda":  # Or its graphs' memory would stay while it sleeps.
            env["SGLANG_MEMORY_SAVER_CUDA_GRAPH"] = "1"
        return env | ({"SGLANG_USE_CPU_ENGINE": "1"} if spec.device == "cpu" else {})


def _sglang_command(spec: ServerSpec, address: str, port: int, rendezvous: str | None) -> list[str]:
    # Our first pause could abort its warm-up request, and that ends the server. Our probe warms it up instead.
    options: dict[str, Any] = {"skip_server_warmup": True, "log_level_http": "warning"}
    if spec.colocated and spec.device == "cuda":
        options |= {"enable_memory_saver": True, "mem_fraction_static": COLOCATED_FRACTION}
        options["enable_draft_weights_cpu_backup"] = True  # No sync would bring the speculative layers back.
    if spec.device == "cpu":
        options["sleep_on_idle"] = True  # Or it would spin on a core that the trainer needs.
    if (model := read_architecture(spec.model)).image_options:
        options["mm_process_config"] = {"image": model.image_options}
    options |= spec.options
    overrides = config_overrides(model, read_json(spec.model / "config.json"))
    if (options.get("quantization"), options.get("load_format")) == ("fp8", "dummy"):
        blocks = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [FP8_BLOCK] * 2}
        overrides["quantization_config"] = blocks
    if overrides:
        given = options.get("json_model_override_args") or {}
        given = json.loads(given) if isinstance(given, str) else given
        options["json_model_override_args"] = overrides | given
    options |= {"model_path": spec.model, "device": spec.device, "dtype": spec.dtype, "tp_size": spec.size}
    options |= {"host": address, "port": port}
    if rendezvous:
        options |= {"nnodes": spec.num_nodes, "node_rank": spec.node_rank, "dist_init_addr": rendezvous}
    script = Path(__file__).with_name("start_sglang.py")
    return [spec.python or sys.executable, "-P", str(script), *as_arguments(options)]
