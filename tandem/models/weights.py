"""A Hugging Face model's files, known from their safetensors headers alone."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from tandem.errors import InputError
from tandem.models.architecture import Architecture
from tandem.models.config import FP8_ADVICE
from tandem.models.families.family import EMBEDDING, HEAD
from tandem.models.table import Shape, tensor_shapes
from tandem.text import read_json

OFFSETS = "data_offsets"
INDEX = "model.safetensors.index.json"
COMPANION_FILES = (
    *("generation_config.json", "tokenizer*", "*_tokens*.json", "vocab.json", "merges.txt", "tiktoken.model"),
    *(
        "*.jinja",
        "additional_chat_templates/*.jinja",
        "chat_template.json",
        "tokenization_*.py",
        "configuration_*.py",
        "modeling_*.py",
    ),
)
"""What belongs to a model beside its config and weights."""
DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    dtype: str
    shape: Shape
    start: int
    end: int


def weight_files(folder: Path) -> list[Path]:
    """The files that should be there."""
    if (folder / "model.safetensors").exists() or not (folder / INDEX).exists():
        return [folder / "model.safetensors"]
    places = read_json(folder / INDEX).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(name, str) for name in places.values()):
        raise InputError(f"{folder / INDEX} should have a weight_map from tensors to files.")
    return [folder / name for name in sorted(set(places.values()))]


def companions(folder: Path) -> list[Path]:
    """Relative to the folder."""
    return [path.relative_to(folder) for pattern in COMPANION_FILES for path in folder.glob(pattern) if path.is_file()]


def stored_tensors(folder: Path) -> dict[str, StoredTensor]:
    return {name: tensor for path in weight_files(folder) for name, tensor in _read_header(path).items()}


def check_weights(folder: Path, model: Architecture) -> dict[str, StoredTensor]:
    """The stored tensors, provided that they are exactly the ones that the config calls for."""
    stored, expected = stored_tensors(folder), tensor_shapes(model)
    for name, shape in expected.items():
        if name not in stored:
            raise InputError(f"{folder} lacks the tensor {name}, which its config.json calls for.")
        if stored[name].shape != shape:
            raise InputError(f"{folder}: {name} has shape {stored[name].shape}, but by config.json it is {shape}.")
        if (dtype := stored[name].dtype) not in DTYPES:
            advice = FP8_ADVICE if dtype.startswith("F8") else "Train from bf16, fp16 or fp32 weights."
            raise InputError(f"{folder}: {name} is {dtype}, which can't be trained. {advice}")
    for name in sorted(stored.keys() - expected.keys()):
        tied_copy = name == HEAD and _first_bytes(stored[HEAD]) == _first_bytes(stored[EMBEDDING])
        if not (tied_copy or is_draft(name, model) or name.endswith("rotary_emb.inv_freq")):
            raise InputError(f"{folder} holds the tensor {name}, for which its config.json has no place.")
    return stored


def is_draft(name: str, model: Architecture) -> bool:
    return name.startswith(tuple(f"model.layers.{model.num_layers + n}." for n in range(model.num_draft_layers)))


def fingerprint(folder: Path) -> str:
    """Tells models apart, wherever they lie, from a sample of every tensor."""
    digest = hashlib.sha256(json.dumps(read_json(folder / "config.json"), sort_keys=True).encode())
    for name, tensor in sorted(stored_tensors(folder).items()):
        digest.update(name.encode() + _first_bytes(tensor))
    return digest.hexdigest()[:16]


def _read_header(path: Path) -> dict[str, StoredTensor]:
    if not path.is_file():
        in_index = path.name != "model.safetensors"
        advice = f"{INDEX} lists it. Download or copy it again" if in_index else "Tandem reads weights from safetensors"
        raise InputError(f"{path} is missing. {advice}.")
    try:
        with path.open("rb") as file:
            data_start = 8 + int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(min(data_start - 8, 100_000_000)))
        tensors = {
            name: StoredTensor(path, entry["dtype"], tuple(entry["shape"]), *(data_start + n for n in entry[OFFSETS]))
            for name, entry in header.items()
            if name != "__metadata__"
        }
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{path} is not a whole safetensors file. Download or copy it again.") from None
    if (size := path.stat().st_size) < (needed := max((tensor.end for tensor in tensors.values()), default=0)):
        raise InputError(f"{path} is cut short, at {size} of {needed} bytes. Download or copy it again.")
    return tensors


def _first_bytes(tensor: StoredTensor) -> bytes:
    with tensor.file.open("rb") as file:
        file.seek(tensor.start)
        return file.read(min(4096, tensor.end - tensor.start))
