"""A Hugging Face model's tensors, known from its config and its safetensors headers alone."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from tandem.errors import InputError
from tandem.models.architecture import Architecture, read_json

Shape = tuple[int, ...]

INDEX = "model.safetensors.index.json"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
COMPANION_FILES = ("generation_config.json", "tokenizer*", "*_tokens*.json", "vocab.json", "merges.txt", "*.jinja")
"""What belongs to a model beside its config and weights."""
DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    dtype: str
    shape: Shape
    start: int
    end: int


def tensor_shapes(model: Architecture) -> dict[str, Shape]:
    """Every tensor that this model has, by its Hugging Face name."""
    hidden, ffn = model.hidden_size, model.ffn_size
    widths = {"q": model.num_heads * model.head_size} | dict.fromkeys("kv", model.num_kv_heads * model.head_size)
    layer: dict[str, Shape] = {
        "input_layernorm.weight": (hidden,),
        **{f"self_attn.{part}_proj.weight": (width, hidden) for part, width in widths.items()},
        **{f"self_attn.{part}_proj.bias": (width,) for part, width in widths.items() if model.qkv_bias},
        "self_attn.o_proj.weight": (hidden, widths["q"]),
        "post_attention_layernorm.weight": (hidden,),
        "mlp.gate_proj.weight": (ffn, hidden),
        "mlp.up_proj.weight": (ffn, hidden),
        "mlp.down_proj.weight": (hidden, ffn),
    }
    return {
        EMBEDDING: (model.vocab_size, hidden),
        **{f"model.layers.{index}.{name}": shape for index in range(model.num_layers) for name, shape in layer.items()},
        "model.norm.weight": (hidden,),
        **({} if model.tied_embeddings else {HEAD: (model.vocab_size, hidden)}),
    }


def weight_files(folder: Path) -> list[Path]:
    """The files that should be there."""
    if (folder / INDEX).exists() and not (folder / "model.safetensors").exists():
        return [folder / name for name in sorted(set(read_json(folder / INDEX).get("weight_map", {}).values()))]
    return [folder / "model.safetensors"]


def stored_tensors(folder: Path) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for path in weight_files(folder):
        if not path.is_file():
            raise InputError(f"{path} is missing. Tandem reads weights from safetensors files.")
        size = path.stat().st_size
        try:
            with path.open("rb") as file:
                data_start = 8 + int.from_bytes(file.read(8), "little")
                header = json.loads(file.read(min(data_start - 8, 100_000_000)))
        except ValueError:
            raise InputError(f"{path} is not a whole safetensors file. Download or copy it again.") from None
        header.pop("__metadata__", None)
        for name, entry in header.items():
            start, end = (data_start + offset for offset in entry["data_offsets"])
            if end > size:
                raise InputError(f"{path} is cut short, at {size} bytes. Download or copy it again.")
            tensors[name] = StoredTensor(path, entry["dtype"], tuple(entry["shape"]), start, end)
    return tensors


def check_weights(folder: Path, model: Architecture) -> dict[str, StoredTensor]:
    """The stored tensors, provided that they are exactly the ones that the config calls for."""
    stored, expected = stored_tensors(folder), tensor_shapes(model)
    for name, shape in expected.items():
        if name not in stored:
            raise InputError(f"{folder} lacks the tensor {name}, which its config.json calls for.")
        if stored[name].shape != shape:
            raise InputError(f"{folder}: {name} has shape {stored[name].shape}, but by config.json it is {shape}.")
        if stored[name].dtype not in DTYPES:
            raise InputError(f"{folder}: {name} is {stored[name].dtype}. Train from bf16, fp16 or fp32 weights.")
    for name in stored.keys() - expected.keys():
        tied_copy = name == HEAD and _first_bytes(stored[HEAD]) == _first_bytes(stored[EMBEDDING])
        if not tied_copy and not name.endswith("rotary_emb.inv_freq"):
            raise InputError(f"{folder} holds the tensor {name}, for which its config.json has no place.")
    return stored


def fingerprint(folder: Path) -> str:
    """Tells models apart, wherever they lie, from a sample of every tensor."""
    digest = hashlib.sha256(json.dumps(read_json(folder / "config.json"), sort_keys=True).encode())
    for name, tensor in sorted(stored_tensors(folder).items()):
        digest.update(name.encode() + _first_bytes(tensor))
    return digest.hexdigest()[:16]


def _first_bytes(tensor: StoredTensor) -> bytes:
    with tensor.file.open("rb") as file:
        file.seek(tensor.start)
        return file.read(min(4096, tensor.end - tensor.start))
