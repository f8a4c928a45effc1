"""torch's fused AdamW, whose moments may stay in the host's memory."""

import weakref
from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

MOMENTS = ("exp_avg", "exp_avg_sq")
ELEMENTS_AT_A_TIME = 1 << 25


class Adam(torch.optim.AdamW):
    """It allocates its moments at once. torch waits for the first step, so too little memory would show only later."""

    def __init__(
        self, groups: list[dict[str, Any]], *, offloaded: bool, without: Container[Tensor] = frozenset()
    ) -> None:
        """The parameters in `without` get no moments. A subclass updates those."""
        super().__init__([{"params": []}], fused=True)  # It would refuse the views that a distributed optimizer has.
        self.param_groups = [self.defaults | group for group in groups]
        self.offloaded = offloaded
        self.grad_scale: Tensor | None = None
        parameters = [each for group in self.param_groups for each in group["params"] if each not in without]
        for name in MOMENTS:
            moments = pinned_like(parameters) if offloaded else [torch.empty_like(each) for each in parameters]
            for parameter, moment in zip(parameters, moments, strict=True):
                self.state[parameter] |= {name: moment.zero_(), "step": parameter.new_zeros(())}

    def divide_next_by(self, excess: float) -> None:
        """Clips the gradient within the step's own pass over it, if `excess` is above 1."""
        first = next(iter(self.state))
        self.grad_scale = first.new_full((), excess) if excess > 1 else None

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        if not self.offloaded:
            super().step()
            return
        for group in self.param_groups:
            for parameter in group["params"]:
                self._step_in_pieces(parameter, group)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    def _step_in_pieces(self, parameter: Tensor, group: dict[str, Any]) -> None:
        """Copies the moments to the device a piece at a time, which is faster than running Adam on the host."""
        state, (beta1, beta2) = self.state[parameter], group["betas"]
        settings = {name: group[name] for name in ("lr", "weight_decay", "eps", "amsgrad", "maximize", "fused")}
        settings |= {"beta1": beta1, "beta2": beta2, "grad_scale": self.grad_scale}
        assert parameter.grad is not None
        tensors = (parameter, parameter.grad, *(state[name] for name in MOMENTS))
        pieces = (each.view(-1).split(ELEMENTS_AT_A_TIME) for each in tensors)
        for weights, gradient, *on_host in zip(*pieces, strict=True):
            first, second = (each.to(weights.device, non_blocking=True, copy=True) for each in on_host)
            adamw([weights], [gradient], [first], [second], [], [state["step"].clone()], **settings)
            for stored, moment in zip(on_host, (first, second), strict=True):
                stored.copy_(moment, non_blocking=True)
        state["step"] += 1


def pinned_like(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Allocates pinned float32 tensors. torch's allocator rounds up to powers of two, which can nearly double them."""
    sizes = [tensor.numel() for tensor in tensors]
    buffer = torch.empty(sum(sizes), dtype=torch.float32)
    if len(buffer) and tensors[0].is_cuda:
        runtime = torch.cuda.cudart()
        torch.cuda.check_error(runtime.cudaHostRegister(buffer.data_ptr(), buffer.nbytes, 0))
        weakref.finalize(buffer.untyped_storage(), runtime.cudaHostUnregister, buffer.data_ptr()).atexit = False
    return [part.view(tensor.shape) for part, tensor in zip(buffer.split(sizes), tensors, strict=True)]
