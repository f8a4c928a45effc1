"""Reads and writes a Hugging Face model folder, a shard at a time."""

import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from actors.weights.buckets import Bucket, make_buckets
from actors.weights.mxfp4 import from_mxfp4
from tandem.chat.export import Chat
from tandem.images.processor import Images
from tandem.images.store import ImageStore
from tandem.models.architecture import Architecture
from tandem.models.table import tensor_shapes
from tandem.models.weights import INDEX, StoredTensor, companions, copied_tensors, weight_files
from tandem.system.errors import InputError, RunError
from tandem.system.publish import publishing
from tandem.system.text import read_json

SHARD_ELEMENTS = 1 << 29
TORCH_DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8},
    "BOOL": torch.bool,
}


def read_tensor(stored: StoredTensor) -> Tensor:
    """Reads one tensor. safetensors' reader would parse the header again for each, or keep the file in memory."""
    if stored.scales:
        packed = replace(stored, dtype="U8", shape=(*stored.scales.shape, -1), scales=None)
        return from_mxfp4(read_tensor(packed), read_tensor(stored.scales))
    if stored.dtype not in TORCH_DTYPES:
        raise InputError(f"{stored.file} holds a tensor of type {stored.dtype}, which Tandem can't read.")
    data = torch.empty(stored.end - stored.start, dtype=torch.uint8)
    with stored.file.open("rb") as file:
        file.seek(stored.start)
        if file.readinto(data.numpy().data) != len(data):
            raise InputError(f"{stored.file} is cut short. Download or copy it again.")
    return data.view(TORCH_DTYPES[stored.dtype]).view(stored.shape)


def write_model(
    target: Path,
    origin: Path,
    model: Architecture,
    tensors: Iterator[tuple[str, Tensor]],
    shards: list[Bucket] | None = None,
    chat: Chat | None = None,
) -> None:
    """Writes a model with the config and tokenizer of `origin`, and with those of its tensors that are only copied."""
    has_weights = model.copied and all(path.exists() for path in weight_files(origin))
    copied = copied_tensors(origin, model) if has_weights else {}
    shapes = ({} if shards else tensor_shapes(model)) | {name: each.shape for name, each in copied.items()}
    tensors = chain(tensors, ((name, read_tensor(each)) for name, each in copied.items()))
    config = read_json(origin / "config.json")
    config.pop("quantization_config", None)
    shards = [*(shards or ()), *make_buckets(shapes, SHARD_ELEMENTS)]
    write_folder(target, origin, config, tensors, shards, chat, Images(origin, model, ImageStore()))


def write_folder(
    target: Path,
    origin: Path,
    config: Mapping[str, Any],
    tensors: Iterator[tuple[str, Tensor]],
    shards: Sequence[Bucket],
    chat: Chat | None = None,
    images: Images | None = None,
) -> None:
    weight_map: dict[str, str] = {}
    sizes: dict[torch.dtype, int] = {}
    with publishing(target) as draft:
        for number, shard in enumerate(shards, start=1):
            file = "model.safetensors" if len(shards) == 1 else f"model-{number:05d}-of-{len(shards):05d}.safetensors"
            content = {name: _unshared(tensor) for name, tensor in islice(tensors, len(shard))}
            try:
                save_file(content, draft / file, metadata={"format": "pt"})
            except SafetensorError as error:  # It raises this in place of an OSError, as for a full disk.
                raise RunError(f"{target} can't be written, and was left as it was: {error}") from None
            weight_map |= dict.fromkeys(content, file)
            while content:
                tensor = content.popitem()[1]
                sizes[tensor.dtype] = sizes.get(tensor.dtype, 0) + tensor.nbytes
        if len(shards) > 1:
            index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
            (draft / INDEX).write_text(json.dumps(index, indent=2))
        dtype = str(max(sizes, key=sizes.__getitem__)).removeprefix("torch.")
        dtypes = {"dtype": dtype} | ({"torch_dtype": dtype} if "torch_dtype" in config else {})
        (draft / "config.json").write_text(json.dumps({**config, **dtypes}, indent=2))
        for path in companions(origin):
            (draft / path).parent.mkdir(exist_ok=True)
            shutil.copyfile(origin / path, draft / path)
        if chat:
            chat.write_into(draft)
        if images:
            images.write_settings(draft)


def _unshared(tensor: Tensor) -> Tensor:
    """Returns the tensor on the CPU with a storage of its own, since safetensors refuses views that share one."""
    return tensor.to("cpu", copy=tensor.untyped_storage().nbytes() != tensor.nbytes).contiguous()
