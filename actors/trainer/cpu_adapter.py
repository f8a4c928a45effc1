"""Lets megatron-core run on a CPU. A GPU run never loads this module.

Megatron names CUDA in many places. Its modules get a stand-in for `torch` in which those names mean the CPU.
"""

import contextlib
import sys
from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any

import megatron.core.dist_checkpointing.strategies.torch  # noqa: F401  (Megatron would import it only on first use)
import torch

FACTORIES = ("arange", "empty", "full", "ones", "tensor", "zeros")


class StandIn:
    """A module with a few of its names replaced."""

    def __init__(self, module: ModuleType, **replaced: Any) -> None:
        self.__dict__.update(replaced, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


class NoStream:
    def __init__(self, *_: Any, **__: Any) -> None:
        """Work on a CPU is done when its call returns."""

    wait_stream = synchronize = __init__


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def create(*arguments: Any, device: Any = None, **options: Any) -> torch.Tensor:
        return factory(*arguments, device="cpu" if device == "cuda" else device, **options)

    return create


def _type_name(tensor: torch.Tensor, *arguments: Any, **options: Any) -> Any:
    """Megatron compares `Tensor.type()` with names such as torch.cuda.FloatTensor."""
    result = torch._C.TensorBase.type(tensor, *arguments, **options)
    asked_by_megatron = sys._getframe(1).f_globals.get("__name__", "").startswith("megatron.")
    return result.replace("torch.", "torch.cuda.") if asked_by_megatron and isinstance(result, str) else result


@cache
def install() -> None:
    """Call it once Megatron is imported, and before a model is built."""
    cuda = StandIn(
        torch.cuda,
        current_device=lambda: torch.device("cpu"),
        synchronize=lambda *_: None,
        Stream=NoStream,
        current_stream=NoStream,
        stream=contextlib.nullcontext,
    )
    stand_in = StandIn(torch, cuda=cuda, **{name: _on_cpu(getattr(torch, name)) for name in FACTORIES})
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.") and vars(module).get("torch") is torch:
            vars(module)["torch"] = stand_in
    torch.Tensor.type = _type_name  # type: ignore[method-assign, assignment]
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor  # type: ignore[method-assign]
    # Megatron wraps small functions in torch.compile, which on a CPU calls a C++ compiler for each new shape.
    torch.compiler.set_stance("force_eager")
