"""The frozen model that the KL divergence is measured from. It is on the GPU only while it computes."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from actors.compute.device import Compute
from actors.trainer.model.gpt import PackedGPT
from actors.weights.torch_dist import CheckpointReader
from tandem.models.architecture import Architecture
from tandem.planner.parallelism import Parallelism


class Reference:
    def __init__(self, model: Architecture, compute: Compute, parallel: Parallelism) -> None:
        self.policy, self._device = PackedGPT(model, compute, parallel).requires_grad_(False), compute.device
        for parameter in self.policy.parameters():
            parameter.data = parameter.data.cpu()

    def load(self, path: Path) -> None:
        stored = CheckpointReader(path, self.policy.architecture)
        for rule, held in self.policy.held.items():
            stored.fill(stored.places[rule], list(held.boxes()))

    @contextmanager
    def awake(self) -> Iterator[PackedGPT]:
        """Its weights never change, so nothing is copied back."""
        at_home = {parameter: parameter.data for parameter in self.policy.parameters()}
        try:
            for parameter, tensor in at_home.items():
                parameter.data = tensor.to(self._device)
            yield self.policy
        finally:
            for parameter, tensor in at_home.items():
                parameter.data = tensor
