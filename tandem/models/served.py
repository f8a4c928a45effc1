"""The names under which SGLang holds a model's tensors, many of which it fuses."""

import re
from collections.abc import Iterable
from functools import cache

from tandem.models.architecture import Architecture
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
