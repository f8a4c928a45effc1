"""Chooses a run's layout. It keeps the sizes that the user gave, and fills in the rest with the cheapest that fit."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from tandem.config.schema import Config, RolloutConfig, TrainerConfig
from tandem.models.architecture import Architecture
from tandem.models.table import num_parameters
from tandem.planner.fitting import TRAINER_FRACTION, MemoryFit
from tandem.planner.host_memory import HostFit
from tandem.planner.layout import Layout, check_cluster
from tandem.planner.memory import ITEM_BYTES, RankMemory, gib
from tandem.planner.overlap import overlaps
from tandem.planner.parallelism import Parallelism, server_problem
from tandem.planner.server_memory import weight_bytes
from tandem.planner.serving import check_delta_sync, check_fp8, replays_routes, takes_adapter
from tandem.system.errors import InputError
from tandem.system.hardware import HARDWARE, Node
from tandem.system.messages import count

SERVER_FRACTION = 0.7
"""A server whose weights would take more than this fraction of a GPU gets more GPUs, if there are any."""
MAX_STAGES, MAX_CP = 32, 8

Choice = dict[str, int]
"""A value for each of DEFAULT_CHOICE's keys."""
DEFAULT_CHOICE = {"tp": 1, "pp": 1, "cp": 1, "ep": 1, "dp": 0}
DEFAULT_CHOICE |= {"recompute": False, "offload_optimizer": False, "colocate": False}
"""The choice that is tried first. A `dp` of 0 means as many replicas as the trainer's GPUs hold."""


@dataclass(frozen=True)
class Planned:
    layout: Layout
    memory: RankMemory
    """The memory of the trainer rank that needs the most."""
    advice: list[str]


def plan_layout(config: Config, nodes: Sequence[Node], model: Architecture) -> Planned:
    """Raises InputError if the requested layout can never work, and suggests one that can."""
    planner = _Planner(config, nodes, model)
    layout = planner.layout(planner.asked)
    if problem := planner.problem(layout):
        other = planner.nearest()
        raise InputError(problem + (f" A layout that can work: {_flags(other)}" if other else ""))
    check_cluster(config.cluster, layout, nodes, planner.gpu_nodes)
    if not (fitting := planner.fitting).fits(layout):
        layout = planner.best(fitting.fits) or planner.best(fitting.trainer_fits) or layout
    layout = fitting.with_largest_budget(layout)
    planner.refuse_unfit(layout)
    if layout.colocated and config.rollout.max_staleness:
        raise InputError(
            "With rollout.max_staleness, servers generate while the trainer trains, but here they take turns on the "
            "same GPUs. Give each its own (--rollout.colocate false), or set it to 0."
        )
    if layout.serves_fp8:
        kinds = {config.cluster.hardware, *(node.kind for node in planner.gpu_nodes)}
        check_fp8(model, layout, {HARDWARE[kind].generation for kind in kinds if kind})
    if layout.sync == "delta":
        check_delta_sync(model, colocated=layout.colocated, on_sglang=layout.engine == "sglang")
    memory = fitting.memory(layout.parallel, layout.token_budget)
    host = HostFit(config, layout, memory, planner.host_bytes)
    layout = replace(layout, checkpoints_in_memory=host.keeps_checkpoints(), overlaps=overlaps(config, layout))
    return Planned(layout, memory, [*planner.advice(layout), *host.advice()])


