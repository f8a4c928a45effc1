"""One rank of the trainer: it holds the models and the optimizer, and takes a shard through a training step."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from actors.compute.device import Compute
from actors.compute.fusion import main_grad
from actors.trainer import checkpoint
from actors.trainer.gather import Gather
from actors.trainer.model.gpt import PackedGPT
from actors.trainer.objective import SUMS, Objective
from actors.trainer.offload import Offload
from actors.trainer.optimizer import Optimizer
from actors.trainer.roles import FrozenModel
from actors.weights.buckets import Bucket, make_buckets
from actors.weights.transfer import flat
from tandem.algorithms.advantages import Floats, advantages_with_kl
from tandem.algorithms.presets import Algorithm
from tandem.algorithms.schedule import learning_rate
from tandem.batch.packing import MicroBatch, context_parallel_part, pack, padded
from tandem.batch.shard import Shard, TrainingShard
from tandem.batch.sharder import BatchSharder
from tandem.config.schema import OptimizerConfig
from tandem.models.architecture import Architecture
from tandem.models.layers.mlp import EXPERT_BIAS
from tandem.models.table import tensor_shapes
from tandem.planner.parallelism import Parallelism
from tandem.run.metrics import Metrics
from tandem.sample import LOGPROBS, Columns, Sample
from tandem.system.errors import BadBatch, WrongWeights

BUCKET_ELEMENTS = 1 << 27
PROBE_TOKENS, LARGEST_WEIGHT = 16, 1e6


@dataclass(frozen=True)
class StepSettings:
    algorithm: Algorithm
    temperature: float
    token_budget: int
    skip_zero_advantage: bool
    total_steps: int


class Trainer:
    """Call `start_megatron` first. All ranks make the same calls, each with its replica's shard."""

    def __init__(
        self,
        model: Architecture,
        compute: Compute,
        parallel: Parallelism,
        optimizer: OptimizerConfig,
        step: StepSettings,
        on_progress: Callable[[], None] = lambda: None,
    ) -> None:
        self._compute, self._parallel, self._settings = compute, parallel, step
        self._schedule, self._on_progress = optimizer, on_progress
        self.frozen = {role: FrozenModel(model, compute, parallel) for role in step.algorithm.frozen_roles}
        self.policy = PackedGPT(model, compute, parallel)
        config = self.policy.config
        config.finalize_model_grads_func = finalize_model_grads
        sharing = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True,
            use_distributed_optimizer=parallel.distributed_optimizer,
            overlap_grad_reduce=parallel.has_replicas(model),  # It overlaps the last micro-batch's backward pass.
        )
        self._ddp = DistributedDataParallel(config, sharing, self.policy)
        config.no_sync_func = self._ddp.no_sync
        self._gather, self._dtype = Gather(self.policy), str(compute.dtype).removeprefix("torch.")
        self.optimizer = Optimizer(self._ddp, optimizer, compute, parallel)
        self.offload = Offload(self._ddp, self.optimizer, compute.device)
        self._replica = parallel_state.get_data_parallel_rank()
        self._sharder = BatchSharder(
            step.algorithm, model, parallel, step.token_budget, optimizer.updates, step.skip_zero_advantage
        )
        self._flops = 0

    def train(self, batch: TrainingShard | Sequence[Sample], step: int, max_gap: float | None = None) -> Metrics:
        """Runs one step. A run passes the shard that its session made; checks and benchmarks may pass the samples.

        If the log-prob gap is over `max_gap`, it raises WrongWeights and learns nothing.
        """
        shard = batch if isinstance(batch, TrainingShard) else self._sharder.shard(batch)[self._replica]
        algorithm, self._flops = self._settings.algorithm, 0
        micro_batches = [[pack(shard, groups) for groups in update.packing] for update in shard.updates]
        columns, old = self._columns(shard, micro_batches)
        self.offload.wake()
        results = []
        for number, update in enumerate(shard.updates):
            has_moved = number > 0 and update.num_samples > 0
            objective = Objective(algorithm, self._compute, shard, columns | old if has_moved else columns)
            metrics = self._gradient(objective, micro_batches[number], learns=update.num_samples > 0)
            if number == 0 and max_gap is not None and metrics["logprob_gap"] > max_gap and not algorithm.supervised:
                raise WrongWeights(
                    f"the servers' log-probs are {metrics['logprob_gap']:.3g} from the trainer's, so one holds other "
                    "weights than it was sent. Nothing was learned from them.",
                    untouched=True,
                )
            lr = learning_rate(self._schedule, self._settings.total_steps, step, number)
            if not math.isfinite(grad_norm := self.optimizer.step(lr)):
                raise BadBatch(f"the gradient's norm is {grad_norm}, so it was not applied.", untouched=number == 0)
            counts = {"trained_samples": update.num_samples, "computed_tokens": update.num_tokens}
            results.append(metrics | counts | {"grad_norm": grad_norm, "lr": lr})
        return _combined(results, algorithm) | {"flops": self._sum_over_replicas(np.array([self._flops]))[0].item()}

    def measure(self, samples: Sequence[Sample]) -> list[float]:
        """Returns each sample's mean log-prob gap to the policy. In SFT, whose log-probs are 0, that is its loss."""
        if not samples:
            return []
        shard, packing = self._sharder.shard_for_scoring(samples, self._replica)
        logprobs = self._logprobs(self.policy, shard, [pack(shard, groups) for groups in packing])
        gaps, means = abs(logprobs - shard.columns[LOGPROBS]), np.zeros(len(samples))
        means[shard.numbers] = [gaps[start:end].mean() for start, end in pairwise(shard.column_bounds)]
        return self._sum_over_replicas(means).tolist()

    def has_diverged(self) -> bool:
        """Whether the log-probs are not finite, or a weight is so large that a norm would turn all into zeros."""
        tokens = np.arange(PROBE_TOKENS, dtype=np.int32) % self.policy.architecture.vocab_size
        probe, weights = Sample.of_tokens(tokens[:1], tokens[1:]), map(Tensor.detach, self.policy.parameters())
        sizes = torch.stack([torch.linalg.vector_norm(each, math.inf).float() for each in weights])
        too_large = (~(sizes < LARGEST_WEIGHT)).any().float()
        dist.all_reduce(too_large)
        return not math.isfinite(self.measure([probe])[0]) or bool(too_large)

    def gather(self, bucket: Bucket, out: Tensor | None = None) -> Tensor:
        """Returns the bytes of a bucket's weights. The ranks of `Parallelism.one_copy`, or all, must call it."""
        return self._gather(bucket, self._dtype, out)

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Gathers the whole weights, under Hugging Face's names."""
        return self._whole(tensor_shapes(self.policy.architecture), self._dtype, Tensor.detach)

    def gradients(self) -> Iterator[tuple[str, Tensor]]:
        """Gathers the last update's gradients, before clipping. It needs an optimizer that is not distributed."""
        shapes = tensor_shapes(self.policy.architecture)
        trained = {name: shape for name, shape in shapes.items() if not name.endswith(EXPERT_BIAS)}
        return self._whole(trained, "float32", main_grad)

    def begin_save(self, folder: Path, *, copy: bool) -> checkpoint.Saving:
        return checkpoint.Saving(folder, self.policy, self.optimizer, copy=copy)

    def load(self, path: Path, *, with_optimizer: bool = True) -> bool:
        return checkpoint.load(path, self.policy, self.optimizer, with_optimizer=with_optimizer)

    def _whole(self, shapes: Bucket, dtype: str, of: Callable[[Tensor], Tensor]) -> Iterator[tuple[str, Tensor]]:
        for bucket in make_buckets(shapes, BUCKET_ELEMENTS):
            gathered = self._gather(bucket, dtype, of=of)
            yield from flat.views(gathered, flat.entries(bucket, dtype)).items()

    def _columns(self, shard: TrainingShard, micro_batches: list[list[MicroBatch]]) -> tuple[Columns, Columns]:
        """Runs the forward passes that come before the first update.

        Returns the columns for the loss, and apart from them the old log-probs, which only later updates need.
        """
        algorithm, columns = self._settings.algorithm, dict(shard.columns)
        for role, frozen in self.frozen.items():
            with frozen.on_device() as model:
                columns[f"{role}_logprobs"] = self._logprobs(model, shard, list(chain(*micro_batches)))
        if shard.advantages is None:
            old = self._logprobs(self.policy, shard, list(chain(*micro_batches)))
            log_ratios, add_up = old - columns["reference_logprobs"], self._sum_over_replicas
            own = shard.owners, shard.lengths, log_ratios
            columns["advantages"] = advantages_with_kl(shard.scores, algorithm, *own, add_up)
            return columns, {"old_logprobs": old}
        columns["advantages"] = np.repeat(shard.advantages, shard.lengths)
        later = [each for update, each in zip(shard.updates[1:], micro_batches[1:], strict=True) if update.num_samples]
        if not later or algorithm.supervised:
            return columns, {}
        return columns, {"old_logprobs": self._logprobs(self.policy, shard, list(chain(*later)))}

    def _gradient(self, objective: Objective, micro_batches: list[MicroBatch], *, learns: bool) -> Metrics:
        """Computes one update's gradient and metrics. With nothing to learn the gradient is 0, and Adam still steps."""
        self._ddp.zero_grad_buffer()
        self.optimizer.megatron.zero_grad()
        self._run(self._ddp, micro_batches, objective, forward_only=not learns)
        if parallel_state.get_tensor_model_parallel_rank():  # They have the same sums as tensor-parallel rank 0.
            objective.sums.zero_()
        dist.all_reduce(objective.sums)
        totals = dict(zip(SUMS, objective.sums.tolist(), strict=True))
        return {key: total / max(1, totals["tokens"]) for key, total in totals.items()} | {"loss": totals["loss"]}

    def _logprobs(self, model: PackedGPT, shard: Shard, micro_batches: list[MicroBatch]) -> Floats:
        """Returns a column of the model's log-probs, on every rank of this replica."""
        column = torch.zeros(shard.column_bounds[-1], device=self._compute.device)

        def keep(batch: MicroBatch, logprobs: Tensor) -> Tensor:
            column[self._compute.upload(batch.column_indices)] = logprobs
            return column.new_zeros(())

        self._run(model, micro_batches, keep, forward_only=True)
        for group in (parallel_state.get_context_parallel_group(), parallel_state.get_pipeline_model_parallel_group()):
            if len(column) and group.size() > 1:
                dist.all_reduce(column, group=group)
        return column.cpu().numpy()

    def _run(
        self, model: torch.nn.Module, batches: list[MicroBatch], loss_of: Callable[..., Tensor], *, forward_only: bool
    ) -> None:
        """Takes micro-batches through Megatron's schedule. `loss_of` gets each with its log-probs and any entropy."""
        settings = self._settings
        with_entropy = bool(settings.algorithm.entropy) and model is self._ddp

        def finish(batch: MicroBatch, output: Tensor) -> tuple[Tensor, Tensor, None]:
            # Megatron divides the gradient by the count, unless that is 0. The weights already hold our denominator.
            return loss_of(batch, *output), output.new_zeros((), dtype=torch.int), None

        def forward(source: Iterator[MicroBatch], model: torch.nn.Module) -> tuple[Tensor, Callable[[Tensor], object]]:
            self._on_progress()
            whole = next(source)
            batch = self._own_part(whole)
            self._flops += whole.flops(self.policy.architecture) * (1 if forward_only else 3)
            return model(batch, settings.temperature, with_entropy), partial(finish, batch)

        with torch.set_grad_enabled(not forward_only):
            get_forward_backward_func()(
                forward_step_func=forward,
                data_iterator=iter(batches),
                model=[model],
                num_microbatches=len(batches),
                seq_length=settings.token_budget,
                micro_batch_size=1,
                forward_only=forward_only,
            )

    def _own_part(self, whole: MicroBatch) -> MicroBatch:
        """Pads a micro-batch as the layout and the kernel need, and cuts out this context-parallel rank's part."""
        parallel = self._parallel
        multiple = (2 * parallel.cp if parallel.cp > 1 else 1) * (parallel.tp if parallel.sequence_parallel else 1)
        multiple = math.lcm(multiple, self.policy.kernels.multiple(whole.mask, parallel.cp))
        return context_parallel_part(padded(whole, multiple), parallel_state.get_context_parallel_rank(), parallel.cp)

    def _sum_over_replicas(self, values: np.ndarray) -> np.ndarray:
        if self._parallel.dp == 1:
            return values
        tensor = torch.tensor(values, dtype=torch.float64, device=self._compute.device)
        dist.all_reduce(tensor, group=parallel_state.get_data_parallel_group())
        return tensor.cpu().numpy()


def _combined(updates: list[Metrics], algorithm: Algorithm) -> Metrics:
    """Returns a step's metrics from those of its updates."""
    averaged = ["loss", "grad_norm", *["clipped"] * (len(updates) > 1 and not algorithm.supervised)]
    averaged += [key for key in ("kl", "entropy") if getattr(algorithm, key)]
    first = {key: updates[0][key] for key in ("lr", *["logprob_gap"] * (not algorithm.supervised))}
    means = {key: statistics.fmean(each[key] for each in updates) for key in averaged}
    return means | first | {key: sum(each[key] for each in updates) for key in ("trained_samples", "computed_tokens")}
