"""LoRA on Megatron's linear layers and on our experts. A and B are split among the ranks as their matrix is."""

import math
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import starmap
from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor
from torch.nn.functional import linear, pad

from actors.compute.functions import FrugalLinear
from actors.trainer.model.experts import GroupedLinear, grouped_product
from actors.weights.files import read_tensor
from actors.weights.mapping import HeldTensor, join
from tandem.models.adapters.lora import Lora, Variant
from tandem.models.rule import Rule, Shape
from tandem.models.weights import StoredTensor
from tandem.planner.parallelism import Parallelism

TEST_SIZE = 0.2
"""With this noise, B A is about a tenth of the size of a usual matrix."""
GROUPED_MULTIPLE = 8


class LowRank:
    """The adapter of one linear module, which may fuse several matrices, or stack those of several experts."""

    def __init__(self, module: Any, base: Rule, lora: Lora, parallel: Parallelism) -> None:
        weight, adapted = module.weight, list(lora.parts_of(base))
        self._module, self._scale, self._num_parts, self.enabled = module, lora.scale, len(adapted), True
        self._split = base.split if parallel.tp > 1 else None
        self._sequence_parallel = parallel.sequence_parallel
        slots = np.full(weight.shape[-2], -1)  # Which adapted part each of this rank's rows belongs to.
        shard = parallel_state.get_tensor_model_parallel_rank()
        held = HeldTensor(base, weight, shard, parallel.tp) if self._split else HeldTensor(base, weight)
        for name, box in held.parts(torch.arange(len(slots))[:, None]):
            slots[box.tensor[:, 0].numpy()] = adapted.index(name) if name in adapted else -1
        rows = np.flatnonzero(slots >= 0)
        self._places = torch.tensor(rows * len(adapted) + slots[rows], device=weight.device)
        *stack, _, num_inputs = weight.shape
        module.lora_A = torch.nn.Parameter(weight.new_empty(*stack, len(adapted) * lora.rank, num_inputs))
        module.lora_B = torch.nn.Parameter(weight.new_empty(*stack, len(rows), lora.rank))
        add = self._add_to_plain if isinstance(module, torch.nn.Linear) else self._add
        module.register_forward_hook(self._add_to_experts if isinstance(module, GroupedLinear) else add)

    def merged(self, base: HeldTensor) -> Tensor:
        """Returns this rank's shard of the matrix with B A added."""
        a, b = (base.within(each.detach()).float() for each in (self._module.lora_A, self._module.lora_B))
        return torch.addmm(base.tensor.float(), self._spread(b), a)

    def _spread(self, b: Tensor) -> Tensor:
        """Scales B, and gives each part's rows columns of their own, so that one product serves all parts."""
        *stack, _, rank = b.shape
        wide = b.new_zeros(*stack, self._module.weight.shape[-2] * self._num_parts, rank)
        return wide.index_copy(-2, self._places, b * self._scale).view(*stack, -1, self._num_parts * rank)

    def _add(self, module: Any, inputs: tuple[Tensor, ...], outputs: tuple[Tensor, Any]) -> tuple[Tensor, Any]:
        if not self.enabled:
            return outputs
        narrow, (output, bias) = self._like_output(FrugalLinear.apply(inputs[0], module.lora_A)), outputs
        total = torch.addmm(output.flatten(0, 1), narrow.flatten(0, 1), self._spread(module.lora_B).T)
        return total.view_as(output), bias

    def _add_to_plain(self, module: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        return (
            output + linear(linear(inputs[0], module.lora_A), self._spread(module.lora_B)) if self.enabled else output
        )

    def _like_output(self, narrow: Tensor) -> Tensor:
        """Does to A's small result what tensor parallelism does around the matrix itself."""
        if self._split == "columns":
            if self._sequence_parallel:
                return tensor_parallel.reduce_scatter_to_sequence_parallel_region(narrow)
            return tensor_parallel.reduce_from_tensor_model_parallel_region(narrow)
        if self._split and self._sequence_parallel:
            return tensor_parallel.gather_from_sequence_parallel_region(narrow)
        return tensor_parallel.copy_to_tensor_model_parallel_region(narrow) if self._split else narrow

    def _add_to_experts(self, module: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> Tensor:
        if not self.enabled:
            return output
        (rows, ends), extra = inputs, -module.lora_A.shape[1] % GROUPED_MULTIPLE
        narrow = grouped_product(rows, pad(module.lora_A, (0, 0, 0, extra)), ends)
        return output + grouped_product(narrow, pad(self._spread(module.lora_B), (0, extra)), ends)


class Adapter:
    """All of a rank's LoRA tensors. A is drawn as in PEFT, with the same result in any layout, and B starts at 0."""

    def __init__(self, lora: Lora, modules: Mapping[Tensor, LowRank], held: list[HeldTensor], seed: int) -> None:
        """`modules` are keyed by their frozen matrices."""
        self.lora, self._modules, self._seed = lora, modules, seed
        self._held = [each for each in held if ".lora_" in each.rule.name]
        self.load({})

    def load(self, stored: Mapping[str, StoredTensor]) -> None:
        """Loads a PEFT folder's tensors, and initializes those that it lacks."""

        def part(name: str, shape: Shape) -> Tensor:
            if name in stored:
                return read_tensor(stored[name]).float()
            bound = shape[1] ** -0.5 * name.endswith("lora_A.weight")
            return torch.empty(shape).uniform_(-bound, bound, generator=_generator(f"{self._seed} {name}"))

        for held in self._held:
            held.fill(join(held.rule, list(starmap(part, held.rule.parts.items()))))

    def merged(self, held: HeldTensor) -> Tensor:
        module = self._modules.get(held.parameter)
        return module.merged(held) if module else held.tensor

    @contextmanager
    def variant(self, variant: Variant) -> Iterator[None]:
        trained = [
            (each, each.tensor.clone()) for each in self._held if variant == "test" and each.rule.name[-1] == "B"
        ]
        try:
            for module in self._modules.values():
                module.enabled = variant != "off"
            for held, values in trained:
                noise = torch.randn(held.rule.shape, generator=_generator(min(held.rule.parts)))
                held.fill(noise * TEST_SIZE / (self.lora.scale * math.sqrt(self.lora.rank)))
                held.tensor.add_(values)
            yield
        finally:
            for module in self._modules.values():
                module.enabled = True
            for held, values in trained:
                held.tensor.copy_(values)


def _generator(seed: str) -> torch.Generator:
    return torch.Generator().manual_seed(zlib.crc32(seed.encode()))
