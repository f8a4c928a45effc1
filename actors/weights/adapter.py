"""A LoRA adapter outside the trainer: as a PEFT folder, in a request to a server, and merged into a matrix."""

import base64
import io
import json
import pickle
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from tandem.models.adapters import peft_folder
from tandem.models.adapters.lora import adapted_matrices
from tandem.models.architecture import Architecture
from tandem.system.publish import publishing

ALLOWED = {("torch._utils", "_rebuild_tensor_v2"), ("collections", "OrderedDict")}


def write_adapter(target: Path, config: Mapping[str, Any], tensors: dict[str, Tensor]) -> None:
    with publishing(target) as draft:
        (draft / peft_folder.WEIGHTS).write_bytes(save(tensors, metadata={"format": "pt"}))
        (draft / peft_folder.CONFIG).write_text(json.dumps(config, indent=2))


def serialize(tensors: Mapping[str, Tensor] | Sequence[tuple[str, Tensor]]) -> str:
    """Returns what SGLang's endpoints for tensors take. Each tensor needs a storage of its own."""
    return base64.b64encode(pickle.dumps(tensors)).decode()


def deserialize(text: str) -> Any:
    return _TensorUnpickler(io.BytesIO(base64.b64decode(text))).load()


def factors(tensors: Mapping[str, Tensor], model: Architecture) -> dict[str, tuple[Tensor, Tensor]]:
    """Returns B and A in float32, by the name of their matrix."""
    return {
        adapted_matrices(model)[name]: (tensors[name.replace("lora_A", "lora_B")].float(), a.float())
        for name, a in tensors.items()
        if "lora_A" in name
    }


class _TensorUnpickler(pickle.Unpickler):
    """It builds tensors, and runs no other code."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch.storage", "_load_from_bytes"):
            return lambda data: torch.load(io.BytesIO(data), weights_only=True)
        if (module, name) not in ALLOWED:
            raise pickle.UnpicklingError(f"{module}.{name} is not allowed among tensors")
        return super().find_class(module, name)
