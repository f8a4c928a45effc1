"""How SGLang holds a model: its tensors' names, many of which it fuses, and how it reads the config."""

import re
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

from tandem.models.architecture import Architecture
from tandem.models.layers.attention import GroupedQueryAttention
from tandem.models.rope import by_layer_type, rope_settings
from tandem.models.table import rules_by_part


@cache
def served_tensors(model: Architecture) -> dict[str, list[str]]:
    """Maps each of SGLang's names to the Hugging Face tensors that it is fused from, in order."""
    fused: dict[str, list[str]] = {}
    fusions = [attention.sglang_fusions() | mlp.sglang_fusions() for attention, mlp in model.layers]
    for name, rule in rules_by_part(model).items():
        served = name
        for pattern, replacement in () if rule.layer is None else fusions[rule.layer].items():
            served = re.sub(pattern, replacement, served)
        fused.setdefault(served, []).append(name)
    return fused


def needs_previous_tensor(name: str) -> bool:
    """Whether this tensor must be in the same request as the one before it. Otherwise SGLang silently drops both."""
    return name.endswith("kv_a_proj_with_mqa.weight")


def spot_checked(model: Architecture) -> list[str]:
    """The tensors whose checksums are compared after a sync: all but the middle layers', so that depth costs nothing.

    Experts and their router are left out, since their layout and dtype depend on the kernel that SGLang picks.
    """
    ends = {"0", str(model.num_layers - 1)}
    outer = (name for name in served_tensors(model) if ends.issuperset(re.findall(r"\.(\d+)\.", name)[:1]))
    return [name for name in outer if "experts." not in name and ".gate." not in name]


def name_mismatch(model: Architecture, held: Iterable[str]) -> str | None:
    """Says how a server's tensor names differ from the model's, as the end of a sentence about the server."""

    def weights(names: Iterable[str]) -> set[str]:  # SGLang may hold a shared expert among the others.
        return {name for name in names if re.search(r"\.(w\d+_)?weight$|\.bias$", name) and "shared_exp" not in name}

    if not model.has_known_names:
        return None
    ours, theirs = weights(served_tensors(model)), weights(name for name in held if not name.startswith("draft"))
    if missing := sorted(ours - theirs):
        return f"has no tensor {missing[0]}, and would drop ours in silence"
    if extra := sorted(theirs - ours):
        return f"has the tensor {extra[0]}, which this model lacks"
    return None


def config_overrides(model: Architecture, config: Mapping[str, Any]) -> dict[str, Any]:
    """The fields with which SGLang builds the model that transformers does, however the config was saved."""
    text, correction = config.get("text_config", config), model.rope.sglang_correction
    fields: dict[str, Any] = {}
    if model.is_generic or model.family.startswith("gemma"):
        return fields
    if correction or by_layer_type(text):  # Only for Gemma does it read RoPE by the type of layer.
        fields["rope_scaling"] = rope_settings(text) | {"rope_theta": model.rope.base} | correction
    if model.is_recurrent:  # It ignores `layer_types`, which is all that transformers saves.
        is_full = [isinstance(each.attention, GroupedQueryAttention) for each in model.layers]
        fields["full_attention_interval"] = [*is_full, True].index(True) + 1
    return fields if text is config or not fields else {"text_config": fields}
