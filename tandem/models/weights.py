"""Reads and checks the safetensors files of a Hugging Face model, without torch."""

import hashlib
import json
import re
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path

from tandem.models.architecture import Architecture
from tandem.models.config import FP8_ADVICE, SAVE_AGAIN
from tandem.models.rule import Shape
from tandem.models.table import tensor_shapes
from tandem.system import paths
from tandem.system.errors import InputError
from tandem.system.publish import write_file
from tandem.system.text import read_json

OFFSETS = "data_offsets"
INDEX = "model.safetensors.index.json"
COMPANION_FILES = (
    *("generation_config.json", "tokenizer*", "*_tokens*.json", "vocab.json", "merges.txt", "tiktoken.model"),
    *("*.jinja", "additional_chat_templates/*.jinja", "chat_template.json", "*processor_config.json"),
    *("tokenization_*.py", "configuration_*.py", "modeling_*.py"),
)
"""The files that belong to a model besides its config and weights."""
DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}

MXFP4_BLOCK = 32
"""So many numbers share an exponent."""


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    dtype: str
    shape: Shape
    start: int
    end: int
    scales: "StoredTensor | None" = None
    """In MXFP4, the exponents. The bytes from `start` to `end` then hold two numbers each."""


def weight_files(folder: Path) -> list[Path]:
    """The weight files that the folder should have, whether they exist or not."""
    if (folder / "model.safetensors").exists() or not (folder / INDEX).exists():
        return [folder / "model.safetensors"]
    places = read_json(folder / INDEX).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(name, str) for name in places.values()):
        raise InputError(f"{folder / INDEX} should have a weight_map from tensors to files.")
    return [folder / name for name in sorted(set(places.values()))]


def companions(folder: Path) -> list[Path]:
    """The folder's COMPANION_FILES, as relative paths."""
    return [path.relative_to(folder) for pattern in COMPANION_FILES for path in folder.glob(pattern) if path.is_file()]


def stored_tensors(folder: Path) -> dict[str, StoredTensor]:
    return {name: tensor for path in weight_files(folder) for name, tensor in read_header(path).items()}


def check_weights(folder: Path, model: Architecture) -> dict[str, StoredTensor]:
    """Returns the stored tensors. Raises InputError unless they are exactly those that the config calls for."""
    stored, expected = _in_usual_form(stored_tensors(folder), model), tensor_shapes(model)
    for name, shape in expected.items():
        if name not in stored:
            raise InputError(f"{folder} lacks the tensor {name}, which its config.json calls for. {SAVE_AGAIN}")
        if stored[name].shape != shape:
            raise InputError(f"{folder}: {name} has shape {stored[name].shape}, but by config.json it is {shape}.")
        if (dtype := stored[name].dtype) not in DTYPES:
            advice = FP8_ADVICE if dtype.startswith("F8") else "Train from bf16, fp16 or fp32 weights."
            raise InputError(f"{folder}: {name} is {dtype}, which can't be trained. {advice}")
    if (head := model.head_name) not in expected and head in stored:
        copy, alike = stored.pop(head), (stored[name] for name in expected if re.search(r"embed|wte", name))
        if not any(_are_equal(copy, each) for each in alike):
            raise InputError(
                f"{folder}: config.json ties {head} to the embedding, but the two differ. To train both as they are, "
                "which is how transformers reads them, add --override.tie_word_embeddings false."
            )
    for name in sorted(stored.keys() - expected.keys()):
        if not (name.startswith(model.copied) or name.endswith("rotary_emb.inv_freq")):
            raise InputError(f"{folder} holds the tensor {name}, for which its config.json has no place. {SAVE_AGAIN}")
    return stored


def copied_tensors(folder: Path, model: Architecture) -> dict[str, StoredTensor]:
    """The stored tensors that are not trained, and that an export takes as they are."""
    stored, own = _in_usual_form(stored_tensors(folder), model), {*tensor_shapes(model), model.head_name}
    return {name: each for name, each in stored.items() if name.startswith(model.copied) and name not in own}


