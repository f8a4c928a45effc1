"""Checks the options in `rollout.sglang`, and turns them into SGLang's command line."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

RESERVED = {
    "--model": ("model", "model_path"),
    "rollout.tp": ("tp", "tp_size", "tensor_parallel_size", "pp_size", "pipeline_parallel_size", "nnodes", "node_rank"),
    "rollout.servers": ("dp", "dp_size", "data_parallel_size"),
    "rollout.temperature, top_p and top_k": ("preferred_sampling_params",),
    "trainer.dtype": ("dtype",),
    "the run's placement": ("host", "port", "dist_init_addr", "nccl_init_addr", "base_gpu_id", "gpu_id_step", "device"),
    "a key that it generates": ("api_key", "admin_api_key"),
}
"""These are the options that Tandem sets itself, by where it takes their values from."""
QUANTIZING = ("quantization", "modelopt_quant", "quantize_and_serve")
DELTA_LOADER = "weight_delta.load_into_sglang"
"""The `custom_weight_loader` that `rollout.sync delta` needs."""


def check_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Refuses reserved or malformed names, and returns the options with their names in snake case."""
    options = {name.lstrip("-").replace("-", "_"): value for name, value in options.items()}
    for name in options:
        if not re.fullmatch(r"[a-z][a-z0-9_]*", name):
            raise ValueError(f"has {name!r}, which can't be the name of an option")
        if source := next((source for source, names in RESERVED.items() if name in names), None):
            raise ValueError(f"can't hold {name}: Tandem sets that from {source}")
    return options


def quantizing(options: Mapping[str, Any]) -> str | None:
    """Returns the option that makes the server quantize its weights, if one is set."""
    return next((name for name in QUANTIZING if options.get(name)), None)


def number(options: Mapping[str, Any], name: str, default: float) -> float:
    """Returns a numeric option, or `default` if it is unset or in a form that only SGLang reads, such as `64k`."""
    with suppress(ValueError, TypeError):
        return float(options.get(name) or default)
    return default


def from_text(text: str | None) -> Any:
    """Parses an option's value from our command line: a boolean, a JSON list, or else text."""
    with suppress(ValueError):
        if isinstance(value := json.loads("true" if text is None else text), bool | list):
            return value
    return text


def as_arguments(options: Mapping[str, Any]) -> list[str]:
    """Builds the command line. `true` gives a bare flag, and `false` or `null` leaves the option out."""
    words = []
    for name, value in options.items():
        flag = f"--{name.replace('_', '-')}"
        if isinstance(value, list):
            words += [flag, *map(str, value)]
        elif value is True:
            words.append(flag)
        elif value is not None and value is not False:
            words.append(f"{flag}={json.dumps(value) if isinstance(value, dict) else value}")
    return words
