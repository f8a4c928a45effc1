"""A script that builds a model without its weights, and prints as JSON what Tandem needs to know of it."""

import json
import re
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer
from transformers.core_model_loading import revert_weight_conversion

CACHED = {DynamicLayer, DynamicSlidingWindowLayer}
"""A prefix is shared through transformers' cache, which has a gradient only for layers that keep keys and values."""
UNLIMITED = 1 << 20


def describe(fields: dict[str, Any]) -> dict[str, Any]:
    if fields["model_type"] not in transformers.CONFIG_MAPPING:
        known = f"transformers {transformers.__version__}"
        raise ValueError(f"{known} has no model_type {fields['model_type']!r}, and a model's own code is never run")
    config = transformers.AutoConfig.for_model(**fields)
    with torch.device("meta"):
        model = model_class(config)._from_config(config)
    text, head, has_vision = config.get_text_config(), model.get_output_embeddings(), hasattr(config, "vision_config")
    if not isinstance(head, torch.nn.Linear):
        raise ValueError(f"{type(model).__name__} has no linear layer for its logits")
    of_text = {id(each) for module in (model.get_decoder(), head) for each in module.parameters()}
    names_of: dict[int, list[str]] = {}
    for name, tensor in (state := model.state_dict(keep_vars=True)).items():
        names_of.setdefault(id(tensor), []).append(name)

    tensors, other_names, num_active = [], {}, 0
    for name, *tied in names_of.values():
        if not (tensor := state[name]).is_floating_point():
            continue
        role = "vision" if has_vision and id(tensor) not in of_text else text_role(model, name)
        role = role if isinstance(tensor, torch.nn.Parameter) else "buffer"
        tensors.append((name, role, parts := stored_parts(model, name, tensor)))
        for part in parts:
            others = [name, *tied] * (len(parts) == 1)
            other_names[part] = [*others, *(x.removeprefix(f"{model.base_model_prefix}.") for x in (part, *others))]
        if role in ("weight", "linear") and re.search(r"\.\d+\.", name):
            chosen = getattr(text, "num_experts_per_tok", None) if "expert" in name and tensor.dim() == 3 else None
            num_active += tensor[:chosen].numel() if chosen else tensor.numel()

    num_layers, num_heads = text.num_hidden_layers, getattr(text, "num_attention_heads", 1)
    head_size = getattr(text, "head_dim", None) or text.hidden_size // num_heads
    is_cached = hasattr(text, "num_attention_heads") and CACHED.issuperset(
        map(type, DynamicCache(config=config).layers)
    )
    return {
        "class_name": type(model).__name__,
        "hidden_size": head.in_features,
        "vocab_size": head.out_features,
        "num_layers": num_layers,
        "num_heads": num_heads,
        "num_kv_heads": getattr(text, "num_key_value_heads", None) or num_heads,
        "head_size": head_size,
        "value_size": head_size,
        "context_length": context_length(text),
        "tied_embeddings": head.weight is model.get_input_embeddings().weight,
        "head_name": next(iter(stored_parts(model, names_of[id(head.weight)][-1], head.weight))),
        "image_token": getattr(config, "image_token_id", None) if has_vision else None,
        "shares_prefix": is_cached,
        "num_active": num_active // num_layers,
        "tensors": tensors,
        "other_names": other_names,
    }


def model_class(config: Any) -> Any:
    mappings = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    classes = [each[type(config)] for each in mappings if type(config) in each]
    if not classes or getattr(config, "is_encoder_decoder", False):
        raise ValueError(f"{config.model_type} is no causal language model")
    if not (named := [each for each in classes if config.architectures in (None, [], [each.__name__])]):
        raise ValueError(f"architectures is {config.architectures}, but Tandem trains {classes[0].__name__}")
    return named[0]


def text_role(model: Any, name: str) -> str:
    """The blocks' linear layers are those in a list of modules. A router is not one."""
    owner, _, own_name = name.rpartition(".")
    is_matrix = isinstance(model.get_submodule(owner), torch.nn.Linear) and own_name == "weight"
    return "linear" if is_matrix and re.search(r"\.\d+\.", name) and not re.search(r"gate$|router", owner) else "weight"


def stored_parts(model: Any, name: str, tensor: Tensor) -> dict[str, list[int]]:
    """Finds the tensors that transformers saves a parameter as, in the order in which they lie in the parameter."""
    saved = revert_weight_conversion(model, {name: tensor})
    if [each.shape for each in saved.values()] == [tensor.shape] and tensor.dim() != 3:
        return {part: list(tensor.shape) for part in saved}
    # Each row holds its own number, and is cut to two entries so that it takes no memory.
    rows = torch.arange(tensor.numel() // tensor.shape[-1], dtype=torch.float64)
    numbered = revert_weight_conversion(model, {name: rows.view(*tensor.shape[:-1], 1).repeat_interleave(2, -1)})
    order = sorted(numbered, key=lambda part: float(numbered[part].min()))
    if not torch.cat([numbered[part].flatten() for part in order]).equal(rows.repeat_interleave(2)):
        raise ValueError(f"transformers rearranges {name} as it loads it, in a way that Tandem can't undo")
    return {part: list(saved[part].shape) for part in order}


def context_length(text: Any) -> int:
    """Past its original length, LongRoPE changes the angles of earlier tokens, which a server has already used."""
    if (rope := getattr(text, "rope_parameters", None) or {}).get("rope_type") == "longrope":
        return rope["original_max_position_embeddings"]
    return getattr(text, "max_position_embeddings", None) or UNLIMITED


def as_json(config: str) -> str:
    try:
        return json.dumps(describe(json.loads(config)))
    except Exception as error:  # A config that is wrong can make transformers raise anything.
        return json.dumps({"error": " ".join(str(error).split()).rstrip(".") or repr(error)})


if __name__ == "__main__":
    print(as_json(Path(sys.argv[1]).read_text()))
