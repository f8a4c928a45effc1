"""How a run's ranks and servers fit on the cluster."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tandem.config.schema import ClusterConfig, Config
from tandem.errors import InputError
from tandem.hardware import HARDWARE, Node
from tandem.messages import count

DeviceKind = Literal["cpu", "cuda"]


@dataclass(frozen=True)
class Layout:
    device: DeviceKind
    dtype: str
    num_ranks: int
    num_servers: int
    token_budget: int
    shared_gpu: bool
    """The one rank and the one server live on the same GPU."""
    nvlink: bool | None
    """None until `nvidia-smi` has been read on the nodes."""

    @property
    def bundle(self) -> dict[str, float]:
        """What Ray reserves for one rank or one server."""
        if self.device == "cpu":
            return {"CPU": 0.1}  # They take turns on the same cores, so this only ties them to a node.
        return {"CPU": 1, "GPU": 0.5 if self.shared_gpu else 1}

    def describe(self) -> str:
        parts = f"{count(self.num_ranks, 'trainer rank')} and {count(self.num_servers, 'server')} in {self.dtype}"
        if self.device == "cpu":
            return f"No GPU in use: running on the CPU, with {parts}."
        return f"Running {parts}, on {'one shared GPU' if self.shared_gpu else 'a GPU each'}."


def trusted_nodes(cluster: ClusterConfig) -> list[Node]:
    """The nodes that `cluster.hardware` promises."""
    assert cluster.hardware
    gpus = HARDWARE[cluster.hardware].gpus_per_node
    return [Node("127.0.0.1", cpus=8 * gpus, gpus=gpus, gpu_name=cluster.hardware, nvlink=True)] * cluster.nodes


def plan_layout(config: Config, nodes: Sequence[Node]) -> Layout:
    """Raises InputError, with need and have, if the nodes can never hold the run."""
    cluster = config.cluster
    gpu_nodes = sorted((node for node in nodes if node.gpus), key=lambda node: -node.gpus)[: cluster.nodes]
    per_node = cluster.gpus_per_node
    if per_node is None and gpu_nodes:
        per_node = gpu_nodes[-1].gpus
    elif per_node is None:
        per_node = HARDWARE[cluster.hardware].gpus_per_node if cluster.hardware else 0

    layout = _divide(config, cluster.nodes * per_node, gpu_nodes)
    if per_node:
        _check_kind(cluster, gpu_nodes)
    if not cluster.autoscale:
        _check_size(cluster, layout, per_node, gpu_nodes if per_node else nodes)
    return layout


def _divide(config: Config, num_gpus: int, gpu_nodes: Sequence[Node]) -> Layout:
    trainer, num_servers = config.trainer, config.rollout.servers
    num_ranks = trainer.dp or max(1, num_gpus - (num_servers or num_gpus // 2))
    num_servers = num_servers or max(1, num_gpus - num_ranks)
    shared_gpu = num_gpus == num_ranks == num_servers == 1
    if num_gpus and num_ranks + num_servers > num_gpus and not shared_gpu:
        raise InputError(
            f"{count(num_ranks, 'trainer rank')} and {count(num_servers, 'server')} need {num_ranks + num_servers} "
            f"GPUs, but the run has {num_gpus}. Lower trainer.dp or rollout.servers, or raise cluster.nodes or "
            "cluster.gpus_per_node."
        )
    links = [node.nvlink for node in gpu_nodes]
    return Layout(
        device="cuda" if num_gpus else "cpu",
        dtype=trainer.dtype if trainer.dtype != "auto" else "bfloat16" if num_gpus else "float32",
        num_ranks=num_ranks,
        num_servers=num_servers,
        token_budget=trainer.token_budget or (4096 if num_gpus else 1024),
        shared_gpu=shared_gpu,
        nvlink=None if None in links else all(links) if links else bool(num_gpus and config.cluster.hardware),
    )


def _check_kind(cluster: ClusterConfig, gpu_nodes: Sequence[Node]) -> None:
    for node in gpu_nodes:
        if cluster.hardware and node.gpu_name and node.kind != cluster.hardware:
            raise InputError(f"cluster.hardware is {cluster.hardware}, but {node.address} has {node.gpu_name}.")


def _check_size(cluster: ClusterConfig, layout: Layout, per_node: int, nodes: Sequence[Node]) -> None:
    def refuse(need: str, have: float, hint: str = "") -> InputError:
        return InputError(
            f"The run needs {need}, but the cluster has {have:g}.{hint} "
            "If the cluster grows on demand, say --cluster.autoscale true."
        )

    need_gpus, have_gpus = cluster.nodes * per_node, sum(min(node.gpus, per_node) for node in nodes)
    if need_gpus > have_gpus:
        hint = "" if nodes else " No GPU was found: `tandem doctor` shows what was."
        raise refuse(f"{count(need_gpus, 'GPU')} ({count(cluster.nodes, 'node')} of {per_node})", have_gpus, hint)
    if cluster.nodes > len(nodes):
        raise refuse(count(cluster.nodes, "node"), len(nodes))
    cpus = layout.bundle["CPU"]
    need_cpus = (layout.num_ranks + layout.num_servers) * cpus
    have_cpus = sum(min(node.cpus, node.gpus / layout.bundle["GPU"]) if per_node else node.cpus for node in nodes)
    if need_cpus > have_cpus:
        raise refuse(f"{count(need_cpus, 'CPU')} ({cpus:g} for each rank and server)", have_cpus)
