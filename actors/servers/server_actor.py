"""The Ray actor that owns one server process. It runs no code of the user's, so no edit ever has to replace it."""

import asyncio
import os
import signal
from dataclasses import dataclass, replace
from typing import Any

import ray

from actors.cluster.gpu_assignment import GpuAssignment
from actors.cluster.node import enter_node, share_cores
from actors.cluster.placement import nodes_of
from actors.cluster.remote import Actor
from actors.servers.client import ServerInfo
from actors.servers.process import ServerProcess, ServerSpec
from tandem.config.sglang import DELTA_LOADER
from tandem.models.adapters.lora import module_names
from tandem.plan import Plan
from tandem.planner.layout import ServerKey
from tandem.run.heartbeat import Heartbeat
from tandem.system.code_digest import code_digest
from tandem.system.paths import CODE_ROOT

SGLANG_MASK_TOKENS = 4096


def serving_settings(plan: Plan) -> dict[str, Any]:
    """Returns the settings that shape a server. A new job replaces servers that were started with other values."""
    layout, rollout = plan.layout, plan.config.rollout
    # A launcher stages Tandem in another folder after each edit.
    libraries = [entry for entry in plan.env.get("PYTHONPATH", "").split(os.pathsep) if entry != str(CODE_ROOT)]
    sizes = (
        (layout.server_sizes, layout.server_bundles) if layout.fixed_servers else layout.parts(layout.server_sizes[0])
    )
    return {
        "model": (plan.model_folder, plan.learning["model"]),
        "placement": (layout.device, sizes, layout.frozen_sizes, layout.colocated, plan.one_node),
        "dtype": layout.dtype,
        "engine": (layout.engine, code_digest("server") if layout.engine == "embedded" else rollout.python),
        "options": _policy_options(plan) | rollout.sglang,
        "judge or teacher": {
            role: (each, plan.learning[f"{role}.model"]) for role, each in plan.served_folders.items()
        },
        "environment": plan.env | {"PYTHONPATH": libraries},
        "Tandem release": ServerInfo.__module__,  # Releases can exchange pickles only if their modules agree.
    }


def _policy_options(plan: Plan) -> dict[str, Any]:
    """Returns the options that SGLang needs to take what the trainer sends, and to tell how it sampled."""
    layout, options = plan.layout, dict[str, Any]()
    if layout.engine != "sglang":
        return options
    if layout.sends_adapter and (lora := plan.config.lora.adapter):
        options |= {"enable_lora": True, "lora_strict_loading": True, "max_lora_rank": lora.rank}
        options |= {"lora_target_modules": module_names(plan.architecture, lora), "max_loras_per_batch": 2}
        options |= {"lora_backend": "torch_native"} if layout.device == "cpu" else {}
    options |= {"custom_weight_loader": [DELTA_LOADER]} if layout.sync == "delta" else {}
    if layout.serves_fp8:  # It starts with random weights, since the model's files are not quantized.
        options |= {"quantization": "fp8", "load_format": "dummy"}
    if (size := 2 * (plan.config.rollout.mask_size or 0)) > SGLANG_MASK_TOKENS:  # Ties can exceed top-k.
        options["sampling_mask_max_tokens"] = size
    return options | ({"enable_return_routed_experts": True} if layout.replays_routes else {})


