"""One rank of the trainer."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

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
from actors.trainer.offload import Offload
from actors.trainer.optimizer import Optimizer
from actors.trainer.reference import Reference
from actors.trainer.update_batch import SUMS, Flat, UpdateBatch
from actors.weights.buckets import Bucket, make_buckets
from actors.weights.transfer import flat as flat_buckets
from tandem.algorithms.advantages import Floats, token_advantages
from tandem.algorithms.presets import Algorithm
from tandem.algorithms.schedule import learning_rate
from tandem.batch.balance import plan_micro_batches
from tandem.batch.packing import MicroBatch, PrefixGroup, pack, padded, placeholder, share_of
from tandem.batch.shards import BatchSharder, Shard
from tandem.config.schema import OptimizerConfig
from tandem.models.architecture import Architecture
from tandem.models.layers.mlp import EXPERT_BIAS
from tandem.models.table import tensor_shapes
from tandem.planner.parallelism import Parallelism
from tandem.run.metrics import Metrics
from tandem.sample import Sample
from tandem.system.errors import BadBatch, WrongWeights

BUCKET_ELEMENTS = 1 << 27
PROBE_TOKENS, LARGEST_WEIGHT = 16, 1e6
MICRO_BATCHES_A_STAGE, MIN_PIPELINED_TOKENS = 4, 2048
"""A pipeline idles while it fills and drains, so it gets so many micro-batches, unless they would be smaller."""


@dataclass(frozen=True)
class StepSettings:
    algorithm: Algorithm
    temperature: float
    token_budget: int
    skip_zero_advantage: bool
    total_steps: int


class Trainer:
    """Needs `start_megatron` first. All ranks make the same calls with the same arguments, or their own Shard."""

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
        self.reference = Reference(model, compute, parallel) if step.algorithm.kl else None
        self.policy = PackedGPT(model, compute, parallel)
        config = self.policy.config
        config.finalize_model_grads_func = finalize_model_grads
        sharing = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True,
            use_distributed_optimizer=parallel.distributed_optimizer,
            overlap_grad_reduce=parallel.has_replicas(model),  # With the last micro-batch's backward pass.
        )
        self._ddp = DistributedDataParallel(config, sharing, self.policy)
        config.no_sync_func = self._ddp.no_sync
        self._gather, self._dtype = Gather(self.policy), str(compute.dtype).removeprefix("torch.")
        self.optimizer = Optimizer(self._ddp, optimizer, compute, parallel)
        self.offload = Offload(self._ddp, self.optimizer, compute.device)
        self._replica = parallel_state.get_data_parallel_rank()
        self._dealer = BatchSharder(step.algorithm, optimizer.updates, step.skip_zero_advantage, model, parallel)
        self._flops = 0

    def train(self, batch: Shard | Sequence[Sample], step: int, max_gap: float | None = None) -> Metrics:
        """One step, on this replica's share of a batch. With a `logprob_gap` over `max_gap`, nothing is learned."""
        share = batch if isinstance(batch, Shard) else self._dealer.deal(batch)[self._replica]
        algorithm, flat, self._flops = self._settings.algorithm, Flat(share.samples()), 0
        everything = range(len(share.own))
        old = reference = drift = None
        if self.reference:
            with self.reference.awake() as model:
                reference = self._logprobs(model, flat, everything)
            if algorithm.kl_in != "loss":
                drift = (old := self._logprobs(self.policy, flat, everything)) - reference
        advantages = token_advantages(share.scores, algorithm, share.own, drift, self._over_replicas)

        weights, updates, keep_all = share.weights[share.own], share.updates[share.own], self._dealer.computes_all
        chosen = [n for n in everything if weights[n] and (keep_all or advantages[flat.of(n)].any())]
        if old is None and share.updates.any() and not algorithm.supervised:
            old = self._logprobs(self.policy, flat, [number for number in chosen if updates[number]])

        self.offload.wake()
        results = []
        for number in range(share.updates.max() + 1):
            lesson = UpdateBatch(
                algorithm, self._compute, flat, advantages, weights, old if number else None, reference
            )
            first_group = share.scores.groups[share.updates == number][0]
            spare = [each for each in everything if flat.samples[each].group == first_group]
            own = [each for each in chosen if updates[each] == number]
            results.append(self._update(lesson, own, spare, step, number, None if number else max_gap))
        return _combined(results, algorithm) | {"flops": self._over_replicas(np.array([self._flops]))[0].item()}

    def measure(self, samples: Sequence[Sample]) -> list[float]:
        """For each sample, the mean distance of its log-probs from this model's. Where they are 0, that is its loss."""
        own = range(self._replica, len(samples), self._parallel.dp)
        flat, means = Flat([replace(samples[number], group=number) for number in own]), np.zeros(len(samples))
        gaps = abs(self._logprobs(self.policy, flat, range(len(own))) - flat.served)
        means[list(own)] = [gaps[flat.of(number)].mean() for number in range(len(own))]
        return self._over_replicas(means).tolist() if samples else []

    def has_diverged(self) -> bool:
        """Whether its log-probs are no numbers. Weights can also be so large that a norm turns all into zeros."""
        tokens = np.arange(PROBE_TOKENS, dtype=np.int32) % self.policy.architecture.vocab_size
        probe = Sample(0, 0, "", tokens[:1], "", tokens[1:], np.zeros(len(tokens) - 1, np.float32), "stop", "")
        sizes = torch.stack(
            [torch.linalg.vector_norm(each.detach(), math.inf).float() for each in self.policy.parameters()]
        )
        too_large = (~(sizes < LARGEST_WEIGHT)).any().float()
        dist.all_reduce(too_large)
        return not math.isfinite(self.measure([probe])[0]) or bool(too_large)

    def gather(self, bucket: Bucket, out: Tensor | None = None) -> Tensor:
        """The bytes of these weights. `Parallelism.one_copy`, or all ranks, call it, as they do the next two."""
        return self._gather(bucket, self._dtype, out)

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Whole, by Hugging Face's names."""
        return self._whole(tensor_shapes(self.policy.architecture), self._dtype, Tensor.detach)

    def gradients(self) -> Iterator[tuple[str, Tensor]]:
        """Of the last update, before clipping. A distributed optimizer leaves a rank only its share of them."""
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
            yield from flat_buckets.views(gathered, flat_buckets.entries(bucket, dtype)).items()

    def _update(
        self, lesson: UpdateBatch, chosen: list[int], spare: list[int], step: int, number: int, max_gap: float | None
    ) -> Metrics:
        # With nothing to learn, the gradient is zero and Adam still steps. The spare group shows the log-prob gap.
        num_chosen = int(self._over_replicas(np.array([len(chosen)]))[0])
        self._ddp.zero_grad_buffer()
        self.optimizer.megatron.zero_grad()
        sums = torch.zeros(len(SUMS), dtype=torch.float64, device=self._compute.device)

        def learn(current: MicroBatch, output: Tensor) -> Tensor:
            loss, own = lesson.loss(current, output[0], output[1] if len(output) > 1 else None)
            sums.add_(own)
            return loss

        num_fed = self._run(self._ddp, lesson.flat, chosen if num_chosen else spare, learn, forward_only=not num_chosen)
        totals = dict(zip(SUMS, self._add_up(sums).tolist(), strict=True))
        means = {key: total / max(1, totals["tokens"]) for key, total in totals.items()}
        if max_gap is not None and means["logprob_gap"] > max_gap and not lesson.algorithm.supervised:
            raise WrongWeights(
                f"the servers' log-probs are {means['logprob_gap']:.3g} from the trainer's, so one holds other weights "
                "than it was sent. Nothing was learned from them.",
                untouched=True,
            )
        lr = learning_rate(self._schedule, self._settings.total_steps, step, number)
        if not math.isfinite(grad_norm := self.optimizer.step(lr)):
            raise BadBatch(f"the gradient's norm is {grad_norm}, so it was not applied.", untouched=not number)
        counts = {"trained_samples": num_chosen, "computed_tokens": int(self._over_replicas(np.array([num_fed]))[0])}
        return means | {"loss": totals["loss"], "grad_norm": grad_norm, "lr": lr, **counts}

    def _logprobs(self, model: PackedGPT, flat: Flat, numbers: Sequence[int]) -> Floats:
        """Of these samples' tokens, in their places and on every rank of this replica."""
        found = torch.zeros(len(flat.served), device=self._compute.device)

        def keep(current: MicroBatch, output: Tensor) -> Tensor:
            found[self._compute.upload(current.places)] = output[0]
            return found.new_zeros(())

        self._run(model, flat, numbers, keep, forward_only=True)
        for group in (parallel_state.get_context_parallel_group(), parallel_state.get_pipeline_model_parallel_group()):
            if len(found) and group.size() > 1:
                dist.all_reduce(found, group=group)
        return found.cpu().numpy()

    def _run(
        self,
        model: torch.nn.Module,
        flat: Flat,
        numbers: Sequence[int],
        loss_of: Callable[[MicroBatch, Tensor], Tensor],
        *,
        forward_only: bool,
    ) -> int:
        """Takes the samples through Megatron's schedule. Returns how many tokens were fed."""
        if not (plan := self._plan(flat, numbers)):
            return 0
        settings = self._settings
        with_entropy = bool(settings.algorithm.entropy) and model is self._ddp

        def finish(current: MicroBatch, output: Tensor) -> tuple[Tensor, Tensor, None]:
            # Megatron divides the gradient by the count, unless that is 0. The weights already hold our denominator.
            return loss_of(current, output), output.new_zeros((), dtype=torch.int), None

        def forward(
            source: Iterator[list[PrefixGroup]], model: torch.nn.Module
        ) -> tuple[Tensor, Callable[[Tensor], object]]:
            self._on_progress()
            whole = pack(families) if (families := next(source)) else placeholder()
            current = self._own_part(whole)
            self._flops += whole.flops(self.policy.architecture) * (1 if forward_only else 3)
            return model(current, settings.temperature, with_entropy), partial(finish, current)

        with torch.set_grad_enabled(not forward_only):
            get_forward_backward_func()(
                forward_step_func=forward,
                data_iterator=iter(plan),
                model=[model],
                num_microbatches=len(plan),
                seq_length=settings.token_budget,
                micro_batch_size=1,
                forward_only=forward_only,
            )
        return sum(family.size for families in plan for family in families)

    def _add_up(self, own: Tensor) -> Tensor:
        """Only the last stage has anything, and its tensor-parallel ranks all have the same."""
        if parallel_state.get_tensor_model_parallel_rank():
            own.zero_()
        dist.all_reduce(own)
        return own.cpu()

    def _over_replicas(self, values: np.ndarray, op: Any = dist.ReduceOp.SUM) -> np.ndarray:
        if self._parallel.dp == 1:
            return values
        tensor = torch.tensor(values, dtype=torch.float64, device=self._compute.device)
        dist.all_reduce(tensor, op, parallel_state.get_data_parallel_group())
        return tensor.cpu().numpy()

    def _plan(self, flat: Flat, numbers: Sequence[int]) -> list[list[PrefixGroup]]:
        """Its micro-batches, or none if no replica has a sample."""
        parallel, model = self._parallel, self.policy.architecture
        samples, starts = [flat.samples[number] for number in numbers], [int(flat.starts[n]) for n in numbers]
        budget, even = self._settings.token_budget * parallel.cp, parallel.ep > 1 or parallel.pp > 1
        planned = partial(plan_micro_batches, samples, starts, model, budget, even=even)
        plan = planned()
        wanted = len(plan) * bool(samples)
        if parallel.pp > 1:
            num_tokens = sum(family.size for families in plan for family in families) // parallel.cp
            wanted = max(wanted, min(MICRO_BATCHES_A_STAGE * parallel.pp, num_tokens // MIN_PIPELINED_TOKENS))
        if not (most := int(self._over_replicas(np.array([wanted]), dist.ReduceOp.MAX)[0])):
            return []
        # Experts are shared among replicas, so with them all go through as many micro-batches.
        wanted = most if parallel.ep > 1 else wanted
        if wanted > len(plan):
            finer = planned(at_least=wanted)
            plan = finer if len(finer) == wanted else plan + [[]] * (wanted - len(plan))
        return plan

    def _own_part(self, whole: MicroBatch) -> MicroBatch:
        """Padded, and cut down to this context-parallel rank's tokens."""
        parallel = self._parallel
        multiple = (2 * parallel.cp if parallel.cp > 1 else 1) * (parallel.tp if parallel.sequence_parallel else 1)
        multiple = math.lcm(multiple, self.policy.kernels.multiple(whole.mask, parallel.cp))
        return share_of(padded(whole, multiple), parallel_state.get_context_parallel_rank(), parallel.cp)


def _combined(updates: list[Metrics], algorithm: Algorithm) -> Metrics:
    averaged = ["loss", "grad_norm", *["clipped"] * (len(updates) > 1 and not algorithm.supervised)]
    averaged += [key for key in ("kl", "entropy") if getattr(algorithm, key)]
    first = {key: updates[0][key] for key in ("lr", *["logprob_gap"] * (not algorithm.supervised))}
    means = {key: statistics.fmean(each[key] for each in updates) for key in averaged}
    return means | first | {key: sum(each[key] for each in updates) for key in ("trained_samples", "computed_tokens")}
