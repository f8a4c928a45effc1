"""How a run's ranks and servers fit on the cluster."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tandem.config.schema import ClusterConfig, Config, RolloutConfig
from tandem.errors import InputError
from tandem.hardware import HARDWARE, Node
from tandem.messages import count

DeviceKind = Literal["cpu", "cuda"]


@dataclass(frozen=True)
class Layout:
    """Sizes count GPUs. On a CPU they count processes."""

    device: DeviceKind
    dtype: str
    num_ranks: int
    tp: int
    engine: str
    """embedded or sglang for servers that we start, and attached for those of `rollout.urls`."""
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

    @property
    def num_servers(self) -> int:
        return len(self.server_sizes)

    @property
    def trainer_bundles(self) -> list[int]:
        """What must lie on one node. Colocated ranks sit in the servers' bundles."""
        return [] if self.colocated else [self.tp] * (self.num_ranks // self.tp)

    @property
    def server_bundles(self) -> list[int]:
        if self.colocated:
            return [self.gpus_per_node] * self.num_nodes if self.gpus_per_node else [sum(self.server_sizes)]
        return [] if self.engine == "attached" else [part for size in self.server_sizes for part in self.parts(size)]

    def parts(self, size: int) -> list[int]:
        """A server's share of each of its nodes."""
        return [self.gpus_per_node] * (size // self.gpus_per_node) if 0 < self.gpus_per_node < size else [size]

    def resources(self, size: int) -> dict[str, float]:
        # On a CPU all take turns on the same cores, so this only ties them to a node.
        return {"CPU": size, "GPU": size} if self.device == "cuda" else {"CPU": size / 10}

    def describe(self) -> str:
        kind = {"sglang": "SGLang"}.get(self.engine, self.engine)
        parts = f"{count(self.num_ranks, 'trainer rank')} and {count(self.num_servers, f'{kind} server')}"
        parts += f" in {self.dtype}{', taking turns' * self.colocated}. Weights go by {self.sync}."
        if self.device == "cpu":
            return f"No GPU in use: running on the CPU, with {parts}"
        return f"Running on {count(sum(self.trainer_bundles + self.server_bundles), 'GPU')}, with {parts}"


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

    layout = _divide(config, per_node, gpu_nodes)
    if per_node:
        _check_kind(cluster, gpu_nodes)
        _check_division(layout)
    if not cluster.autoscale:
        _check_size(cluster, layout, gpu_nodes if per_node else nodes)
    return layout


def _divide(config: Config, per_node: int, gpu_nodes: Sequence[Node]) -> Layout:
    trainer, rollout, num_gpus = config.trainer, config.rollout, config.cluster.nodes * per_node
    engine = _engine(rollout, on_gpus=bool(num_gpus))
    colocated = num_gpus == 1 and not rollout.urls if rollout.colocate is None else rollout.colocate

    sizes = rollout.tp if len(rollout.tp) > 1 else rollout.tp * (rollout.servers or len(rollout.urls))
    for_servers = (
        0 if colocated or rollout.urls else sum(sizes) or max(1, num_gpus // 2 // rollout.tp[0]) * rollout.tp[0]
    )
    num_ranks = trainer.tp * (trainer.dp or max(1, (num_gpus - for_servers) // trainer.tp))
    sizes = sizes or rollout.tp * max(1, (num_gpus - (0 if colocated else num_ranks)) // rollout.tp[0])
    links = [node.nvlink for node in gpu_nodes]
    return Layout(
        device="cuda" if num_gpus else "cpu",
        dtype=trainer.dtype if trainer.dtype != "auto" else "bfloat16" if num_gpus else "float32",
        num_ranks=num_ranks,
        tp=trainer.tp,
        engine=engine,
        server_sizes=sizes,
        num_nodes=config.cluster.nodes,
        gpus_per_node=per_node,
        colocated=colocated,
        sync=_sync(rollout, colocated, on_gpus=bool(num_gpus), covered=num_ranks >= sum(sizes)),
        sync_backend="nccl" if num_gpus and not colocated else "gloo",  # NCCL refuses two members on one GPU.
        bucket_bytes=int(rollout.bucket_mib * 2**20),
        token_budget=trainer.token_budget or (4096 if num_gpus else 1024),
        nvlink=None if None in links else all(links) if links else bool(num_gpus and config.cluster.hardware),
    )


def _engine(rollout: RolloutConfig, *, on_gpus: bool) -> str:
    for_sglang = [key for key in ("sglang", "python") if getattr(rollout, key)] + ["tp"] * (max(rollout.tp) > 1)
    if rollout.urls:
        if unused := for_sglang + [key for key in ("servers", "colocate") if getattr(rollout, key)]:
            raise InputError(f"rollout.{unused[0]} is for servers that Tandem starts, and rollout.urls names others'.")
        return "attached"
    if rollout.engine == "sglang" or (rollout.engine == "auto" and on_gpus):
        return "sglang"
    if for_sglang:
        raise InputError(
            f"rollout.{for_sglang[0]} is for SGLang, but this run would start the embedded engine. Add "
            "--rollout.engine sglang."
        )
    return "embedded"


def _sync(rollout: RolloutConfig, colocated: bool, *, on_gpus: bool, covered: bool) -> str:
    if rollout.sync == "handles" and not (colocated and (covered or not on_gpus)):
        raise InputError("rollout.sync handles needs rollout.colocate, with a trainer rank on each GPU of a server.")
    return rollout.sync if rollout.sync != "auto" else "handles" if colocated and on_gpus and covered else "broadcast"


def _check_division(layout: Layout) -> None:
    per_node, num_gpus = layout.gpus_per_node, layout.num_nodes * layout.gpus_per_node
    served = 0 if layout.engine == "attached" else sum(layout.server_sizes)
    if (need := max(layout.num_ranks, served) if layout.colocated else layout.num_ranks + served) > num_gpus:
        raise InputError(
            f"{count(layout.num_ranks, 'trainer rank')} and {count(served, 'GPU')} of servers need {need} GPUs, but "
            f"the run has {num_gpus}. Lower trainer.dp, rollout.servers or a tp, or raise cluster.nodes or "
            f"cluster.gpus_per_node{'' if layout.colocated or not served else ', or add --rollout.colocate'}."
        )
    if layout.num_nodes > 1 and per_node % layout.tp:
        raise InputError(f"trainer.tp is {layout.tp}, but it must divide a node's {per_node} GPUs.")
    for size in layout.server_sizes if served and layout.num_nodes > 1 else ():
        if per_node % size and size % per_node:
            raise InputError(f"rollout.tp is {size}, but it must divide a node's {per_node} GPUs, or be a multiple.")


def _check_kind(cluster: ClusterConfig, gpu_nodes: Sequence[Node]) -> None:
    for node in gpu_nodes:
        if cluster.hardware and node.gpu_name and node.kind != cluster.hardware:
            raise InputError(f"cluster.hardware is {cluster.hardware}, but {node.address} has {node.gpu_name}.")


def _check_size(cluster: ClusterConfig, layout: Layout, nodes: Sequence[Node]) -> None:
    def refuse(need: str, have: float, hint: str = "") -> InputError:
        return InputError(
            f"The run needs {need}, but the cluster has {have:g}.{hint} "
            "If the cluster grows on demand, say --cluster.autoscale true."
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
