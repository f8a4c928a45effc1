"""Reads a model's `config.json`, which is the truth about it, and applies a run's overrides."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from tandem.models import rope
from tandem.models.architecture import Architecture
from tandem.models.families import FAMILIES
from tandem.models.fields import Fields, NoFamily
from tandem.models.generic.architecture import generic_architecture
from tandem.system.errors import InputError, did_you_mean
from tandem.system.text import read_json

ROPE_SECTIONS = ("rope_scaling", "rope_parameters")
REQUIRED = {"hidden_act": "silu", "mlp_bias": False, "use_sliding_window": False}
GENERIC = "use_transformers"
"""With this field of Tandem's own, a model trains through transformers' module even if it has a family."""
IMAGE_OPTIONS = "image_options"
MXFP4 = "gpt_oss"
"""The one `model_type` whose MXFP4 files can be read."""
MAX_LAYERS = MAX_EXPERTS = 4096
FP8_ADVICE = "Cast it first: python tools/fp8_cast_bf16.py --input-fp8-hf-path FOLDER --output-bf16-hf-path OUTPUT"
SAVE_AGAIN = "If transformers reads the model, `python tools/save_again.py MODEL OUTPUT` writes it in the usual form."


def read_architecture(folder: Path) -> Architecture:
    return architecture_of(read_json(folder / "config.json"), str(folder / "config.json"))


def architecture_of(config: Mapping[str, Any], source: str) -> Architecture:
    try:
        model = family_architecture(config, source)
    except NoFamily as reason:
        theirs = {name: value for name, value in config.items() if name not in (GENERIC, IMAGE_OPTIONS)}
        model = generic_architecture(theirs, source, str(reason))
    if (options := Fields(config, source).section(IMAGE_OPTIONS, {}).values) and model.image_token is None:
        raise InputError(f"{source}: there are {IMAGE_OPTIONS}, but {no_images(model)}.")
    return replace(model, image_options=options)


def no_images(model: Architecture) -> str:
    """Says why the model takes no images, as a clause."""
    if model.class_name.endswith("ForConditionalGeneration") and not model.is_generic:
        return f"{model.family} takes images only with --override.{GENERIC} true"
    return f"{model.class_name} takes no images"


def family_architecture(config: Mapping[str, Any], source: str) -> Architecture:
    """Raises NoFamily if no file in `families/` describes the model."""
    outer = Fields(config, source)
    return _read(outer, _language_model(outer))


def is_mxfp4(config: Mapping[str, Any]) -> bool:
    return isinstance(how := config.get("quantization_config"), dict) and how.get("quant_method") == "mxfp4"


def with_overrides(config: Mapping[str, Any], overrides: Mapping[str, Any], source: str) -> dict[str, Any]:
    """Applies `--override.*`. In a vision model, that changes the language model."""
    outer: dict[str, Any] = {}
    for name in (ours := [each for each in overrides if each.partition(".")[0] in (GENERIC, IMAGE_OPTIONS)]):
        *sections, last = name.split(".")
        reduce(lambda within, each: within.setdefault(each, {}), sections, outer)[last] = overrides[name]
    if not (overrides := {name: value for name, value in overrides.items() if name not in ours}):
        return {**config, **outer}
    known, whole = set[str](), Fields(config, source)
    with suppress(NoFamily):
        _read(whole, text := _language_model(whole))
        known = text.asked
    if not isinstance(inner := config.get("text_config"), dict):
        return _overridden(config, overrides, known) | outer
    outer |= {name: value for name, value in overrides.items() if name == "tie_word_embeddings"}
    return {**config, **outer, "text_config": _overridden(inner, overrides, known | outer.keys())}


def _overridden(config: Mapping[str, Any], overrides: Mapping[str, Any], known: set[str]) -> dict[str, Any]:
    changed, rotary, rope_changes = dict(config), rope.rope_settings(config), dict[str, Any]()
    for name, value in overrides.items():
        section, _, inner = name.partition(".")
        if section in ROPE_SECTIONS and not inner and value is None:
            rotary = {name: each for name, each in rotary.items() if name not in rope.FIELDS[2:]}
            rope_changes["rope_type"] = "default"
        elif section in ROPE_SECTIONS and (inner or isinstance(value, dict)):
            rope_changes |= {inner: value} if inner else value
        elif name == "rope_theta":
            rope_changes[name] = value
        elif name not in ROPE_SECTIONS and (name in config or name in known):
            changed[name] = value
        else:
            names = [*config, *known, GENERIC, "rope_theta", *(f"rope_scaling.{each}" for each in rope.FIELDS)]
            raise InputError(f"override.{name} is not a field of this model's config.{did_you_mean(name, names)}")
    if isinstance(depth := overrides.get("num_hidden_layers"), int):
        for name in filter(config.get, ("layer_types", "mlp_layer_types")):  # transformers checks their length.
            changed[name] = overrides.get(name) or list(islice(cycle(config[name]), min(max(0, depth), MAX_LAYERS)))
    return _with_rope(changed, rotary, rope_changes) if rope_changes else changed


def _with_rope(config: dict[str, Any], rotary: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Writes RoPE's settings in the older form, which all versions of transformers read, if that can hold them."""
    changes = {"rope_type" if name == "type" else name: value for name, value in changes.items()}
    for name in changes.keys() - {*rope.FIELDS}:
        raise InputError(f"override: RoPE has no setting {name}.{did_you_mean(name, rope.FIELDS)}")
    rotary |= changes
    if rotary["rope_type"] == "default" and (unused := changes.keys() - {"rope_type", "rope_theta"}):
        raise InputError(f"override: RoPE's {min(unused)} has no effect without --override.rope_scaling.type yarn.")
    others = {name: value for name, value in config.items() if name not in (*ROPE_SECTIONS, "rope_theta")}
    if by_type := rope.by_layer_type(config):
        return others | {"rope_parameters": by_type | {rope.FULL: rotary}}
    if "rope_parameters" in config and rotary.keys() - {*rope.FIELDS}:
        return others | {"rope_parameters": rotary}
    base = {"rope_theta": rotary.pop("rope_theta")} if "rope_theta" in rotary else {}
    return others | base | {"rope_scaling": None if rotary["rope_type"] == "default" else rotary}


