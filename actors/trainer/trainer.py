"""One rank of the trainer."""

import math
import statistics
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from actors.device import Compute
from actors.trainer import checkpoint
from actors.trainer.gather import whole_tensors
from actors.trainer.lesson import SUMS, Flat, Lesson
from actors.trainer.model import Policy
from actors.trainer.offload import Offload
from actors.trainer.optimizer import Optimizer
from actors.trainer.packing import Family, Pack, pack, padded, placeholder, plan_micro_batches, share_of
from actors.trainer.reference import Reference
from tandem.algorithms.advantages import Floats, split_updates, token_advantages, token_weights
from tandem.algorithms.presets import Algorithm
from tandem.algorithms.schedule import learning_rate
from tandem.config.schema import OptimizerConfig
from tandem.errors import BadBatch, WrongWeights
from tandem.models.architecture import Architecture
from tandem.parallelism import Parallelism
from tandem.run.metrics import Metrics
from tandem.sample import Sample


@dataclass(frozen=True)
class StepSettings:
    algorithm: Algorithm
    temperature: float
    token_budget: int
    skip_zero_advantage: bool
    total_steps: int


class Trainer:
    """Needs `start_megatron` first. All ranks make the same calls with the same arguments."""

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
        self.policy = Policy(model, compute, parallel)
        config = self.policy.config
        config.finalize_model_grads_func = finalize_model_grads
        sharing = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True, use_distributed_optimizer=parallel.distributed_optimizer
        )
        self._ddp = DistributedDataParallel(config, sharing, self.policy)
        self.optimizer = Optimizer(self._ddp, optimizer, compute, parallel)
        self.offload = Offload(self._ddp, self.optimizer, compute.device)
        self._replica = parallel_state.get_data_parallel_rank()

    def train(self, samples: Sequence[Sample], step: int, max_gap: float | None = None) -> Metrics:
        """One step on a batch. With a `logprob_gap` over `max_gap`, it is refused before the first update."""
        algorithm, flat = self._settings.algorithm, Flat(samples)
        parts = split_updates(samples, self._schedule.updates)
        old = reference = drift = None
        if self.reference:
            with self.reference.awake() as model:
                reference = self._logprobs(model, flat, range(len(samples)))
            if algorithm.kl_in != "loss":
                drift = (old := self._logprobs(self.policy, flat, range(len(samples)))) - reference
        advantages = token_advantages(samples, algorithm, drift)

        weights = np.zeros(len(samples), np.float32)
        for part in parts:
            weights[part] = token_weights([samples[number] for number in part], algorithm)
        keep_all = algorithm.regularized or not self._settings.skip_zero_advantage
        chosen = [[n for n in part if weights[n] and (keep_all or advantages[flat.of(n)].any())] for part in parts]
        if old is None and len(parts) > 1 and not algorithm.supervised:
            old = self._logprobs(self.policy, flat, [number for part in chosen[1:] for number in part])

        self.offload.wake()
        updates = []
        for number, (part, own) in enumerate(zip(parts, chosen, strict=True)):
            lesson = Lesson(algorithm, flat, advantages, weights, old if number else None, reference)
            updates.append(self._update(lesson, part, own, step, number, None if number else max_gap))
        return _combined(updates, algorithm)

    def measure(self, samples: Sequence[Sample]) -> list[float]:
        """For each sample, the mean distance of its log-probs from this model's. Where they are 0, that is its loss."""
        if not samples:
            return []
        flat = Flat([replace(sample, group=number) for number, sample in enumerate(samples)])
        gaps = abs(self._logprobs(self.policy, flat, range(len(samples))) - flat.served)
        return [float(gaps[flat.of(number)].mean()) for number in range(len(samples))]

    def tensors(self, names: Collection[str] | None = None) -> Iterator[tuple[str, Tensor]]:
        return whole_tensors(self.policy, names)

    def begin_save(self, folder: Path, *, copy: bool) -> checkpoint.Saving:
        return checkpoint.Saving(folder, self.policy, self.optimizer, copy=copy)

    def load(self, path: Path, *, with_optimizer: bool = True) -> bool:
        return checkpoint.load(path, self.policy, self.optimizer, with_optimizer=with_optimizer)

    def _update(
        self, lesson: Lesson, part: list[int], chosen: list[int], step: int, number: int, max_gap: float | None
    ) -> Metrics:
        flat = lesson.flat
        # With nothing to learn, the gradient is zero and Adam still steps. One group shows the log-prob gap.
        computed = chosen or [each for each in part if flat.samples[each].group == flat.samples[part[0]].group]
        self._ddp.zero_grad_buffer()
        self.optimizer.megatron.zero_grad()
        sums = torch.zeros(len(SUMS), dtype=torch.float64, device=self._compute.device)

        def learn(current: Pack, output: Tensor) -> Tensor:
            loss, own = lesson.loss(current, output[0], output[1] if len(output) > 1 else None)
            sums.add_(own)
            return loss

        num_fed = self._run(self._ddp, flat, computed, learn, forward_only=not chosen)
        totals = dict(zip(SUMS, self._add_up(sums).tolist(), strict=True))
        means = {key: total / max(1, int(flat.lengths[computed].sum())) for key, total in totals.items()}
        if max_gap is not None and means["logprob_gap"] > max_gap and not lesson.algorithm.supervised:
            raise WrongWeights(
                f"the servers' log-probs are {means['logprob_gap']:.3g} from the trainer's, so one holds other weights "
                "than it was sent. Nothing was learned from them.",
                untouched=True,
            )
        lr = learning_rate(self._schedule, self._settings.total_steps, step, number)
        if not math.isfinite(grad_norm := self.optimizer.step(lr)):
            raise BadBatch(f"the gradient's norm is {grad_norm}, so it was not applied.", untouched=not number)
        counts = {"trained_samples": len(chosen), "computed_tokens": num_fed}
        return means | {"loss": totals["loss"], "grad_norm": grad_norm, "lr": lr, **counts}

    def _logprobs(self, model: Policy, flat: Flat, numbers: Sequence[int]) -> Floats:
        """Of these samples' tokens, in their places and on every rank."""
        found = torch.zeros(len(flat.served), device=self._compute.device)

        def keep(current: Pack, output: Tensor) -> Tensor:
            found[torch.from_numpy(current.places).to(found.device)] = output[0]
            return found.new_zeros(())

        if numbers:
            self._run(model, flat, numbers, keep, forward_only=True)
        return self._add_up(found).numpy()

    def _run(
        self,
        model: torch.nn.Module,
        flat: Flat,
        numbers: Sequence[int],
        loss_of: Callable[[Pack, Tensor], Tensor],
        *,
        forward_only: bool,
    ) -> int:
        """Takes this replica's share through Megatron's schedule. Returns how many tokens all replicas were fed."""
        settings, parallel = self._settings, self._parallel
        samples, starts = [flat.samples[number] for number in numbers], [int(flat.starts[n]) for n in numbers]
        plans = plan_micro_batches(samples, starts, settings.token_budget * parallel.cp, parallel.dp)
        with_entropy = bool(settings.algorithm.entropy) and model is self._ddp

        def finish(current: Pack, output: Tensor) -> tuple[Tensor, Tensor, None]:
            # Megatron divides the gradient by the count, unless that is 0. The weights already hold our denominator.
            return loss_of(current, output), output.new_zeros((), dtype=torch.int), None

        def forward(source: Iterator[Pack], model: torch.nn.Module) -> tuple[Tensor, Callable[[Tensor], object]]:
            self._on_progress()
            current = next(source)
            return model(current, settings.temperature, with_entropy), partial(finish, current)

        with torch.set_grad_enabled(not forward_only):
            get_forward_backward_func()(
                forward_step_func=forward,
                data_iterator=map(self._pack, plans[self._replica]),
                model=[model],
                num_microbatches=len(plans[self._replica]),
                seq_length=settings.token_budget,
                micro_batch_size=1,
                forward_only=forward_only,
            )
        return sum(family.size for plan in plans for families in plan for family in families)

    def _add_up(self, own: Tensor) -> Tensor:
        """Only the last stage has anything, and its tensor-parallel ranks all have the same."""
        if parallel_state.get_tensor_model_parallel_rank():
            own.zero_()
        dist.all_reduce(own)
        return own.cpu()

    def _pack(self, families: list[Family]) -> Pack:
        parallel = self._parallel
        multiple = (2 * parallel.cp if parallel.cp > 1 else 1) * (parallel.tp if parallel.sequence_parallel else 1)
        whole = padded(pack(families) if families else placeholder(), multiple)
        return share_of(whole, parallel_state.get_context_parallel_rank(), parallel.cp)


def _combined(updates: list[Metrics], algorithm: Algorithm) -> Metrics:
    averaged = ["loss", "grad_norm", *["clipped"] * (len(updates) > 1 and not algorithm.supervised)]
    averaged += [key for key in ("kl", "entropy") if getattr(algorithm, key)]
    first = {key: updates[0][key] for key in ("lr", *["logprob_gap"] * (not algorithm.supervised))}
    means = {key: statistics.fmean(each[key] for each in updates) for key in averaged}
    return means | first | {key: sum(each[key] for each in updates) for key in ("trained_samples", "computed_tokens")}
