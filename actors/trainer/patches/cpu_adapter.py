"""Lets megatron-core run on a CPU. A GPU run never loads this module.

Megatron names CUDA in many places. Its modules get a proxy for `torch`, in which those names mean the CPU.
"""

import contextlib
import sys
from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.tensor_parallel import random

from actors.compute.cpu_matmul import keep_few_kernels

FACTORIES = ("arange", "empty", "full", "ones", "tensor", "zeros")
_create_group = parallel_state.create_group


class ModuleProxy:
    """A module with a few of its names replaced."""

    def __init__(self, module: ModuleType, **replaced: Any) -> None:
        self.__dict__.update(replaced, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


class NoStream:
    def __init__(self, *_: Any, **__: Any) -> None:
        """Does nothing, since work on a CPU is finished when its call returns."""

    wait_stream = synchronize = __init__

    def record_event(self) -> "NoStream":
        return self


class _DeviceClass(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch.device)

    def __call__(cls, *arguments: Any) -> torch.device:
        return torch.device("cpu") if arguments[0] == "cuda" else torch.device(*arguments)


class _Device(metaclass=_DeviceClass):
    """Replaces `torch.device`, which can't be subclassed."""


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def create(*arguments: Any, device: Any = None, pin_memory: bool = False, **options: Any) -> torch.Tensor:
        return factory(*arguments, device="cpu" if device == "cuda" else device, **options)

    return create


def _no_state(*_: Any, **__: Any) -> torch.Tensor:
    """The trainer draws no random numbers, so a generator has no state worth keeping."""
    return torch.empty(0, dtype=torch.uint8)


def _type_name(tensor: torch.Tensor, *arguments: Any, **options: Any) -> Any:
    """Replaces `Tensor.type()`, whose result Megatron compares with names such as torch.cuda.FloatTensor."""
    result = torch._C.TensorBase.type(tensor, *arguments, **options)
    asked_by_megatron = sys._getframe(1).f_globals.get("__name__", "").startswith("megatron.")
    return result.replace("torch.", "torch.cuda.") if asked_by_megatron and isinstance(result, str) else result


@cache
def install() -> None:
    """Patches Megatron. Call it after Megatron is imported, and before a model is built."""
    keep_few_kernels()
    cuda = ModuleProxy(
        torch.cuda,
        current_device=lambda: torch.device("cpu"),
        synchronize=lambda *_: None,
        Stream=NoStream,
        current_stream=NoStream,
        stream=contextlib.nullcontext,
        manual_seed=lambda _: None,
        get_rng_state=_no_state,
        is_current_stream_capturing=lambda: False,
    )
    proxy = ModuleProxy(torch, cuda=cuda, device=_Device, **{name: _on_cpu(getattr(torch, name)) for name in FACTORIES})
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.") and vars(module).get("torch") is torch:
            vars(module)["torch"] = proxy
    random._get_cuda_rng_state = _no_state
    random._set_cuda_rng_state = lambda *_, **__: None
    torch.Tensor.type = _type_name  # type: ignore[method-assign, assignment]
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor  # type: ignore[method-assign]
    # Megatron wraps small functions in torch.compile, which on a CPU calls a C++ compiler for each new shape.
    torch.compiler.set_stance("force_eager")


def reuse_one_rank_groups() -> None:
    """Makes Megatron reuse its one-rank groups, since each gloo group has a thread that wakes 100 times a second."""
    by_rank: dict[int, Any] = {}

    def create(ranks: list[int] | None = None, **options: Any) -> Any:
        if ranks is None or len(ranks) > 1:
            return _create_group(ranks, **options)
        if ranks[0] not in by_rank:
            by_rank[ranks[0]] = _create_group(ranks, **options)
        return by_rank[ranks[0]]

    parallel_state.create_group = create
