"""Reads and describes an adapter as PEFT stores it."""

import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from tandem.models.adapters.lora import Lora, adapter_shapes, module_names
from tandem.models.architecture import Architecture
from tandem.models.weights import StoredTensor, read_header
from tandem.system.errors import InputError
from tandem.system.text import read_json

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
VARIANTS = ["use_dora", "rank_pattern", "alpha_pattern", "modules_to_save", "target_parameters", "lora_bias"]
VARIANTS += ["alora_invocation_tokens", "layer_replication", "trainable_token_indices", "use_qalora"]
"""Each of these settings of PEFT's computes something other than one B A for each matrix."""


def peft_config(model: Architecture, lora: Lora, base_name: str | None = None) -> dict[str, Any]:
    is_unknown_to_peft = model.experts is not None and model.experts.shared_gate
    return _for_stacked_experts(lora.rank, lora.alpha, module_names(model, lora) * is_unknown_to_peft) | {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_name,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "target_modules": module_names(model, lora),
        "lora_dropout": 0.0,
        "bias": "none",
        **({"exclude_modules": r".*(visual|vision|connector|projector).*"} if _has_tower(model) else {}),
    }


def _has_tower(model: Architecture) -> bool:
    return model.class_name.endswith("ForConditionalGeneration")


def _for_stacked_experts(rank: int, alpha: float, modules: Collection[str]) -> dict[str, Any]:
    """What peft needs to stack our experts' adapters as it loads them. Except for Qwen3.5, it adds that itself."""
    stacks = {"gate_proj": "experts.gate_up_proj", "down_proj": "experts.down_proj"}
    if not (targets := [stack for module, stack in stacks.items() if module in modules]):
        return {}
    both = "experts.gate_up_proj"
    return {"target_parameters": targets, "rank_pattern": {both: 2 * rank}, "alpha_pattern": {both: 2 * alpha}}


def scale_of(config: Mapping[str, Any]) -> Lora:
    """Reads the rank and alpha. rsLoRA only has another scale, which becomes a larger alpha."""
    if config.get("peft_type") != "LORA":
        raise InputError(f"its peft_type is {config.get('peft_type')}, and not LORA.")
    rank, alpha = config.get("r"), config.get("lora_alpha")
    if not (isinstance(rank, int) and isinstance(alpha, int | float) and rank > 0 and alpha > 0):
        raise InputError("its r and lora_alpha should be numbers above 0.")
    ours = _for_stacked_experts(rank, alpha, config.get("target_modules") or ())
    used = [name for name in VARIANTS if config.get(name) and config[name] != ours.get(name)]
    if used := used + ["bias"] * (config.get("bias", "none") != "none"):
        raise InputError(f"it uses {used[0]}, and Tandem trains plain LoRA. Merge it with peft, and train that model.")
    return Lora(rank, alpha * (math.sqrt(rank) if config.get("use_rslora") else 1))


def read_adapter(folder: Path, model: Architecture) -> tuple[Lora, dict[str, StoredTensor]]:
    """Checks that the adapter fits the model. Its targets are the modules for which it has tensors."""
    if missing := [name for name in (CONFIG, WEIGHTS) if not (folder / name).is_file()]:
        raise InputError(f"{folder} has no {missing[0]}.")
    lora, stored = scale_of(read_json(folder / CONFIG)), read_header(folder / WEIGHTS)
    check_tensors(model, lora, {name: each.shape for name, each in stored.items()})
    return Lora(lora.rank, lora.alpha, tuple(sorted({name.split(".")[-3] for name in stored}))), stored


def check_tensors(model: Architecture, lora: Lora, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """An adapter may leave out any matrix, but has both an A and a B for the others."""
    possible = adapter_shapes(model, Lora(lora.rank, lora.alpha))
    if not shapes:
        raise InputError("it has no tensors.")
    for name, shape in shapes.items():
        if name not in possible:
            raise InputError(f"it has the tensor {name}, which belongs to no linear layer of this model's blocks.")
        if shape != possible[name]:
            raise InputError(f"its {name} has the shape {shape}, and this model needs {possible[name]}.")
        if (other := name.replace(*(("lora_A", "lora_B") if "lora_A" in name else ("lora_B", "lora_A")))) not in shapes:
            raise InputError(f"it lacks the tensor {other}.")
