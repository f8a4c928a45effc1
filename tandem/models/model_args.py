"""Checks MODEL_ARGS, Megatron's flags for a model's shape, against the model's `config.json`."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from tandem.models.architecture import Architecture
from tandem.models.config import MAX_LAYERS
from tandem.models.families import FAMILIES
from tandem.system.errors import InputError, did_you_mean

FlagValue = str | float | bool | list[int] | None

IGNORED_FLAGS = {
    *("--make-vocab-size-divisible-by", "--max-position-embeddings", "--no-rope-fusion", "--moe-router-dtype"),
    *("--moe-grouped-gemm", "--moe-permute-fusion", "--moe-token-dispatcher-type", "--moe-token-drop-policy"),
    *("--moe-router-load-balancing-type", "--moe-router-bias-update-rate", "--moe-aux-loss-coeff"),
}
"""Flags that don't change which function the model computes."""

DEFAULTS = {
    **dict.fromkeys(("--add-qkv-bias", "--untie-embeddings-and-output-weights", "--use-rope-scaling")),
    **dict.fromkeys(("--qk-layernorm", "--multi-latent-attention", "--q-lora-rank", "--num-experts")),
    "--position-embedding-type": "rope",
}
"""The value that a flag has when it is left out of a complete MODEL_ARGS, which is one with `--num-layers`."""

CONFIG_FIELDS = {
    "--num-layers": "num_hidden_layers",
    "--hidden-size": "hidden_size",
    "--ffn-hidden-size": "intermediate_size",
    "--num-attention-heads": "num_attention_heads",
    "--num-query-groups": "num_key_value_heads",
    "--kv-channels": "head_dim",
    "--vocab-size": "vocab_size",
    "--max-position-embeddings": "max_position_embeddings",
    "--norm-epsilon": "rms_norm_eps",
    "--rotary-base": "rope_theta",
    "--moe-ffn-hidden-size": "moe_intermediate_size",
    "--moe-router-topk": "num_experts_per_tok",
    "--moe-router-topk-scaling-factor": "routed_scaling_factor",
    "--moe-router-num-groups": "n_group",
    "--moe-router-group-topk": "topk_group",
    "--q-lora-rank": "q_lora_rank",
    "--kv-lora-rank": "kv_lora_rank",
    "--qk-head-dim": "qk_nope_head_dim",
    "--qk-pos-emb-head-dim": "qk_rope_head_dim",
    "--v-head-dim": "v_head_dim",
    "--rotary-percent": "partial_rotary_factor",
    "--linear-num-key-heads": "linear_num_key_heads",
    "--linear-num-value-heads": "linear_num_value_heads",
    "--linear-key-head-dim": "linear_key_head_dim",
    "--linear-value-head-dim": "linear_value_head_dim",
    "--linear-conv-kernel-dim": "linear_conv_kernel_dim",
    "--activation-func-clamp-value": "swiglu_limit",
}
CONSTANT_FLAGS: dict[str, FlagValue] = {
    **dict.fromkeys(("--use-rotary-position-embeddings", "--group-query-attention"), True),
    **{"--swiglu": True, "--disable-bias-linear": True, "--normalization": "RMSNorm", "--rotary-percent": 1},
}
"""Flags that have the same value for every model, unless a kind of layer gives another."""
MODEL_FLAGS = {
    *(IGNORED_FLAGS | DEFAULTS.keys() | CONFIG_FIELDS.keys() | CONSTANT_FLAGS.keys()),
    *("--mscale", "--mscale-all-dim", "--rotary-scaling-factor", "--rope-scaling-factor"),
    *("--moe-layer-freq", "--moe-shared-expert-intermediate-size", "--moe-router-score-function"),
    *("--moe-router-pre-softmax", "--moe-router-enable-expert-bias", "--moe-shared-expert-gate"),
    *("--apply-layernorm-1p", "--post-self-attn-layernorm", "--post-mlp-layernorm", "--rotary-interleaved"),
    *("--attention-output-gate", "--softmax-type"),
}
FAMILY_BY_FLAG = {
    "--multi-latent-attention": "deepseek_v3",
    "--num-experts": "qwen3_moe",
    "--qk-layernorm": "qwen3",
    "--add-qkv-bias": "qwen2",
}


def check_model_args(arguments: Sequence[str], model: Architecture, source: str) -> None:
    """Refuses flags that contradict the model's config."""
    if model.is_generic and arguments:
        raise InputError(f"{source} describes Megatron's layers, which this model can't use: {model.generic_because}.")
    expected, given = _expected_flags(model), _parse(arguments, source)
    complete = "--num-layers" in given
    for flag, value in (DEFAULTS | given if complete else given).items():
        if flag in IGNORED_FLAGS:
            continue
        if flag not in expected:
            raise InputError(f"{source}: {flag} is not a flag of this model.{did_you_mean(flag, expected)}")
        if not _agrees(value, expected[flag]):
            said = f"has {flag} {value}".strip() if flag in given else f"leaves out {flag}"
            raise InputError(f"{source} {said}, but by the model's config.json that is {expected[flag] or 'absent'}.")


