"""A run's layout: how its trainer ranks and rollout servers divide the cluster."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from tandem.config.schema import ClusterConfig
from tandem.planner.parallelism import Parallelism
from tandem.system.errors import InputError
from tandem.system.hardware import HARDWARE, Node
from tandem.system.messages import count

DeviceKind = Literal["cpu", "cuda"]
ServerKey = int | str
"""The number of one of the policy's servers, or the role of a frozen model's."""


@dataclass(frozen=True)
class Layout:
    """All sizes count GPUs, or processes in a run without GPUs."""

    device: DeviceKind
    dtype: str
    parallel: Parallelism
    engine: str
    """embedded or sglang for servers that we start, attached for those of `rollout.urls`, and none in SFT."""
    server_sizes: tuple[int, ...]
    num_nodes: int
    gpus_per_node: int
    colocated: bool
    sync: str
    sync_backend: str
    bucket_bytes: int
    token_budget: int
    nvlink: bool | None
    """None until `nvidia-smi` has been read on the nodes."""
    trains: bool = True
    frozen_sizes: dict[str, int] = field(default_factory=dict)
    """The sizes of the judge's and the teacher's servers, which come after the others."""
    sends_adapter: bool = False
    """Whether a sync sends only the LoRA adapter, once the servers have the base model."""
    replays_routes: bool = False
    gpu_bytes: int | None = None
    checkpoints_in_memory: bool = False
    serves_fp8: bool = False
    overlaps: bool = False
    """Whether the trainer works on a batch's finished groups while the servers generate the rest."""

    @property
    def served_dtype(self) -> str:
        return "fp8" if self.serves_fp8 else self.dtype

    @property
    def frozen_engine(self) -> str:
        return {"attached": "sglang" if self.device == "cuda" else "embedded"}.get(self.engine, self.engine)

    @property
    def started_servers(self) -> dict[ServerKey, int]:
        """The size of each server that Tandem starts."""
        return dict([*enumerate(self.server_sizes * (self.engine != "attached")), *self.frozen_sizes.items()])

    @property
    def started_sizes(self) -> tuple[int, ...]:
        return tuple(self.started_servers.values())

    @property
    def fixed_servers(self) -> str | None:
        """Says why the number of servers can't change while they run, or returns None if it can."""
        reasons = {
            "the run generates nothing": not self.server_sizes,
            "they are those of rollout.urls": self.engine == "attached",
            "they share the trainer's GPUs (rollout.colocate)": self.colocated,
            "rollout.tp gives a size for each": len(set(self.server_sizes)) > 1,
        }
        return next((reason for reason, holds in reasons.items() if holds), None)

    @property
    def num_ranks(self) -> int:
        return self.parallel.num_ranks * self.trains

    @property
    def num_servers(self) -> int:
        return len(self.server_sizes)

    @property
    def trainer_bundles(self) -> list[int]:
        """The sizes of the trainer's placement bundles, a TP group each. Colocated ranks use the servers' bundles."""
        return [] if self.colocated else [self.parallel.tp] * (self.num_ranks // self.parallel.tp)

    @property
    def server_bundles(self) -> list[int]:
        if self.colocated:
            return [self.gpus_per_node] * self.num_nodes if self.gpus_per_node else [sum(self.started_sizes)]
        return [part for size in self.started_sizes for part in self.parts(size)]

    def parts(self, size: int) -> list[int]:
        """How many GPUs a server of this size has on each of its nodes."""
        return [self.gpus_per_node] * (size // self.gpus_per_node) if 0 < self.gpus_per_node < size else [size]

    def resources(self, size: int) -> dict[str, float]:
        # Without GPUs all processes use the same cores, so this request only ties them to a node.
        return {"CPU": size, "GPU": size} if self.device == "cuda" else {"CPU": size / 10}

    def problem(self) -> str | None:
        """Says why the layout can't be placed on its nodes, or returns None if it can."""
        per_node, num_gpus = self.gpus_per_node, self.num_nodes * self.gpus_per_node
        served = sum(self.started_sizes)
        for role in self.frozen_sizes if self.colocated and num_gpus else ():
            return f"{role}.model needs GPUs of its own, so it can't go with rollout.colocate. Give {role}.url instead."
        if (need := max(self.num_ranks, served) if self.colocated else self.num_ranks + served) > num_gpus > 0:
            return (
                f"{count(self.num_ranks, 'trainer rank')} and {count(served, 'GPU')} of servers need {need} GPUs, but "
                f"the run has {num_gpus}. Lower a parallel size or rollout.servers, or raise cluster.nodes or "
                f"cluster.gpus_per_node{'' if self.colocated or not served else ', or add --rollout.colocate'}."
            )
        if self.trains and self.num_nodes > 1 and per_node % self.parallel.tp:
            return f"trainer.tp is {self.parallel.tp}, but it must divide a node's {per_node} GPUs."
        for size in self.started_sizes if self.num_nodes > 1 and per_node else ():
            if per_node % size and size % per_node:
                return f"rollout.tp is {size}, but it must divide a node's {per_node} GPUs, or be a multiple."
        return None

    def describe(self) -> str:
        kind = {"sglang": "SGLang"}.get(self.engine, self.engine)
        sides = [(self.num_ranks, "trainer rank"), (self.num_servers, f"{kind} server")]
        parts = f"{' and '.join(count(*side) for side in sides if side[0])} in {self.dtype}"
        parts += f"{', taking turns' * self.colocated}. Weights go by {self.sync}." if all(n for n, _ in sides) else "."
        parts += " After the first sync, only the adapter is sent." * self.sends_adapter
        parts += " The servers get them in FP8." * self.serves_fp8
        parts += " The trainer starts on finished groups." * self.overlaps
        parts += " The trainer replays the servers' routes." * self.replays_routes
        parts += "".join(f" The {role} has a server of its own." for role in self.frozen_sizes)
        if self.device == "cpu":
            return f"No GPU in use: running on the CPU, with {parts}"
        return f"Running on {count(sum(self.trainer_bundles + self.server_bundles), 'GPU')}, with {parts}"


def declared_nodes(cluster: ClusterConfig) -> list[Node]:
    """The nodes that `cluster.hardware` and `cluster.nodes` describe, for planning without seeing the cluster."""
    assert cluster.hardware
    gpus = HARDWARE[cluster.hardware].gpus_per_node
    return [Node("127.0.0.1", cpus=8 * gpus, gpus=gpus, gpu_name=cluster.hardware, nvlink=True)] * cluster.nodes


def check_cluster(cluster: ClusterConfig, layout: Layout, nodes: Sequence[Node], gpu_nodes: Sequence[Node]) -> None:
    """Raises InputError if these nodes can never hold the run, saying what it needs and what they have."""
    for node in gpu_nodes if layout.gpus_per_node and cluster.hardware else ():
        if node.gpu_name and node.kind != cluster.hardware:
            raise InputError(f"cluster.hardware is {cluster.hardware}, but {node.address} has {node.gpu_name}.")
    if not cluster.autoscale:
        _check_size(cluster, layout, gpu_nodes if layout.gpus_per_node else nodes)


def _check_size(cluster: ClusterConfig, layout: Layout, nodes: Sequence[Node]) -> None:
    def refuse(need: str, have: float, hint: str = "") -> InputError:
        return InputError(
            f"The run needs {need}, but the cluster has {have:g}.{hint} "
            "If the cluster grows on demand, add --cluster.autoscale true."
        )

    per_node = layout.gpus_per_node
    need_gpus, have_gpus = cluster.nodes * per_node, sum(min(node.gpus, per_node) for node in nodes)
    if need_gpus > have_gpus:
        hint = "" if nodes else " No GPU was found: `tandem doctor` shows what was."
        raise refuse(f"{count(need_gpus, 'GPU')} ({count(cluster.nodes, 'node')} of {per_node})", have_gpus, hint)
    if cluster.nodes > len(nodes):
        raise refuse(count(cluster.nodes, "node"), len(nodes))
    need_cpus = layout.resources(sum(layout.trainer_bundles + layout.server_bundles))["CPU"]
    have_cpus = sum(min(node.cpus, node.gpus) if per_node else node.cpus for node in nodes)
    if need_cpus > have_cpus:
        each = "1 for each GPU" if per_node else "0.1 for each rank and server"
        raise refuse(f"{count(need_cpus, 'CPU')} ({each})", have_cpus)