def _language_model(outer: Fields) -> Fields:
    """Returns the fields of the language model, with its family's defaults."""
    if (how := outer.get("quantization_config")) and not (is_mxfp4(outer.values) and outer.get("model_type") == MXFP4):
        if isinstance(how, dict) and how.get("quant_method") == "fp8":
            raise outer.error(f"the model is quantized to FP8, which can't be trained. {FP8_ADVICE}")
        raise outer.error("the model is quantized. Train from its bf16 or fp32 weights")
    if not isinstance(model_type := outer.get("model_type"), str):
        raise outer.error(f"model_type should be the name of an architecture, but is {model_type!r}")
    if outer.switch(GENERIC):
        raise NoFamily(f"its config has {GENERIC}")
    if not (family := FAMILIES.get(model_type)):
        raise NoFamily(f"Tandem has no family for {model_type}")
    if model_type in family.model_types:
        return Fields({**family.defaults, **outer.values}, outer.source)
    return outer.section("text_config", family.defaults)


def _read(outer: Fields, config: Fields) -> Architecture:
    family, classes = FAMILIES[model_type := outer.get("model_type")], outer.get("architectures")
    wrapper = None if model_type in family.model_types else family.wrapper
    if classes and classes != [wanted := (wrapper or family).class_name]:
        raise config.error(f"architectures is {classes}, but Tandem trains {wanted}. {SAVE_AGAIN[:-1]}")
    for name, value in {**REQUIRED, **family.required}.items():
        config.require(name, value)
    if (num_layers := config.size("num_hidden_layers")) > MAX_LAYERS:
        raise config.error(f"num_hidden_layers is over the limit of {MAX_LAYERS}")

    hidden_size, num_heads = config.size("hidden_size"), config.size("num_attention_heads")
    context_length = config.size("max_position_embeddings")
    rotary = Fields(rope.rope_settings(config.values), config.source)
    if "partial_rotary_factor" not in family.defaults:
        rotary.require("partial_rotary_factor", 1)
    sizes: dict[str, Any] = {
        "family": model_type,
        "class_name": (wrapper or family).class_name,
        "hidden_size": hidden_size,
        "ffn_size": config.size("intermediate_size"),
        "num_heads": num_heads,
        "num_kv_heads": config.size("num_key_value_heads", num_heads),
        "head_size": config.size("head_dim", hidden_size // num_heads),
        "vocab_size": config.size("vocab_size"),
        "context_length": context_length,
        "norm_epsilon": config.number("rms_norm_eps", 1e-6),
        "rope": rope.read_rope(rotary, context_length),
        "tied_embeddings": outer.switch("tie_word_embeddings", config.switch("tie_word_embeddings")),
    }
    sizes |= family.sizes(config) | (wrapper.sizes(outer) if wrapper else {})
    rope_size = int(sizes["head_size"] * rotary.number("partial_rotary_factor", 1))
    sizes = {"value_size": sizes["head_size"], "rope_size": rope_size} | sizes
    model = Architecture(layers=tuple(family.layer(config, number) for number in range(num_layers)), **sizes)
    if problem := _contradiction(model):
        raise config.error(problem)
    return model


def _contradiction(model: Architecture) -> str | None:
    if model.num_heads % model.num_kv_heads:
        return f"{model.num_heads} heads can't share {model.num_kv_heads} key-value heads"
    if model.rope_size % 2 or not 0 < model.rope_size <= model.head_size:
        return f"RoPE can't rotate {model.rope_size} of a head's {model.head_size} numbers"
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
