"""Takes micro-batches through a model in Megatron's pipeline schedule, forward alone or backward too."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from actors.compute.device import Compute
from actors.trainer.model.base import RankModel
from actors.trainer.roles import TrainedModel
from tandem.algorithms.advantages import Floats
from tandem.batch.packing import MicroBatch, context_parallel_part, padded
from tandem.batch.shard import Shard
from tandem.planner.parallelism import Parallelism

LossOf = Callable[..., Tensor]
"""It gets a micro-batch and each row of the model's result, and returns that micro-batch's term of the loss."""


class Passes:
    def __init__(
        self, compute: Compute, parallel: Parallelism, temperature: float, on_progress: Callable[[], None]
    ) -> None:
        self.compute, self._parallel, self._temperature, self._on_progress = compute, parallel, temperature, on_progress
        self.flops = 0

    def column(self, model: RankModel, shard: Shard, batches: list[MicroBatch]) -> Floats:
        """Returns the model's log-prob or value for each trained token, on every rank of this replica."""
        column = torch.zeros(shard.column_bounds[-1], device=self.compute.device)

        def keep(batch: MicroBatch, scores: Tensor) -> Tensor:
            column[self.compute.upload(batch.column_indices)] = scores
            return column.new_zeros(())

        self._run(model, model, batches, keep, forward_only=True)
        for group in (parallel_state.get_context_parallel_group(), parallel_state.get_pipeline_model_parallel_group()):
            if len(column) and group.size() > 1:
                dist.all_reduce(column, group=group)
        return column.cpu().numpy()

    def gradient(
        self, role: TrainedModel, batches: list[MicroBatch], loss_of: LossOf, *, learns: bool, entropy: bool = False
    ) -> None:
        """Adds to the model's gradient. Without `learns`, only the loss is computed."""
        self._run(role.model, role.ddp, batches, loss_of, forward_only=not learns, entropy=entropy)

    def sum_over_replicas(self, values: np.ndarray) -> np.ndarray:
        if self._parallel.dp == 1:
            return values
        tensor = torch.tensor(values, dtype=torch.float64, device=self.compute.device)
        dist.all_reduce(tensor, group=parallel_state.get_data_parallel_group())
        return tensor.cpu().numpy()

    def _run(
        self,
        model: RankModel,
        wrapped: torch.nn.Module,
        batches: list[MicroBatch],
        loss_of: LossOf,
        *,
        forward_only: bool,
        entropy: bool = False,
    ) -> None:
        def finish(batch: MicroBatch, output: Tensor) -> tuple[Tensor, Tensor, None]:
            # Megatron divides the gradient by the count, unless that is 0. The weights already hold our denominator.
            return loss_of(batch, *output), output.new_zeros((), dtype=torch.int), None

        def forward(source: Iterator[MicroBatch], module: torch.nn.Module) -> tuple[Tensor, Callable[[Tensor], object]]:
            self._on_progress()
            batch = self._own_part(model, whole := next(source))
            self.flops += whole.flops(model.architecture) * (1 if forward_only else 2 if model.adapter else 3)
            return module(batch, self._temperature, entropy), partial(finish, batch)

        with torch.set_grad_enabled(not forward_only):
            get_forward_backward_func()(
                forward_step_func=forward,
                data_iterator=iter(batches),
                model=[wrapped],
                num_microbatches=len(batches),
                seq_length=model.architecture.context_length,  # Unused, since lengths vary.
                micro_batch_size=1,
                forward_only=forward_only,
            )

    def _own_part(self, model: RankModel, whole: MicroBatch) -> MicroBatch:
        """Pads a micro-batch as the layout and the kernel need, and cuts out this context-parallel rank's part."""
        parallel = self._parallel
        multiple = (2 * parallel.cp if parallel.cp > 1 else 1) * (parallel.tp if parallel.sequence_parallel else 1)
        multiple = math.lcm(multiple, model.multiple(whole.mask))
        return context_parallel_part(padded(whole, multiple), parallel_state.get_context_parallel_rank(), parallel.cp)


def without_routes(batches: list[MicroBatch]) -> list[MicroBatch]:
    """Only the policy replays the servers' routes. Another model has routers of its own."""
    return [replace(each, routing={}) for each in batches]


def sum_over_ranks(sums: Tensor) -> list[float]:
    """Adds up what the ranks have summed over their tokens. Those of one tensor-parallel group have the same sums."""
    if parallel_state.get_tensor_model_parallel_rank():
        sums.zero_()
    dist.all_reduce(sums)
    return sums.tolist()
