"""A model's tensors as SGLang holds them."""

import re
from collections.abc import Iterable

from tandem.models.architecture import Architecture
from tandem.models.weights import tensor_shapes


def served_tensors(model: Architecture) -> dict[str, list[str]]:
    """Each of SGLang's names, with the Hugging Face tensors that it is fused from, in order."""
    fused: dict[str, list[str]] = {}
    for name in tensor_shapes(model):
        served = re.sub(r"\.(gate|up)_proj\.", ".gate_up_proj.", re.sub(r"\.[qkv]_proj\.", ".qkv_proj.", name))
        fused.setdefault(served, []).append(name)
    return fused


def spot_checked(model: Architecture) -> list[str]:
    """Every kind of tensor, at a cost that doesn't grow with the depth: all but those of the middle layers."""
    ends = ("model.layers.0.", f"model.layers.{model.num_layers - 1}.")
    return [name for name in served_tensors(model) if name.startswith(ends) or not name.startswith("model.layers.")]


def misnamed(model: Architecture, held: Iterable[str]) -> str | None:
    """What is wrong with the names of a server's tensors, as the end of a sentence about the server."""
    ours, theirs = served_tensors(model).keys(), {name for name in held if name.endswith((".weight", ".bias"))}
    if missing := sorted(ours - theirs):
        return f"has no tensor {missing[0]}, and would drop ours in silence"
    if extra := sorted(theirs - ours):
        return f"has the tensor {extra[0]}, which this model lacks"
    return None
