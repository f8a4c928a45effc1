"""One rank of the trainer."""

import math
import statistics
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from actors.device import Compute
from actors.trainer import checkpoint
from actors.trainer.model import Policy
from actors.trainer.offload import Offload
from actors.trainer.optimizer import Optimizer
from actors.trainer.packing import Family, Pack, pack, placeholder, plan_micro_batches
from actors.weights.mapping import export_tensors
from tandem.algorithms.grpo import policy_loss, split_updates, token_weights
from tandem.algorithms.schedule import learning_rate
from tandem.config.schema import AlgorithmConfig, OptimizerConfig
from tandem.errors import BadBatch, WrongWeights
from tandem.models.architecture import Architecture
from tandem.run.metrics import Metrics
from tandem.sample import Sample


@dataclass(frozen=True)
class StepSettings:
    algorithm: AlgorithmConfig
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
        optimizer: OptimizerConfig,
        step: StepSettings,
        on_progress: Callable[[], None] = lambda: None,
    ) -> None:
        self._architecture, self._compute, self._settings = model, compute, step
        self._schedule, self._on_progress = optimizer, on_progress
        self.policy = Policy(model, compute)
        config = self.policy.config
        config.finalize_model_grads_func = finalize_model_grads
        self._ddp = DistributedDataParallel(
            config, DistributedDataParallelConfig(grad_reduce_in_fp32=True), self.policy
        )
        self.optimizer = Optimizer(self._ddp, optimizer, compute)
        self.offload = Offload(self._ddp, self.optimizer, compute.device)
        self._replicas = parallel_state.get_data_parallel_group()

    def train(self, samples: Sequence[Sample], step: int, max_gap: float | None = None) -> Metrics:
        """One step on a batch. With a `logprob_gap` over `max_gap`, it is refused before the first update."""
        self.offload.wake()
        parts = split_updates(samples, self._schedule.updates)
        updates = [self._update(part, step, number, max_gap) for number, part in enumerate(parts)]
        means = {key: statistics.fmean(each[key] for each in updates) for key in ("loss", "grad_norm")}
        sums = {key: sum(each[key] for each in updates) for key in ("trained_samples", "computed_tokens")}
        return updates[0] | means | sums

    def measure(self, samples: Sequence[Sample]) -> list[float]:
        """For each sample, the mean distance of its log-probs from this model's."""
        gaps = torch.zeros(len(samples), device=self._compute.device)
        with torch.no_grad():
            for index in range(self._replicas.rank(), len(samples), self._replicas.size()):
                self._on_progress()
                logprobs = self.policy(pack([Family([samples[index]], [0.0])]), self._settings.temperature)
                gaps[index] = (logprobs - logprobs.new_tensor(samples[index].logprobs)).abs().mean()
        dist.all_reduce(gaps, group=self._replicas)
        return gaps.tolist()

    def tensors(self, names: Collection[str] | None = None) -> Iterator[tuple[str, Tensor]]:
        """The weights, by Hugging Face's names. The ranks of a replica call it together."""
        group = parallel_state.get_tensor_model_parallel_group()
        return export_tensors(self._architecture, self.policy.parameters_by_global_name(), names, group)

    def begin_save(self, folder: Path, *, copy: bool) -> checkpoint.Saving:
        return checkpoint.Saving(folder, self.policy, self.optimizer, copy=copy)

    def load(self, path: Path, *, with_optimizer: bool = True) -> None:
        checkpoint.load(path, self.policy, self.optimizer, with_optimizer=with_optimizer)

    def _update(self, samples: Sequence[Sample], step: int, number: int, max_gap: float | None) -> Metrics:
        weights = token_weights(samples, self._settings.algorithm)
        chosen = [
            index
            for index, sample in enumerate(samples)
            if weights[index] or (sample.reward is not None and not self._settings.skip_zero_advantage)
        ]
        # With nothing to learn, the gradient is zero and Adam still steps. One group shows the log-prob gap.
        computed = chosen or [index for index, sample in enumerate(samples) if sample.group == samples[0].group]
        plans = plan_micro_batches(
            [samples[index] for index in computed],
            [weights[index] for index in computed],
            self._settings.token_budget,
            self._replicas.size(),
        )
        self._ddp.zero_grad_buffer()
        self.optimizer.megatron.zero_grad()
        mine, first = plans[self._replicas.rank()], number == 0
        packs = (pack(families) if families else placeholder() for families in mine)
        loss, gap, num_trained, num_fed = self._forward_backward(packs, len(mine), first, forward_only=not chosen)
        gap /= num_trained
        if first and max_gap is not None and gap > max_gap:
            raise WrongWeights(
                f"the servers' log-probs are {gap:.3g} from the trainer's, so one holds other weights than it was "
                "sent. Nothing was learned from them.",
                untouched=True,
            )
        lr = learning_rate(self._schedule, self._settings.total_steps, step, number)
        if not math.isfinite(grad_norm := self.optimizer.step(lr)):
            raise BadBatch(f"the gradient's norm is {grad_norm}, so it was not applied.", untouched=first)
        counts = {"trained_samples": len(chosen), "computed_tokens": int(num_fed)}
        return {"loss": loss, "grad_norm": grad_norm, "logprob_gap": gap, "lr": lr, **counts}

    def _forward_backward(
        self, packs: Iterator[Pack], num_packs: int, on_policy: bool, *, forward_only: bool
    ) -> list[float]:
        """Returns the sums of `_loss`'s statistics over all replicas."""

        def forward(source: Iterator[Pack], model: torch.nn.Module) -> tuple[Tensor, Callable[[Tensor], object]]:
            self._on_progress()
            current = next(source)
            loss = partial(_loss, current, on_policy, self._settings.algorithm.clip)
            return model(current, self._settings.temperature), loss

        with torch.set_grad_enabled(not forward_only):
            sums = get_forward_backward_func()(
                forward_step_func=forward,
                data_iterator=packs,
                model=[self._ddp],
                num_microbatches=num_packs,
                seq_length=self._settings.token_budget,
                micro_batch_size=1,
                forward_only=forward_only,
            )
        totals = torch.stack(sums).sum(dim=0)
        dist.all_reduce(totals, group=self._replicas)
        return totals.tolist()


def _loss(pack: Pack, on_policy: bool, clip: float, logprobs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """In the form that Megatron's schedules take: the loss, a token count, and statistics."""
    weights, served = (torch.from_numpy(array).to(logprobs.device) for array in (pack.weights, pack.server_logprobs))
    # Once a step's first update has moved the weights, the servers' log-probs stand for the old ones.
    loss = policy_loss(logprobs, logprobs.detach() if on_policy else served, weights, clip)
    gap = (logprobs.detach() - served).abs().sum()
    counts = logprobs.new_tensor([len(pack.targets), len(pack.tokens) if len(pack.targets) else 0])
    sums = torch.stack([loss.detach(), gap, *counts]).double()
    # Megatron divides the gradient by the count, unless that is 0. The weights already hold our denominator.
    return loss, logprobs.new_zeros((), dtype=torch.int), sums
