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
from actors.trainer.gather import whole_tensors
from actors.trainer.model import Policy
from actors.trainer.offload import Offload
from actors.trainer.optimizer import Optimizer
from actors.trainer.packing import Family, Pack, pack, padded, placeholder, plan_micro_batches, share_of
from tandem.algorithms.grpo import policy_loss, split_updates, token_weights
from tandem.algorithms.schedule import learning_rate
from tandem.config.schema import AlgorithmConfig, OptimizerConfig
from tandem.errors import BadBatch, WrongWeights
from tandem.models.architecture import Architecture
from tandem.parallelism import Parallelism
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
        parallel: Parallelism,
        optimizer: OptimizerConfig,
        step: StepSettings,
        on_progress: Callable[[], None] = lambda: None,
    ) -> None:
        self._compute, self._parallel, self._settings = compute, parallel, step
        self._schedule, self._on_progress = optimizer, on_progress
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
        self.offload.wake()
        parts = split_updates(samples, self._schedule.updates)
        updates = [self._update(part, step, number, max_gap) for number, part in enumerate(parts)]
        means = {key: statistics.fmean(each[key] for each in updates) for key in ("loss", "grad_norm")}
        sums = {key: sum(each[key] for each in updates) for key in ("trained_samples", "computed_tokens")}
        return updates[0] | means | sums

    def measure(self, samples: Sequence[Sample]) -> list[float]:
        """For each sample, the mean distance of its log-probs from this model's."""
        if not samples:
            return []
        dp, alone = self._parallel.dp, [[Family([sample], [0.0])] for sample in samples]
        alone += [[]] * (-len(alone) % dp)
        gaps = self._run(alone[self._replica :: dp], on_policy=True, forward_only=True)[..., 1].flatten().tolist()
        return [gap / len(sample.response_tokens) for gap, sample in zip(gaps, samples, strict=False)]

    def tensors(self, names: Collection[str] | None = None) -> Iterator[tuple[str, Tensor]]:
        return whole_tensors(self.policy, names)

    def begin_save(self, folder: Path, *, copy: bool) -> checkpoint.Saving:
        return checkpoint.Saving(folder, self.policy, self.optimizer, copy=copy)

    def load(self, path: Path, *, with_optimizer: bool = True) -> bool:
        return checkpoint.load(path, self.policy, self.optimizer, with_optimizer=with_optimizer)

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
            self._settings.token_budget * self._parallel.cp,
            self._parallel.dp,
        )
        self._ddp.zero_grad_buffer()
        self.optimizer.megatron.zero_grad()
        first = number == 0
        loss, gap = self._run(plans[self._replica], on_policy=first, forward_only=not chosen).sum((0, 1)).tolist()
        gap /= sum(len(samples[index].response_tokens) for index in computed)
        if first and max_gap is not None and gap > max_gap:
            raise WrongWeights(
                f"the servers' log-probs are {gap:.3g} from the trainer's, so one holds other weights than it was "
                "sent. Nothing was learned from them.",
                untouched=True,
            )
        lr = learning_rate(self._schedule, self._settings.total_steps, step, number)
        if not math.isfinite(grad_norm := self.optimizer.step(lr)):
            raise BadBatch(f"the gradient's norm is {grad_norm}, so it was not applied.", untouched=first)
        num_fed = sum(family.size for plan in plans for families in plan for family in families)
        counts = {"trained_samples": len(chosen), "computed_tokens": num_fed}
        return {"loss": loss, "grad_norm": grad_norm, "logprob_gap": gap, "lr": lr, **counts}

    def _run(self, plan: list[list[Family]], *, on_policy: bool, forward_only: bool) -> Tensor:
        """Through Megatron's schedule. Every rank gets `_loss`'s sums, as [micro-batches, replicas, 2]."""

        def forward(source: Iterator[Pack], model: torch.nn.Module) -> tuple[Tensor, Callable[[Tensor], object]]:
            self._on_progress()
            current = next(source)
            loss = partial(_loss, current, on_policy, self._settings.algorithm.clip)
            return model(current, self._settings.temperature), loss

        with torch.set_grad_enabled(not forward_only):
            own = get_forward_backward_func()(
                forward_step_func=forward,
                data_iterator=map(self._pack, plan),
                model=[self._ddp],
                num_microbatches=len(plan),
                seq_length=self._settings.token_budget,
                micro_batch_size=1,
                forward_only=forward_only,
            )
        sums = torch.zeros(len(plan), self._parallel.dp, 2, dtype=torch.float64, device=self._compute.device)
        if own and parallel_state.get_tensor_model_parallel_rank() == 0:  # Only the last stage has any.
            sums[:, self._replica] = torch.stack(own)
        dist.all_reduce(sums)
        return sums.cpu()

    def _pack(self, families: list[Family]) -> Pack:
        parallel = self._parallel
        multiple = (2 * parallel.cp if parallel.cp > 1 else 1) * (parallel.tp if parallel.sequence_parallel else 1)
        whole = padded(pack(families) if families else placeholder(), multiple)
        return share_of(whole, parallel_state.get_context_parallel_rank(), parallel.cp)


def _loss(pack: Pack, on_policy: bool, clip: float, logprobs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """In the form that Megatron's schedules take: the loss, a token count, and the sums of loss and log-prob gap."""
    weights, served = (torch.from_numpy(array).to(logprobs.device) for array in (pack.weights, pack.server_logprobs))
    # Once a step's first update has moved the weights, the servers' log-probs stand for the old ones.
    loss = policy_loss(logprobs, logprobs.detach() if on_policy else served, weights, clip)
    sums = torch.stack([loss.detach(), (logprobs.detach() - served).abs().sum()])
    # Megatron divides the gradient by the count, unless that is 0. The weights already hold our denominator.
    return loss, logprobs.new_zeros((), dtype=torch.int), sums
