"""Reads and writes a Hugging Face model folder."""

import json
import shutil
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from actors.weights.link import Bucket, make_buckets
from tandem.models.architecture import Architecture, read_json
from tandem.models.weights import COMPANION_FILES, INDEX, StoredTensor, tensor_shapes
from tandem.publish import publishing

SHARD_ELEMENTS = 1 << 30


def read_tensor(name: str, stored: StoredTensor) -> Tensor:
    with safe_open(stored.file, framework="pt") as file:
        return file.get_tensor(name)


def write_model(
    target: Path,
    origin: Path,
    model: Architecture,
    tensors: Iterator[tuple[str, Tensor]],
    shards: list[Bucket] | None = None,
) -> None:
    """Writes the tensors a shard at a time, with the config, tokenizer and chat template of `origin`."""
    shards = shards or make_buckets(tensor_shapes(model), SHARD_ELEMENTS)
    weight_map: dict[str, str] = {}
    total_size = 0
    with publishing(target) as draft:
        for number, shard in enumerate(shards, start=1):
            name = "model.safetensors" if len(shards) == 1 else f"model-{number:05d}-of-{len(shards):05d}.safetensors"
            # Copies, because safetensors refuses views that share a parameter's storage.
            content = {key: tensor.to("cpu", copy=True).contiguous() for key, tensor in islice(tensors, len(shard))}
            save_file(content, draft / name, metadata={"format": "pt"})
            weight_map |= dict.fromkeys(content, name)
            total_size += sum(tensor.nbytes for tensor in content.values())
            dtype = str(next(iter(content.values())).dtype).removeprefix("torch.")
            content.clear()
        if len(shards) > 1:
            index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
            (draft / INDEX).write_text(json.dumps(index, indent=2))
        config = read_json(origin / "config.json") | {"dtype": dtype}
        if "torch_dtype" in config:
            config["torch_dtype"] = dtype
        (draft / "config.json").write_text(json.dumps(config, indent=2))
        for path in (path for pattern in COMPANION_FILES for path in origin.glob(pattern) if path.is_file()):
            shutil.copyfile(path, draft / path.name)
