"""Speeds up the import of torch, Megatron and transformers."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def quick_imports(*, on_cpu: bool) -> Iterator[None]:
    if on_cpu:  # Megatron would load torch's compiler, which a CPU never uses.
        os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")
    modules: dict[str, Any] = sys.modules
    modules.setdefault("wandb", None)  # Megatron imports it if it can, for logging that we don't use.
    gc.disable()  # The collector would scan the same million objects again and again.
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        if modules["wandb"] is None:
            del modules["wandb"]