def _in_usual_form(stored: dict[str, StoredTensor], model: Architecture) -> dict[str, StoredTensor]:
    """Gives the tensors the names and shapes with which transformers would save them, which are the table's."""
    expected, others = tensor_shapes(model), model.modules.other_names if model.modules else {}
    renamed = {other: name for name in expected.keys() - stored.keys() for other in others.get(name, ())}
    found: dict[str, StoredTensor] = {}
    for name, tensor in stored.items():
        whole, _, kind = name.rpartition("_")
        if kind == "blocks" and whole in expected and (scales := stored.get(f"{whole}_scales")):
            if tensor.shape == (*scales.shape, MXFP4_BLOCK // 2) and len(scales.shape) == 3:
                experts, outputs, blocks = scales.shape
                found[whole] = replace(
                    tensor, dtype="BF16", shape=(experts, blocks * MXFP4_BLOCK, outputs), scales=scales
                )
        elif not (kind == "scales" and whole in expected):
            parts = _unstacked(name, tensor)
            found |= parts if parts and parts.keys() <= expected.keys() else {renamed.get(name, name): tensor}
    return found


def _unstacked(name: str, tensor: StoredTensor) -> dict[str, StoredTensor]:
    """Splits a tensor that stacks all experts, as those of Qwen3.5 are published, into one for each expert."""
    if not (stack := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name)) or len(tensor.shape) != 3:
        return {}
    (number, rows, columns), kinds = tensor.shape, stack[2].split("_")
    names = [f"{stack[1]}.{expert}.{kind}_proj.weight" for expert in range(number) for kind in kinds]
    size, shape = (tensor.end - tensor.start) // max(1, len(names)), (rows // len(kinds), columns)
    starts = (tensor.start + at * size for at in range(len(names)))
    return {x: replace(tensor, shape=shape, start=at, end=at + size) for x, at in zip(names, starts, strict=True)}


def fingerprint(folder: Path) -> str:
    """A quick hash of the config and the first bytes of every tensor. It doesn't depend on the folder's path."""
    digest = hashlib.sha256(json.dumps(read_json(folder / "config.json"), sort_keys=True).encode())
    for name, tensor in sorted(stored_tensors(folder).items()):
        digest.update(name.encode() + next(_blocks(tensor, 4096), b""))
    return digest.hexdigest()[:16]


def whole_digest(folder: Path) -> str:
    """A hash of every byte of every tensor, however they are sharded. It is cached until the files change."""
    stats = [(str(path.resolve()), (stat := path.stat()).st_size, stat.st_ctime_ns) for path in weight_files(folder)]
    cached = paths.home() / "converted" / f"{hashlib.sha256(repr(stats).encode()).hexdigest()[:16]}.digest"
    with suppress(OSError):
        return cached.read_text()
    with ThreadPoolExecutor(8) as threads:
        sums = list(threads.map(_crc, (tensor for _, tensor in sorted(stored_tensors(folder).items()))))
    digest = hashlib.sha256(repr(sums).encode()).hexdigest()[:16]
    with suppress(OSError):
        cached.parent.mkdir(parents=True, exist_ok=True)
        write_file(cached, digest)
    return digest


def _crc(tensor: StoredTensor) -> int:
    return reduce(lambda crc, block: zlib.crc32(block, crc), _blocks(tensor), 0)


def _are_equal(one: StoredTensor, other: StoredTensor) -> bool:
    if (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    return all(map(bytes.__eq__, _blocks(one), _blocks(other)))


def _blocks(tensor: StoredTensor, size: int = 1 << 22) -> Iterator[bytes]:
    with tensor.file.open("rb") as file:
        file.seek(tensor.start)
        for at in range(tensor.start, tensor.end, size):
            yield file.read(min(size, tensor.end - at))


def read_header(path: Path) -> dict[str, StoredTensor]:
    if not path.is_file():
        if path.name != "model.safetensors":
            raise InputError(f"{path} is missing. {INDEX} lists it. Download or copy it again.")
        raise InputError(f"{path} is missing. Tandem reads weights from safetensors. {SAVE_AGAIN}")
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
