"""Reads a model's `config.json`, which is the truth about it, and applies a run's overrides."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tandem.models import rope
from tandem.models.architecture import Architecture
from tandem.models.families import FAMILIES
from tandem.models.fields import Fields
from tandem.system.errors import InputError, did_you_mean
from tandem.system.text import read_json

ROPE_SECTIONS = ("rope_scaling", "rope_parameters")
REQUIRED = {"hidden_act": "silu", "mlp_bias": False, "use_sliding_window": False}
MAX_LAYERS = MAX_EXPERTS = 4096
FP8_ADVICE = "Cast it first: python tools/fp8_cast_bf16.py --input-fp8-hf-path FOLDER --output-bf16-hf-path OUTPUT"
SAVE_AGAIN = "If transformers reads the model, `python tools/save_again.py MODEL OUTPUT` writes it in the usual form."


def read_architecture(folder: Path) -> Architecture:
    return architecture_of(read_json(folder / "config.json"), str(folder / "config.json"))


def architecture_of(config: Mapping[str, Any], source: str) -> Architecture:
    return _read(Fields(config, source), Fields(rope.rope_settings(config), source))


def with_overrides(config: Mapping[str, Any], overrides: Mapping[str, Any], source: str) -> dict[str, Any]:
    """Applies `--override.*`. It accepts either name of RoPE's section, and writes the one that all versions read."""
    if not overrides:
        return dict(config)
    changed, rope_changes = dict(config), dict[str, Any]()
    fields, rotary = Fields(config, source), rope.rope_settings(config)
    _read(fields, Fields(rotary, source))
    for name, value in overrides.items():
        section, _, inner = name.partition(".")
        if section in ROPE_SECTIONS and not inner and value is None:
            rotary = rope.rope_settings({"rope_theta": rotary.get("rope_theta")})
        elif section in ROPE_SECTIONS and (inner or isinstance(value, dict)):
            rope_changes |= {inner: value} if inner else value
        elif name == "rope_theta":
            rope_changes[name] = value
        elif name not in ROPE_SECTIONS and (name in config or name in fields.asked):
            changed[name] = value
        else:
            known = [*config, *fields.asked, "rope_theta", *(f"rope_scaling.{each}" for each in rope.FIELDS)]
            raise InputError(f"override.{name} is not a field of this model's config.{did_you_mean(name, known)}")

    rope_changes = {"rope_type" if name == "type" else name: value for name, value in rope_changes.items()}
    for name in rope_changes.keys() - {*rope.FIELDS}:
        raise InputError(f"override: RoPE has no setting {name}.{did_you_mean(name, rope.FIELDS)}")
    rotary |= rope_changes
    if rotary["rope_type"] == "default" and (unused := rope_changes.keys() - {"rope_type", "rope_theta"}):
        raise InputError(f"override: RoPE's {min(unused)} has no effect without --override.rope_scaling.type yarn.")
    changed.pop("rope_parameters", None)
    changed["rope_theta"] = rotary.pop("rope_theta", 10000)
    changed["rope_scaling"] = None if rotary["rope_type"] == "default" else rotary
    if "num_hidden_layers" in overrides:  # transformers checks this list's length against the depth.
        changed.pop("layer_types", None)
    return changed


def _read(config: Fields, rotary: Fields) -> Architecture:
    model_type, classes = config.get("model_type"), config.get("architectures")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise config.error(f"model_type {model_type!r} is not supported. Tandem trains {', '.join(FAMILIES)}")
    family = FAMILIES[model_type]
    if classes and classes != [family.class_name]:
        raise config.error(f"architectures is {classes}, but Tandem trains {family.class_name}. {SAVE_AGAIN[:-1]}")
    if quantization := config.get("quantization_config"):
        if isinstance(quantization, dict) and quantization.get("quant_method") == "fp8":
            raise config.error(f"the model is quantized to FP8, which can't be trained. {FP8_ADVICE}")
        raise config.error("the model is quantized. Train from its bf16 or fp32 weights")
    for name, value in {**REQUIRED, **family.required}.items():
        config.require(name, value)
    if (num_layers := config.size("num_hidden_layers")) > MAX_LAYERS:
        raise config.error(f"num_hidden_layers is over the limit of {MAX_LAYERS}")

    hidden_size, num_heads = config.size("hidden_size"), config.size("num_attention_heads")
    context_length = config.size("max_position_embeddings")
    sizes: dict[str, Any] = {
        "hidden_size": hidden_size,
        "ffn_size": config.size("intermediate_size"),
        "num_heads": num_heads,
        "num_kv_heads": config.size("num_key_value_heads", num_heads),
        "head_size": config.size("head_dim", hidden_size // num_heads),
        "vocab_size": config.size("vocab_size"),
        "context_length": context_length,
        "norm_epsilon": config.number("rms_norm_eps", 1e-6),
        "rope": rope.read_rope(rotary, context_length),
        "tied_embeddings": config.switch("tie_word_embeddings"),
    } | family.sizes(config)
    sizes = dict.fromkeys(("value_size", "rope_size"), sizes["head_size"]) | sizes
    model = Architecture(family=model_type, layers=tuple(family.layer(config, n) for n in range(num_layers)), **sizes)
    if problem := _contradiction(model):
        raise config.error(problem)
    return model


def _contradiction(model: Architecture) -> str | None:
    if model.num_heads % model.num_kv_heads:
        return f"{model.num_heads} heads can't share {model.num_kv_heads} key-value heads"
    if not (experts := model.experts):
        return None
    if experts.number > MAX_EXPERTS:
        return f"{experts.number} experts are over the limit of {MAX_EXPERTS}"
    in_group, rest = divmod(experts.number, experts.num_groups)
    too_few = in_group < 2 and experts.groups_per_token < experts.num_groups
    if rest or too_few or experts.per_token > in_group * min(experts.groups_per_token, experts.num_groups):
        return (
            f"a token can't choose {experts.per_token} of {experts.number} experts from {experts.groups_per_token} of "
            f"{experts.num_groups} equal groups"
        )
    return None
