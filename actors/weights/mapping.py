"""One table between Megatron's parameters and Hugging Face's tensors. It serves import, export and weight sync."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cache

import torch
import torch.distributed as dist
from torch import Tensor

from tandem.models.architecture import Architecture
from tandem.models.weights import EMBEDDING, HEAD, tensor_shapes

LAYER = {
    "input_layernorm.weight": ["input_layernorm.weight"],
    "self_attention.linear_qkv.weight": [f"self_attn.{part}_proj.weight" for part in "qkv"],
    "self_attention.linear_qkv.bias": [f"self_attn.{part}_proj.bias" for part in "qkv"],
    "self_attention.linear_proj.weight": ["self_attn.o_proj.weight"],
    "pre_mlp_layernorm.weight": ["post_attention_layernorm.weight"],
    "mlp.linear_fc1.weight": ["mlp.gate_proj.weight", "mlp.up_proj.weight"],
    "mlp.linear_fc2.weight": ["mlp.down_proj.weight"],
}


@dataclass(frozen=True)
class Rule:
    """A Megatron parameter is `num_blocks` blocks of rows, each with its share of every part, in order."""

    parameter: str
    parts: dict[str, int]
    """Hugging Face's names, with their numbers of rows."""
    num_blocks: int

    def join(self, parts: list[Tensor]) -> Tensor:
        if len(parts) == 1:
            return parts[0]
        return torch.cat([part.unflatten(0, (self.num_blocks, -1)) for part in parts], dim=1).flatten(0, 1)

    def split(self, parameter: Tensor) -> list[Tensor]:
        sizes = [rows // self.num_blocks for rows in self.parts.values()]
        return [part.flatten(0, 1) for part in parameter.unflatten(0, (self.num_blocks, -1)).split(sizes, dim=1)]


def shard_axis(parameter: str) -> int | None:
    """Along which tensor-parallel ranks share it. None if each has all of it."""
    return None if "layernorm" in parameter else int(parameter.endswith(("linear_proj.weight", "linear_fc2.weight")))


@cache
def rules(model: Architecture, tp: int = 1) -> list[Rule]:
    """In the order of `tensor_shapes`, and only for what this model has."""
    table = {"embedding.word_embeddings.weight": [EMBEDDING]}
    for index in range(model.num_layers):
        for parameter, parts in LAYER.items():
            table[f"decoder.layers.{index}.{parameter}"] = [f"model.layers.{index}.{part}" for part in parts]
    table |= {"decoder.final_layernorm.weight": ["model.norm.weight"], "output_layer.weight": [HEAD]}
    shapes = tensor_shapes(model)

    def num_blocks(parameter: str) -> int:
        """Megatron keeps a key-value head beside the query heads that use it, and a rank's gate beside its up."""
        return model.num_kv_heads if "qkv" in parameter else tp if "fc1" in parameter else 1

    return [
        Rule(parameter, {part: shapes[part][0] for part in parts}, num_blocks(parameter))
        for parameter, parts in table.items()
        if parts[0] in shapes
    ]


def import_tensors(model: Architecture, parameters: Mapping[str, Tensor], read: Callable[[str], Tensor]) -> None:
    """Fills the parameters that this pipeline stage holds, reading one tensor at a time."""
    for rule in rules(model):
        if rule.parameter in parameters:
            parameters[rule.parameter].detach().copy_(rule.join([read(name) for name in rule.parts]))


def export_tensors(
    model: Architecture,
    parameters: Mapping[str, Tensor],
    names: Collection[str] | None = None,
    group: dist.ProcessGroup | None = None,
) -> Iterator[tuple[str, Tensor]]:
    """Whole tensors, gathered one parameter at a time by all ranks of a tensor-parallel `group`.

    They are views of the parameters where the layout allows, so use each before the next optimizer step.
    """
    tp = group.size() if group else 1
    for rule in rules(model, tp):
        if wanted := [part for part in rule.parts if names is None or part in names]:
            whole = parameters[rule.parameter].detach()
            if tp > 1 and (axis := shard_axis(rule.parameter)) is not None:
                shards = whole.new_empty(tp, *whole.shape)
                dist.all_gather(list(shards), whole, group)
                whole = shards.movedim(0, axis).flatten(axis, axis + 1)
            yield from (each for each in zip(rule.parts, rule.split(whole), strict=True) if each[0] in wanted)