class ServerActor:
    """A server that spans nodes has one of these on each. The first node's is the leader, and has the server's URL."""

    def __init__(
        self, key: ServerKey, size: int, node_rank: int, parts: list[GpuAssignment], settings: dict[str, Any]
    ) -> None:
        """`parts` has the server's bundle on each of its nodes. Unless it names GPUs, the actor's own are used."""
        self._key, self._size, self._node_rank, self._settings = key, size, node_rank, settings
        self._gpus = replace(parts[node_rank], devices=parts[node_rank].devices or tuple(map(str, ray.get_gpu_ids())))
        self._bundles = [part.bundle for part in parts]
        self._process: ServerProcess | None = None
        self._heartbeat: Heartbeat | None = None
        self._last_up: ServerInfo | None = None

    def settings(self) -> dict[str, Any]:
        return self._settings

    def start(self, plan: Plan, leader: ServerInfo | None = None) -> ServerInfo:
        """Starts the server, unless it is running already."""
        if self._process and (self._process.exit_code() is not None or leader not in (None, self._process.info)):
            self.stop(self._process.info)
        self._process = self._process or self._launch(plan, leader)
        if not leader:
            info, older = self._process.info, self._heartbeat
            gpus, path = self._size if self._gpus.devices else 0, plan.folder.heartbeat(f"server-{self._key}")
            self._heartbeat = Heartbeat(path, lambda: {"url": info.url, "gpus": gpus}, info.pid)
            if older:
                older.close()
        return self._process.info

    def stop(self, info: ServerInfo) -> None:
        if self._process and self._process.info == info:
            self._process.end()
            self._process = None

    def exit_code(self, info: ServerInfo) -> int | None:
        return self._process.exit_code() if self._process and self._process.info == info else -signal.SIGKILL

    def note_up(self, info: ServerInfo) -> None:
        self._last_up = info

    def is_loading(self, info: ServerInfo) -> bool:
        return info != self._last_up and not (self._process and self._process.is_frozen())

    def _launch(self, plan: Plan, leader: ServerInfo | None) -> ServerProcess:
        layout, rollout, size = plan.layout, plan.config.rollout, self._size
        role = self._key if isinstance(self._key, str) else None
        name = (role or f"server-{self._key}") + f"-node-{self._node_rank}" * bool(leader)
        address, log = enter_node(plan, name, self._gpus)
        share_cores(plan, sum(layout.started_sizes))
        spec = ServerSpec(
            layout.frozen_engine if role else layout.engine,
            plan.served_folders[role] if role else plan.model_folder,
            layout.device,
            layout.dtype,
            size=size,
            num_nodes=len(layout.parts(size)),
            node_rank=self._node_rank,
            colocated=layout.colocated,
            python=rollout.python,
            options=({} if role else _policy_options(plan)) | rollout.sglang,
            hang_seconds=plan.config.run.hang_seconds,
            peers=self._addresses(),
        )
        return ServerProcess(spec, address, log, os.environ, leader)

    def _addresses(self) -> tuple[str, ...]:
        """Returns the addresses of the server's nodes, which may be others after a node was lost."""
        group = ray.util.get_current_placement_group()
        assert group
        nodes = {node for bundle, node in nodes_of(group).items() if bundle in self._bundles}
        return tuple(node["NodeManagerAddress"] for node in ray.nodes() if node["NodeID"] in nodes)


@dataclass(frozen=True)
class ActorOwner:
    """The ServerOwner of a server that the run started. It calls the server's actor on each of its nodes."""

    actors: list[Actor[ServerActor]]
    plan: Plan

    async def start(self) -> ServerInfo:
        info = await self.actors[0].submit(ServerActor.start, self.plan)
        await asyncio.gather(*(actor.submit(ServerActor.start, self.plan, info) for actor in self.actors[1:]))
        return info

    async def stop(self, info: ServerInfo) -> None:
        await asyncio.gather(*(actor.submit(ServerActor.stop, info) for actor in self.actors))

    async def exit_code(self, info: ServerInfo) -> int | None:
        codes = await asyncio.gather(*(actor.submit(ServerActor.exit_code, info) for actor in self.actors))
        return next((code for code in codes if code is not None), None)

    async def note_up(self, info: ServerInfo) -> None:
        await self.actors[0].submit(ServerActor.note_up, info)

    async def is_loading(self, info: ServerInfo) -> bool:
        return all(await asyncio.gather(*(actor.submit(ServerActor.is_loading, info) for actor in self.actors)))
