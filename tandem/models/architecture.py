"""A model's shape, read from its `config.json`."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tandem.errors import InputError
from tandem.text import read_text

FAMILIES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM"}

LLAMA3_ROPE = {"low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}
"""Every Llama 3 has these, and Megatron has them built in."""


@dataclass(frozen=True)
class Architecture:
    family: str
    num_layers: int
    hidden_size: int
    ffn_size: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    vocab_size: int
    context_length: int
    norm_epsilon: float
    rope_base: float
    rope_scale: float | None
    """The factor of Llama 3's RoPE scaling."""
    qkv_bias: bool
    tied_embeddings: bool


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not JSON: {error.msg}.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} should hold a JSON object.")
    return content


def read_architecture(folder: Path) -> Architecture:
    path = folder / "config.json"
    config = read_json(path)

    def number(name: str, default: float | None = None, within: dict[str, Any] = config) -> Any:
        value = default if within.get(name) is None else within[name]
        if not isinstance(value, int | float) or value <= 0:
            raise InputError(f"{path}: {name} should be a positive number, but is {value!r}.")
        return value

    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope_type = rope.get("rope_type") or rope.get("type") or "default"
    if problem := _unsupported(config, rope, rope_type):
        raise InputError(f"{path}: {problem}.")
    family, num_heads = config["model_type"], number("num_attention_heads")
    return Architecture(
        family=family,
        num_layers=number("num_hidden_layers"),
        hidden_size=number("hidden_size"),
        ffn_size=number("intermediate_size"),
        num_heads=num_heads,
        num_kv_heads=number("num_key_value_heads", num_heads),
        head_size=number("head_dim", number("hidden_size") // num_heads),
        vocab_size=number("vocab_size"),
        context_length=number("max_position_embeddings"),
        norm_epsilon=number("rms_norm_eps", 1e-6),
        rope_base=number("rope_theta", number("rope_theta", 10000), within=rope),
        rope_scale=number("factor", within=rope) if rope_type == "llama3" else None,
        qkv_bias=family == "qwen2",
        tied_embeddings=bool(config.get("tie_word_embeddings")),
    )


def _unsupported(config: dict[str, Any], rope: dict[str, Any], rope_type: str) -> str | None:
    """Whatever would make the trainer compute another function than the servers."""
    family = config.get("model_type")
    if family not in FAMILIES:
        return f"model_type {family!r} is not supported. Tandem trains {' and '.join(FAMILIES)}"
    if FAMILIES[family] not in (config.get("architectures") or [FAMILIES[family]]):
        return f"architectures is {config['architectures']}, but Tandem trains {FAMILIES[family]}"
    if config.get("quantization_config"):
        return "the model is quantized. Train from its bf16 or fp32 weights"
    if config.get("hidden_act", "silu") != "silu":
        return f"hidden_act {config['hidden_act']!r} is not supported, only silu"
    for option in ("mlp_bias", "use_sliding_window", *(["attention_bias"] if family == "llama" else [])):
        if config.get(option):
            return f"{option} is not supported"
    if rope_type not in ("default", "llama3"):
        return f"RoPE scaling {rope_type!r} is not supported, only llama3"
    if rope_type == "llama3" and any(rope.get(name) != value for name, value in LLAMA3_ROPE.items()):
        return f"llama3 RoPE scaling is supported only with {LLAMA3_ROPE}"
    return None
