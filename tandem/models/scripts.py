"""The MODEL_ARGS files of `scripts/models/`. They name models; `config.json` stays the truth about them."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from tandem.errors import InputError, did_you_mean
from tandem.models.architecture import Architecture
from tandem.paths import shipped

ALIASES = {"qwen": "qwen2.5-0.5B", "smollm2": "smollm2-135M"}

NO_BEARING = {"--make-vocab-size-divisible-by", "--max-position-embeddings", "--no-rope-fusion"}
"""Flags that don't change which function the model computes."""


@dataclass(frozen=True)
class ModelScript:
    name: str
    hub_id: str
    arguments: tuple[str, ...]


def all_scripts() -> list[ModelScript]:
    scripts = []
    for path in sorted(shipped("scripts/models").glob("*.sh")):
        text = path.read_text()
        hub_id, array = (
            re.search(r"^HF_MODEL=(\S+)", text, re.M),
            re.search(r"^MODEL_ARGS=\((.*?)\)", text, re.M | re.S),
        )
        if not hub_id or not array:
            raise InputError(f"{path} should set HF_MODEL=OWNER/NAME and MODEL_ARGS=(...).")
        scripts.append(ModelScript(path.stem, hub_id[1], tuple(shlex.split(array[1], comments=True))))
    return scripts


def find_script(name: str) -> ModelScript | None:
    wanted = ALIASES.get(name.lower(), name).lower()
    return next((script for script in all_scripts() if script.name.lower() == wanted), None)


def megatron_flags(model: Architecture) -> dict[str, str | float | bool]:
    """What each flag has to say about this model. A switch is True or False."""
    return {
        "--num-layers": model.num_layers,
        "--hidden-size": model.hidden_size,
        "--ffn-hidden-size": model.ffn_size,
        "--num-attention-heads": model.num_heads,
        "--num-query-groups": model.num_kv_heads,
        "--kv-channels": model.head_size,
        "--vocab-size": model.vocab_size,
        "--norm-epsilon": model.norm_epsilon,
        "--normalization": "RMSNorm",
        "--position-embedding-type": "rope",
        "--rotary-base": model.rope_base,
        "--rotary-percent": 1,
        "--rotary-scaling-factor": model.rope_scale or 1,
        "--use-rope-scaling": model.rope_scale is not None,
        "--use-rotary-position-embeddings": True,
        "--group-query-attention": True,
        "--swiglu": True,
        "--disable-bias-linear": True,
        "--add-qkv-bias": model.qkv_bias,
        "--qk-layernorm": False,
        "--untie-embeddings-and-output-weights": not model.tied_embeddings,
    }


def check_model_args(arguments: Sequence[str], model: Architecture, source: str) -> None:
    """Refuses flags that contradict the model's config."""
    truth = megatron_flags(model)
    given = _pair(arguments, source)
    if "--num-layers" in given:  # In a whole description, a switch that is left out says something too.
        given = dict.fromkeys(("--add-qkv-bias", "--untie-embeddings-and-output-weights", "--use-rope-scaling")) | given
    for flag, value in given.items():
        if flag in NO_BEARING:
            continue
        if flag not in truth:
            raise InputError(f"{source}: {flag} is not a flag of a supported model.{did_you_mean(flag, truth)}")
        if not _agrees(value, truth[flag]):
            said = f"leaves out {flag}" if value is None else f"has {flag} {value}".strip()
            raise InputError(f"{source} {said}, but by the model's config.json that is {truth[flag]}.")


def _pair(arguments: Sequence[str], source: str) -> dict[str, str | None]:
    given: dict[str, str | None] = {}
    flag = None
    for word in arguments:
        if word.startswith("--"):
            flag, _, given[word.partition("=")[0]] = word.partition("=")
        elif flag and not given[flag]:
            given[flag] = word
        else:
            raise InputError(f"{source}: unexpected word {word!r}.")
    return given


def _agrees(value: str | None, truth: str | float | bool) -> bool:
    if isinstance(truth, bool):
        return value == ("" if truth else None)
    try:
        return float(value or "") == truth
    except ValueError:
        return value == truth
