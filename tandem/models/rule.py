"""A conversion rule: one of Megatron's tensors, and the Hugging Face tensors that it is made of."""

import math
from dataclasses import dataclass
from typing import Literal

Shape = tuple[int, ...]
Split = Literal["rows", "columns", "heads", "gated", "vocabulary"]
"""How tensor-parallel ranks divide a tensor. With `heads`, each key-value head lies beside the query heads that use it.
With `gated`, a rank has its rows of each part. With `vocabulary`, the rows are padded first."""

ALIASES = [
    ("self_attention.linear_qkv.layer_norm_weight", "input_layernorm.weight"),
    ("mlp.linear_fc1.layer_norm_weight", "pre_mlp_layernorm.weight"),
    ("self_attention.linear_q_up_proj.layer_norm_weight", "self_attention.q_layernorm.weight"),
    ("self_attention.linear_kv_up_proj.layer_norm_weight", "self_attention.kv_layernorm.weight"),
]
"""TransformerEngine fuses a norm into the linear layer after it, and so has another name for the norm's weight."""


@dataclass(frozen=True, eq=False)
class Rule:
    name: str
    """Megatron's name in a checkpoint, without the prefix of its layer."""
    parts: dict[str, Shape]
    """The Hugging Face tensors whose rows it stacks."""
    split: Split | None = None
    num_blocks: int = 1
    """The parts are interleaved: the tensor is this many blocks of rows, and each block has a slice of every part."""
    expert: int | None = None
    layer: int | None = None

    @property
    def shape(self) -> Shape:
        shapes = list(self.parts.values())
        return (sum(shape[0] for shape in shapes), *shapes[0][1:])

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def names(self) -> list[str]:
        """Its name, and then the one that it has with other kernels."""
        return [self.name, *(other for pair in ALIASES if self.name in pair for other in pair if other != self.name)]
