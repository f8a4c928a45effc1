"""Model roles. A rank trains the `policy` and maybe a `critic`, and may hold a frozen `reference`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads

from actors.compute.device import Compute
from actors.trainer.model.base import ModelOptions, RankModel
from actors.trainer.model.gpt import PackedGPT
from actors.trainer.optim.optimizer import Optimizer
from actors.weights.torch_dist import CheckpointReader
from tandem.config.schema import OptimizerConfig
from tandem.images.processor import Images
from tandem.models.architecture import Architecture
from tandem.planner.parallelism import Parallelism


def build_model(model: Architecture, compute: Compute, parallel: Parallelism, options: ModelOptions) -> RankModel:
    if not model.is_generic:
        return PackedGPT(model, compute, parallel, options)
    from actors.trainer.model.generic import GenericModel  # transformers' models take seconds to import.

    return GenericModel(model, compute, parallel, options)


class TrainedModel:
    """A model with its gradients and its optimizer. A frozen weight has neither."""

    def __init__(self, model: RankModel, settings: OptimizerConfig, compute: Compute) -> None:
        config, parallel = model.config, model.parallel
        # Gradients are reduced during the last micro-batch's backward pass, if that is sure to reach every weight.
        overlaps = not (model.architecture.is_generic or model.options.train_vision)
        sharing = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True,
            use_distributed_optimizer=parallel.distributed_optimizer,
            overlap_grad_reduce=overlaps and parallel.has_replicas(model.architecture),
        )
        self.model, self.ddp = model, DistributedDataParallel(config, sharing, model)
        config.finalize_model_grads_func, config.no_sync_func = finalize_model_grads, self.ddp.no_sync
        self.optimizer = Optimizer(self.ddp, settings, compute, parallel)

    def zero_gradient(self) -> None:
        self.ddp.zero_grad_buffer()
        self.optimizer.megatron.zero_grad()

    @contextmanager
    def without_reduction(self) -> Iterator[None]:
        """Keeps each rank's gradient to itself in the block, so that later passes can add to it."""
        config = self.model.config
        config.finalize_model_grads_func = config.no_sync_func = None
        try:
            with self.ddp.no_sync():
                yield
        finally:
            config.finalize_model_grads_func, config.no_sync_func = finalize_model_grads, self.ddp.no_sync


class FrozenModel:
    """A model that only computes log-probs, which reach the loss as the column `ROLE_logprobs`.

    It stays in the host's memory, and is on the GPU only while it computes.
    """

    def __init__(self, model: Architecture, compute: Compute, parallel: Parallelism, images: Images | None) -> None:
        self.model = build_model(model, compute, parallel, ModelOptions(images=images)).requires_grad_(False)
        self._device = compute.device
        for parameter in self.model.parameters():
            parameter.data = parameter.data.cpu()

    def load(self, path: Path) -> None:
        stored = CheckpointReader(path, self.model.architecture)
        for rule, held in self.model.held.items():
            stored.fill(stored.places[rule], list(held.boxes()))

    @contextmanager
    def on_device(self) -> Iterator[RankModel]:
        """Copies the weights to the device for the block. They never change, so nothing is copied back."""
        on_host = {parameter: parameter.data for parameter in self.model.parameters()}
        try:
            for parameter, tensor in on_host.items():
                parameter.data = tensor.to(self._device)
            yield self.model
        finally:
            for parameter, tensor in on_host.items():
                parameter.data = tensor