def config_of(arguments: Sequence[str], more: Mapping[str, Any], source: str) -> dict[str, Any]:
    """Builds the `config.json` that a model script stands for, when the real one is not needed or not at hand.

    `more` has the fields for which Megatron has no flag. In a vision model, the flags are those of its `text_config`.
    """
    given = _parse(arguments, source)
    numbers = {flag: _number(value) for flag, value in given.items()}
    model_type = more.get("model_type") or next((x for flag, x in FAMILY_BY_FLAG.items() if flag in given), "llama")
    family = FAMILIES[model_type]
    config: dict[str, Any] = {field: numbers[flag] for flag, field in CONFIG_FIELDS.items() if flag in given}
    config |= {name: float(config[name]) for name in ("routed_scaling_factor", "swiglu_limit") if name in config}
    if "--multi-latent-attention" in given:  # There, transformers takes head_dim for the size of the rotated part.
        config.pop("head_dim", None)
    config["tie_word_embeddings"] = "--untie-embeddings-and-output-weights" not in given
    factor = float(numbers.get("--rotary-scaling-factor") or 1)
    if "--use-rope-scaling" in given:
        llama3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
        config["rope_scaling"] = {"rope_type": "llama3", "factor": factor, **llama3}
    elif factor > 1:
        yarn = {"mscale": 1.0, "mscale_all_dim": 1.0, "original_max_position_embeddings": 4096}
        config["rope_scaling"] = {"rope_type": "yarn", "factor": factor, **yarn}
    numbers["--moe-layer-freq"] = _pattern(given.get("--moe-layer-freq") or "", config["num_hidden_layers"])
    config |= family.script_config(numbers)
    if not family.wrapper or model_type in family.model_types:
        return {"model_type": model_type, "architectures": [family.class_name], **config, **more}
    outer = {"architectures": [family.wrapper.class_name], "tie_word_embeddings": config["tie_word_embeddings"]}
    return {
        **outer,
        **more,
        "text_config": {"model_type": family.model_types[0], **config, **more.get("text_config", {})},
    }


def _expected_flags(model: Architecture) -> dict[str, FlagValue]:
    """The value that each flag must have. A switch is True or False, and None means that the flag must be absent."""
    rope = model.rope
    expected: dict[str, FlagValue] = {
        **DEFAULTS | CONSTANT_FLAGS,
        "--num-layers": model.num_layers,
        "--hidden-size": model.hidden_size,
        "--ffn-hidden-size": model.ffn_size,
        "--num-attention-heads": model.num_heads,
        "--num-query-groups": model.num_kv_heads,
        "--kv-channels": model.value_size,
        "--vocab-size": model.vocab_size,
        "--norm-epsilon": model.norm_epsilon,
        "--position-embedding-type": rope.kind if rope.kind in ("yarn", "linear") else "rope",
        "--rotary-base": rope.base,
        "--rotary-scaling-factor": rope.factor,
        "--rope-scaling-factor": rope.factor,
        "--use-rope-scaling": rope.kind == "llama3",
        "--untie-embeddings-and-output-weights": not model.tied_embeddings,
        "--apply-layernorm-1p": model.norms.zero_centered,
        "--post-self-attn-layernorm": bool(model.norms.after_attention),
        "--post-mlp-layernorm": bool(model.norms.after_mlp),
    }
    for kind in model.kinds:
        expected |= kind.model_args(model)
    return expected | ({"--moe-layer-freq": model.moe_layer_freq} if model.experts else {})


def _parse(arguments: Sequence[str], source: str) -> dict[str, str | None]:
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


def _agrees(value: str | None, expected: FlagValue) -> bool:
    if isinstance(expected, bool) or expected is None:
        return value == ("" if expected else None)
    if isinstance(expected, list):
        return _pattern(value or "", len(expected)) == expected
    return expected in (value, _number(value))


def _number(text: str | None) -> Any:
    try:
        return int(text) if text and text.isdecimal() else float(text or "")
    except ValueError:
        return None


def _pattern(text: str, num_layers: int) -> list[int]:
    """Parses `--moe-layer-freq`: `N` for every Nth layer, or a sum of lists such as `[0]*3+[1]*58`."""
    if re.fullmatch(r"[1-9][0-9]{0,3}", text):
        return [int(layer % int(text) == 0) for layer in range(num_layers)]
    pattern: list[int] = []
    for term in re.sub(r"\s|^\(|\)$", "", text).split("+"):
        if not (match := re.fullmatch(r"\[([01](?:,[01])*)\](?:\*([0-9]{1,4}))?", term)) or len(pattern) > MAX_LAYERS:
            return []
        pattern += [int(digit) for digit in match[1].split(",")] * int(match[2] or 1)
    return pattern
