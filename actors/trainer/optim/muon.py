"""torch's Muon for the layers' matrices, beside AdamW for all else."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor
from torch.optim._muon import DEFAULT_A, DEFAULT_B, DEFAULT_C, DEFAULT_NS_STEPS, EPS, muon

from actors.trainer.optim.adam import Adam
from actors.weights.mapping import Box, HeldTensor, copy_overlap, join, split

ORTHOGONALIZE: dict[str, Any] = {"ns_coefficients": (DEFAULT_A, DEFAULT_B, DEFAULT_C), "ns_steps": DEFAULT_NS_STEPS}
ORTHOGONALIZE |= {"eps": EPS, "adjust_lr_fn": "match_rms_adamw", "has_complex": False}
ORTHOGONALIZE |= {"weight_decay": 0, "momentum": 0, "nesterov": False}  # These are applied to the shards.


class AdamAndMuon(Adam):
    """Muon sees each of Hugging Face's matrices whole and alone, however Megatron fuses and splits it."""

    def __init__(
        self, groups: list[dict[str, Any]], matrices: Mapping[Tensor, list[HeldTensor]], momentum: float
    ) -> None:
        """`matrices` says what each float32 tensor that Muon updates holds."""
        super().__init__(groups, offloaded=False, without=matrices)
        self._matrices, self._momentum = matrices, momentum
        for parameter in (each for group in groups for each in group["params"] if each in matrices):
            self.state[parameter] |= {"momentum": torch.zeros_like(parameter), "step": parameter.new_zeros(())}

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in filter(self._matrices.__contains__, group["params"]):
                gradient, parameter.grad = parameter.grad, None  # AdamW then passes it over.
                gradient = gradient if self.grad_scale is None else gradient / self.grad_scale
                momentum = self.state[parameter]["momentum"].lerp_(gradient, 1 - self._momentum)
                parameter.mul_(1 - group["lr"] * group["weight_decay"])
                direction = gradient.lerp(momentum, self._momentum)
                for held in self._matrices[parameter]:
                    _update(held, parameter, direction, group["lr"])
        super().step()


def _update(held: HeldTensor, weights: Tensor, direction: Tensor, lr: float) -> None:
    if held.rule.split == "experts":  # This rank has each of its experts whole.
        muon(list(weights), list(direction), list(map(torch.zeros_like, direction)), lr=lr, **ORTHOGONALIZE)
        return
    whole = direction.new_zeros(held.rule.shape)
    for box in held.boxes(direction):
        copy_overlap(box, Box.whole(whole))
    if held.num_shards > 1:
        dist.all_reduce(whole, group=parallel_state.get_tensor_model_parallel_group())
    parts = [part for _, part in split(held.rule, whole)]
    changes = list(map(torch.zeros_like, parts))
    muon(changes, parts, list(map(torch.zeros_like, parts)), lr=lr, **ORTHOGONALIZE)
    change = Box.whole(join(held.rule, changes))
    for box in held.boxes(weights):
        own = Box(box.corner, torch.empty_like(box.tensor))
        copy_overlap(change, own)
        box.tensor.add_(own.tensor)
