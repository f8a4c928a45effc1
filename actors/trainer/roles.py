"""Model roles. A rank trains the policy, and may hold frozen models by role, such as the KL term's `reference`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from actors.compute.device import Compute
from actors.trainer.model.gpt import PackedGPT
from actors.weights.torch_dist import CheckpointReader
from tandem.models.architecture import Architecture
from tandem.planner.parallelism import Parallelism


class FrozenModel:
    """A model that only computes log-probs, which reach the loss as the column `ROLE_logprobs`.

    It stays in the host's memory, and is on the GPU only while it computes.
    """

    def __init__(self, model: Architecture, compute: Compute, parallel: Parallelism) -> None:
        self.model, self._device = PackedGPT(model, compute, parallel).requires_grad_(False), compute.device
        for parameter in self.model.parameters():
            parameter.data = parameter.data.cpu()

    def load(self, path: Path) -> None:
        stored = CheckpointReader(path, self.model.architecture)
        for rule, held in self.model.held.items():
            stored.fill(stored.places[rule], list(held.boxes()))

    @contextmanager
    def on_device(self) -> Iterator[PackedGPT]:
        """Copies the weights to the device for the block. They never change, so nothing is copied back."""
        on_host = {parameter: parameter.data for parameter in self.model.parameters()}
        try:
            for parameter, tensor in on_host.items():
                parameter.data = tensor.to(self._device)
            yield self.model
        finally:
            for parameter, tensor in on_host.items():
                parameter.data = tensor