class _Planner:
    def __init__(self, config: Config, nodes: Sequence[Node], model: Architecture) -> None:
        self._config, self._model, cluster, trainer = config, model, config.cluster, config.trainer
        self.gpu_nodes = sorted((node for node in nodes if node.gpus), key=lambda node: -node.gpus)[: cluster.nodes]
        named = HARDWARE.get(cluster.hardware or "")
        found = self.gpu_nodes[-1].gpus if self.gpu_nodes else named.gpus_per_node if named else 0
        self._per_node = found if cluster.gpus_per_node is None else cluster.gpus_per_node
        self._frozen_sizes = {role: each.tp for role, each in config.served.items()}
        if 0 < cluster.nodes * self._per_node <= (num_frozen := sum(self._frozen_sizes.values())):
            role = max(self._frozen_sizes)
            raise InputError(f"{role}.model needs GPUs of its own, and none would be left. Give {role}.url instead.")
        self._num_gpus = self._per_node and cluster.nodes * self._per_node - num_frozen
        known = [size for node in self.gpu_nodes if (size := node.memory_per_gpu)]
        gpu_bytes = min(known, default=named.gpu_bytes if named else None) if self._num_gpus else None
        self.host_bytes = min(filter(None, (node.host_bytes for node in self.gpu_nodes or nodes)), default=None)
        self._dtype = trainer.dtype if trainer.dtype != "auto" else "bfloat16" if self._num_gpus else "float32"
        self._engine = _engine(config.rollout, on_gpus=bool(self._num_gpus)) if config.generates else "none"
        self.fitting = MemoryFit(config, model, self._dtype, self._engine, gpu_bytes)
        self._num_parameters = num_parameters(model)
        self._trains, self._has_muon = not config.eval.only, config.optimizer.name == "muon"
        self._has_both_sides = self._trains and config.generates and not config.rollout.urls
        """Whether the trainer and servers that we start divide the GPUs, or take turns on them."""
        self._server_sizes = config.rollout.tp or (self._smallest_server(None),)

        given = {key: getattr(config.rollout if key == "colocate" else trainer, key) for key in DEFAULT_CHOICE}
        given["pp"] = trainer.pp or len(trainer.stage_layers) or None
        given |= {"offload_optimizer": False} if self._has_muon else {}
        servers_need_all = self._num_gpus == 1 or (not config.rollout.tp and self._server_sizes[0] == self._num_gpus)
        if not self._has_both_sides or (servers_need_all and given["colocate"] is None):
            given["colocate"] = self._has_both_sides
        self._given = {key: value for key, value in given.items() if value is not None}
        self.asked = DEFAULT_CHOICE | self._given

    def layout(self, choice: Choice) -> Layout:
        trainer, rollout, num_gpus = self._config.trainer, self._config.rollout, self._num_gpus
        tp, pp, cp, ep, colocated = choice["tp"], choice["pp"], choice["cp"], choice["ep"], bool(choice["colocate"])
        least = ep // math.gcd(ep, tp * cp)
        dp = choice["dp"] or least * max(1, self._for_trainer(colocated) // (tp * pp * cp * least))
        has_replicas = Parallelism(tp, pp, cp, ep, dp).has_replicas(self._model)
        parallel = Parallelism(
            *(tp, pp, cp, ep, dp),
            sequence_parallel=tp > 1 and trainer.sequence_parallel,
            stage_layers=trainer.stage_layers or _uneven_stages(trainer, pp, self._model.num_layers),
            distributed_optimizer=trainer.distributed_optimizer and has_replicas and not self._has_muon,
            recompute=bool(choice["recompute"]),
            offload_optimizer=bool(choice["offload_optimizer"]),
        )
        left = num_gpus - (parallel.num_ranks if self._trains and not colocated else 0)
        each = self._server_sizes
        if colocated and not rollout.tp and not parallel.problem(self._model):
            each = (self._smallest_server(parallel),)
        sizes = self._given_servers(each) or each * max(1, left // each[0])
        sizes *= self._config.generates
        covered = parallel.num_ranks >= sum(sizes)
        syncs = self._trains and self._config.generates
        # SGLang keeps its routes in pinned memory, so on a CPU it only tells them if the user has seen to that.
        tell = self._engine == "attached" or (self._engine == "sglang" and bool(num_gpus or rollout.replay_routes))
        links = [node.nvlink for node in self.gpu_nodes]
        return Layout(
            device="cuda" if num_gpus else "cpu",
            dtype=self._dtype,
            parallel=parallel,
            engine=self._engine,
            server_sizes=sizes,
            num_nodes=self._config.cluster.nodes,
            gpus_per_node=self._per_node,
            colocated=colocated,
            sync=_sync(rollout, colocated, on_gpus=bool(num_gpus), covered=covered) if syncs else "none",
            sync_backend="nccl" if num_gpus and not colocated else "gloo",  # NCCL refuses two members on one GPU.
            bucket_bytes=int((rollout.bucket_mib or (512 if num_gpus else 128)) * 2**20),
            token_budget=self.fitting.least_budget(parallel, on_gpus=bool(num_gpus)),
            nvlink=None if None in links else all(links) if links else bool(num_gpus and self._config.cluster.hardware),
            trains=self._trains,
            frozen_sizes=self._frozen_sizes,
            sends_adapter=syncs
            and not colocated
            and takes_adapter(self._config, self._model, self._engine, max(sizes)),
            replays_routes=syncs and replays_routes(self._config, self._model, servers_tell=tell),
            gpu_bytes=self.fitting.gpu_bytes,
            serves_fp8=rollout.fp8,
        )

    def problem(self, layout: Layout) -> str | None:
        for size in set(layout.server_sizes) - {1}:
            if problem := server_problem(self._model, size):
                return f"{problem}. It can be {', '.join(map(str, self._usable_servers()))}."
        if self._trains and (problem := layout.parallel.problem(self._model)):
            return f"{problem}."
        lora, keys = self._config.lora.adapter, {"q_proj", "k_proj", "v_proj"}
        if lora and layout.parallel.tp > self._model.num_kv_heads and len(keys & {*lora.targets}) in (1, 2):
            return "With trainer.tp above the key-value heads, lora.targets needs q_proj, k_proj and v_proj, or none."
        return layout.problem()

    def best(self, fits: Callable[[Layout], bool]) -> Layout | None:
        """The cheapest layout that keeps the user's settings and fits."""
        choices = sorted(filter(self._may_fit, self._choices(self._given)), key=self._cost)
        return next(filter(fits, self._valid_layouts(choices)), None)

    def nearest(self) -> Layout | None:
        """The valid layout nearest to the user's settings. One that also fits in memory is preferred."""

        def distance(choice: Choice) -> float:
            ratios = ((choice[key] + 1) / (value + 1) for key, value in self._given.items())
            return sum(1 + abs(math.log(ratio)) for ratio in ratios if ratio != 1)

        fixed: Choice = {"colocate": False} if not (self._has_both_sides and self._num_gpus) else {}
        ranked = sorted(self._choices(fixed), key=lambda choice: (distance(choice), self._cost(choice)))
        fitting = filter(self.fitting.fits, self._valid_layouts(filter(self._may_fit, ranked)))
        return next(fitting, None) or next(self._valid_layouts(ranked), None)

    def refuse_unfit(self, layout: Layout) -> None:
        """Refuses a layout that won't fit, unless the user gave its sizes: the estimate may be too high."""
        if not self.fitting.trainer_fits(layout) and not self._given.keys() & {"tp", "pp", "cp", "ep", "dp"}:
            raise InputError(f"{self._unfit_trainer()} To try anyway, give the trainer's sizes, such as --trainer.tp.")
        if not self.fitting.servers_fit(layout) and not self._config.rollout.tp:
            raise InputError(f"{self._unfit_server(layout)} To try anyway, give --rollout.tp.")

    def advice(self, layout: Layout) -> Iterator[str]:
        fitting, parallel = self.fitting, layout.parallel
        memory = fitting.memory(parallel, layout.token_budget)
        room = f" A GPU has {gib(fitting.gpu_bytes)}." if fitting.gpu_bytes else ""
        if self._trains:
            yield (
                f"The trainer has {_flags(layout)}. With micro-batches of {layout.token_budget:,} tokens, its fullest "
                f"rank needs about {memory}.{room}"
            )
        for size, number in fitting.sequences_by_size(layout).items():
            if number:
                yield (
                    f"A server on {count(size, 'GPU')} has a KV cache for about {count(number, 'sequence')} of "
                    f"full length ({fitting.full_length:,} tokens)."
                )
        if self._trains and self._model.is_generic:
            name = self._model.class_name
            unshared = ", and computes a group's prompt for each response" * (not parallel.shares_prefix(self._model))
            yield (
                f"The model trains through transformers' {name}, since {self._model.generic_because}. "
                "It goes without tensor, pipeline, context and expert parallelism, packing, Tandem's kernels, chunked "
                f"logits and routing replay{unshared}."
            )
        if self._engine == "embedded" and self._config.rollout.sglang:
            yield "The embedded engine serves, so rollout.sglang has no effect."
        if not fitting.trainer_fits(layout):
            yield f"WARNING: {self._unfit_trainer()}"
        if not fitting.servers_fit(layout):
            yield f"WARNING: {self._unfit_server(layout)}"

    def _unfit_trainer(self) -> str:
        if (other := self.nearest()) and self.fitting.fits(other):
            return f"The trainer won't fit. This would: {_flags(other)}"
        return (
            f"The trainer won't fit. No layout does on {count(self._num_gpus, 'GPU')} with the servers, counting "
            f"{TRAINER_FRACTION:.0%} of each: add nodes, or lower data.max_tokens, rollout.max_tokens or a given "
            "trainer.token_budget."
        )

    def _unfit_server(self, layout: Layout) -> str:
        size = min(size for size, number in self.fitting.sequences_by_size(layout).items() if number == 0)
        weights = gib(weight_bytes(self._model, size, ITEM_BYTES[self._dtype]))
        remedy = "Raise rollout.tp, add nodes" if self._engine == "sglang" else "Use --rollout.engine sglang"
        return (
            f"A server on {count(size, 'GPU')} won't fit: beside weights of {weights} GiB on each"
            f"{' and those of the trainer' * layout.colocated}, its KV cache has no room for one sequence of "
            f"{self.fitting.full_length:,} tokens. {remedy}, or lower rollout.max_tokens."
        )

    def _may_fit(self, choice: Choice) -> bool:
        """Rules out choices by a quick lower bound on memory, which saves most of the estimates for a large model."""
        if not (self._trains and (gpu_bytes := self.fitting.gpu_bytes)):
            return True
        shards, of_optimizer = choice["pp"] * max(choice["tp"], choice["ep"]), 0 if choice["offload_optimizer"] else 8
        least = 6 / shards + of_optimizer / self._num_gpus  # bytes a parameter
        least = 2 / shards if self._config.lora.rank else least
        return least * self._num_parameters <= TRAINER_FRACTION * gpu_bytes

    def _valid_layouts(self, choices: Iterable[Choice]) -> Iterator[Layout]:
        return (layout for layout in map(self.layout, choices) if not self.problem(layout))

    def _choices(self, fixed: Choice) -> Iterator[Choice]:
        model, most = self._model, self._num_gpus or math.inf
        num_experts, switch = model.experts.number if model.experts else 1, [False, True][: 1 + bool(self._num_gpus)]
        options = {
            "tp": [size for size in _divisors(model.num_heads) if size <= (self._per_node or size)],
            "pp": range(1, min(model.num_layers, MAX_STAGES) + 1),
            "cp": _divisors(MAX_CP),
            "ep": _divisors(num_experts),
            "dp": [0],
            **dict.fromkeys(("recompute", "offload_optimizer", "colocate"), switch),
        }
        fixed = fixed | ({"offload_optimizer": False} if self._has_muon else {})
        if self._config.rollout.sync == "handles" and self._has_both_sides:
            fixed = fixed | {"colocate": True}
        values = ([fixed[key]] if key in fixed else {*options[key], self.asked[key]} for key in DEFAULT_CHOICE)
        for choice in (dict(zip(DEFAULT_CHOICE, each, strict=True)) for each in itertools.product(*values)):
            if choice["pp"] * math.lcm(choice["tp"] * choice["cp"], choice["ep"]) <= most:
                yield choice

    def _cost(self, choice: Choice) -> float:
        """A step's time relative to plain data parallelism. It is a rule of thumb, not a measurement."""
        tp, pp, cp, ep = (choice[key] for key in ("tp", "pp", "cp", "ep"))
        cost = (1 + 0.08 * math.log2(tp)) * (1 + 0.12 * math.log2(pp)) * (1 + 0.1 * math.log2(cp))
        cost *= 1.1 if tp > self._model.num_kv_heads else 1  # The ranks then gather their queries, keys and values.
        cost *= 1 + (0.02 if ep <= self._per_node else 0.08) * math.log2(ep)
        cost *= 1.33 ** choice["recompute"] * 1.15 ** choice["offload_optimizer"] * 1.5 ** choice["colocate"]
        have, copy = max(1, self._for_trainer(bool(choice["colocate"]))), pp * math.lcm(tp * cp, ep)
        return cost * max(copy / have, have / (have // copy * copy or have))

    def _for_trainer(self, colocated: bool) -> int:
        """The number of GPUs left for the trainer. Unless the number of servers is given, they take half."""
        size = self._server_sizes[0]
        served = sum(self._given_servers(self._server_sizes)) or max(1, self._num_gpus // 2 // size) * size
        return self._num_gpus - (served if self._has_both_sides and not colocated else 0)

    def _given_servers(self, sizes: tuple[int, ...]) -> tuple[int, ...]:
        rollout = self._config.rollout
        return sizes if len(sizes) > 1 else sizes * (rollout.servers or len(rollout.urls))

    def _usable_servers(self) -> list[int]:
        return [size for size in _divisors(self._model.num_heads) if not server_problem(self._model, size)]

    def _smallest_server(self, beside: Parallelism | None) -> int:
        """The fewest GPUs on which a server fits. `beside` is a colocated trainer."""
        if self._engine != "sglang" or not (gpu_bytes := self.fitting.gpu_bytes):
            return 1
        sizes = [size for size in self._usable_servers() if size <= self._num_gpus]
        holding = [size for size in sizes if self.fitting.sequences(size, beside)] or sizes[-1:]
        limit = SERVER_FRACTION * gpu_bytes / ITEM_BYTES[self._dtype]
        return next((size for size in holding if weight_bytes(self._model, size, 1) <= limit), holding[-1])


def _divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]


def _uneven_stages(trainer: TrainerConfig, pp: int, num_layers: int) -> tuple[int, ...]:
    first, last = ([each] if each else [] for each in (trainer.first_stage_layers, trainer.last_stage_layers))
    if pp == 1 or not (ends := first + last):
        return ()
    rest, others = num_layers - sum(ends), pp - len(ends)
    return (*first, *(max(1, (rest + stage) // others) for stage in range(others)), *last)


def _flags(layout: Layout) -> str:
    return layout.parallel.flags() + " --rollout.colocate" * (layout.colocated and layout.device == "cuda")


def _engine(rollout: RolloutConfig, *, on_gpus: bool) -> str:
    for_sglang = [key for key in ("sglang", "python") if getattr(rollout, key)]
    for_sglang += ["tp"] * (max(rollout.tp, default=1) > 1)
    if rollout.urls:
        if unused := for_sglang + [key for key in ("servers", "colocate") if getattr(rollout, key)]:
            raise InputError(f"rollout.{unused[0]} is for servers that Tandem starts, not those of rollout.urls.")
        return "attached"
    if rollout.engine == "sglang" or (rollout.engine == "auto" and on_gpus):
        return "sglang"
    if rollout.engine == "auto" and for_sglang == ["sglang"]:  # A cluster's settings also run on a laptop.
        return "embedded"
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
