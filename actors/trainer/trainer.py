"""One rank of the trainer."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from actors.device import Compute
from actors.trainer import checkpoint
from actors.trainer.model import Policy
from actors.trainer.optimizer import Optimizer
from actors.trainer.packing import Pack, pack, placeholder, plan_micro_batches
from actors.weights.mapping import export_tensors
from tandem.algorithms.grpo import policy_loss, token_weights
from tandem.config.schema import AlgorithmConfig, OptimizerConfig
from tandem.errors import RunError
from tandem.models.architecture import Architecture
from tandem.run.metrics import Metrics
from tandem.sample import Sample


@dataclass(frozen=True)
class StepSettings:
    algorithm: AlgorithmConfig
    temperature: float
    token_budget: int
    skip_zero_advantage: bool


class Trainer:
    """Needs `start_megatron` first. All ranks make the same calls with the same arguments."""

    def __init__(self, model: Architecture, compute: Compute, optimizer: OptimizerConfig, step: StepSettings) -> None:
        self._architecture, self._compute, self._settings = model, compute, step
        self.policy = Policy(model, compute)
        config = self.policy.config
        config.finalize_model_grads_func = finalize_model_grads
        self._ddp = DistributedDataParallel(
            config, DistributedDataParallelConfig(grad_reduce_in_fp32=True), self.policy
        )
        self.optimizer = Optimizer(self._ddp, optimizer, compute)

    def train(self, samples: Sequence[Sample]) -> Metrics:
        """One optimizer step on a batch."""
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
            dist.get_world_size(),
        )
        self._ddp.zero_grad_buffer()
        self.optimizer.megatron.zero_grad()
        mine = plans[dist.get_rank()]
        packs = (pack(families) if families else placeholder() for families in mine)
        loss, gap, num_trained, num_fed = self._forward_backward(packs, len(mine), forward_only=not chosen)
        grad_norm = self.optimizer.step()
        if not math.isfinite(grad_norm):
            raise RunError(
                f"The gradient's norm is {grad_norm}, so these weights are neither saved nor served. "
                "Try a lower optimizer.lr, with --resume."
            )
        return {
            "loss": loss,
            "grad_norm": grad_norm,
            "logprob_gap": gap / num_trained,
            "trained_samples": len(chosen),
            "computed_tokens": int(num_fed),
        }

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """The weights, by Hugging Face's names."""
        return export_tensors(self._architecture, self.policy.parameters_by_global_name())

    def save(self, path: Path) -> None:
        checkpoint.save(path, self.policy, self.optimizer)

    def load(self, path: Path, *, with_optimizer: bool = True) -> None:
        checkpoint.load(path, self.policy, self.optimizer, with_optimizer=with_optimizer)

    def _forward_backward(self, packs: Iterator[Pack], num_packs: int, *, forward_only: bool) -> list[float]:
        """Returns the sums of `_loss`'s statistics over all ranks."""

        def forward(source: Iterator[Pack], model: torch.nn.Module) -> tuple[Tensor, Callable[[Tensor], object]]:
            current = next(source)
            return model(current, self._settings.temperature), lambda logprobs: _loss(current, logprobs)

        with torch.set_grad_enabled(not forward_only):
            statistics = get_forward_backward_func()(
                forward_step_func=forward,
                data_iterator=packs,
                model=[self._ddp],
                num_microbatches=num_packs,
                seq_length=self._settings.token_budget,
                micro_batch_size=1,
                forward_only=forward_only,
            )
        totals = torch.stack(statistics).sum(dim=0)
        dist.all_reduce(totals)
        return totals.tolist()


def _loss(pack: Pack, logprobs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """In the form that Megatron's schedules take: the loss, a token count, and statistics."""
    weights, served = (torch.from_numpy(array).to(logprobs.device) for array in (pack.weights, pack.server_logprobs))
    loss = policy_loss(logprobs, weights)
    gap = (logprobs.detach() - served).abs().sum()
    counts = logprobs.new_tensor([len(pack.targets), len(pack.tokens) if len(pack.targets) else 0])
    statistics = torch.stack([loss.detach(), gap, *counts]).double()
    # Megatron divides the gradient by the count, unless that is 0. The weights already hold our denominator.
    return loss, logprobs.new_zeros((), dtype=torch.int), statistics
