"""Casts a model from block-scaled FP8, as DeepSeek-V3, Kimi-K2 and Qwen3-FP8 are stored, to bfloat16."""

import math
from pathlib import Path

import torch
from torch import Tensor

from actors.weights.buckets import make_buckets
from actors.weights.files import SHARD_ELEMENTS, read_tensor, write_folder
from tandem.models.table import FP8_BLOCK, FP8_SCALE
from tandem.models.weights import StoredTensor, stored_tensors
from tandem.system.errors import InputError
from tandem.system.progress import with_progress
from tandem.system.publish import check_vacant
from tandem.system.text import read_json

DEFAULT_BLOCK = [FP8_BLOCK, FP8_BLOCK]


def cast_to_bfloat16(source: Path, target: Path, *, replace: bool = False) -> None:
    """Writes the model in bfloat16, after checking every tensor. Those that are not FP8 are copied unchanged."""
    check_vacant(target, replace=replace, inputs=[source])
    config, stored = read_json(source / "config.json"), stored_tensors(source)
    quantization = config.pop("quantization_config", None)
    block = (quantization.get("weight_block_size") if isinstance(quantization, dict) else None) or DEFAULT_BLOCK
    if not isinstance(block, list) or len(block) != 2 or not all(type(size) is int and size > 0 for size in block):
        raise InputError(f"{source / 'config.json'}: weight_block_size should be two sizes, but is {block!r}.")
    weights = {name: each for name, each in stored.items() if not name.endswith(FP8_SCALE)}
    quantized = {name for name, each in weights.items() if each.dtype.startswith("F8")}
    if not quantized:
        raise InputError(f"{source} holds no FP8 tensor, so it needs no cast.")
    for name in sorted(quantized):
        if problem := _scale_problem(stored[name], stored.get(name + FP8_SCALE), block):
            raise InputError(f"{source}: {name} {problem}.")
    if stray := sorted(stored.keys() - weights.keys() - {name + FP8_SCALE for name in quantized}):
        raise InputError(f"{source}: {stray[0]} is a scale, but there is no FP8 tensor for it.")

    def cast(name: str) -> tuple[str, Tensor]:
        tensor = read_tensor(stored[name])
        return name, dequantize(tensor, read_tensor(stored[name + FP8_SCALE]), block) if name in quantized else tensor

    shapes = {name: each.shape for name, each in weights.items()}
    names = with_progress("Casting", list(weights), lambda name: math.prod(shapes[name]))
    write_folder(target, source, config, map(cast, names), make_buckets(shapes, SHARD_ELEMENTS))


def dequantize(weight: Tensor, scales: Tensor, block: list[int]) -> Tensor:
    """Multiplies each block by its scale. The last block of a row or column may be a partial one."""
    result = torch.empty(weight.shape, dtype=torch.bfloat16)
    by_column = scales.float().repeat_interleave(block[1], dim=1)[:, : weight.shape[1]]
    for rows, scale, into in zip(weight.split(block[0]), by_column, result.split(block[0]), strict=True):
        into.copy_(rows.float() * scale)
    return result


def _scale_problem(weight: StoredTensor, scales: StoredTensor | None, block: list[int]) -> str | None:
    if scales is None:
        return f"is FP8, and no shard has its {FP8_SCALE} tensor. Only block-scaled FP8 can be cast"
    if len(weight.shape) != 2:
        return f"has shape {weight.shape}, and only a matrix can be cast"
    if not scales.dtype.startswith(("F", "BF")):
        return f"has scales of type {scales.dtype}, and only floating-point ones can be read"
    needed = tuple(math.ceil(size / each) for size, each in zip(weight.shape, block, strict=True))
    return None if scales.shape == needed else f"needs {needed} scales for blocks of {block}, but has {scales.shape}"
