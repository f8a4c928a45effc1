"""A conversion rule: one of Megatron's tensors, and the Hugging Face tensors that it is made of."""

import math
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

Shape = tuple[int, ...]
Split = Literal["rows", "columns", "heads", "gated", "vocabulary", "experts"]
"""How tensor-parallel ranks divide a tensor. With `heads`, each key-value head lies beside the query heads that use it.
With `gated`, a rank has its rows of each section. With `vocabulary`, the rows are padded first. With `experts`, each
row is an expert, and expert-parallel ranks divide them."""
Role = Literal["weight", "linear", "buffer", "vision"]
"""LoRA and Muon apply to `linear` tensors. A `buffer` is never trained, and a `vision` tower only if the user asks."""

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
    role: Role = "weight"
    first_sections: tuple[int, ...] = ()
    """The lengths of the first part's sections, if Hugging Face has fused that from several matrices."""
    loaded_as: tuple[str, ...] = ()
    """The parts' names in transformers' model, which an adapter goes by, if they differ from those in the files."""

    @property
    def shape(self) -> Shape:
        """It has one or two dimensions. Any further ones of the parts are flattened into the second."""
        shapes = [shape or (1,) for shape in self.parts.values()]
        return (sum(shape[0] for shape in shapes), *[math.prod(shapes[0][1:])] * (len(shapes[0]) > 1))

    @property
    def sections(self) -> list[tuple[str, int, int]]:
        """The runs of rows that a `gated` split divides, each as its part, its first row there, and its length."""
        (first, (rows, *_)), *others = self.parts.items()
        lengths = self.first_sections or (rows,)
        own = [(first, end - length, length) for length, end in zip(lengths, accumulate(lengths), strict=True)]
        return own + [(name, 0, shape[0]) for name, shape in others]

    @property
    def is_of_experts(self) -> bool:
        return self.expert is not None or self.split == "experts"

    @property
    def has_matrices(self) -> bool:
        """Whether it holds the weights of linear layers, each in a part or, for stacked experts, in a row."""
        return self.role == "linear" or (self.split == "experts" and self.name.endswith("weight"))

    def is_trained(self, *, vision: bool) -> bool:
        """Whether training without an adapter changes it."""
        return vision if self.role == "vision" else self.role != "buffer"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def names(self) -> list[str]:
        """Its name, and then the one that it has with other kernels."""
        return [self.name, *(other for pair in ALIASES if self.name in pair for other in pair if other != self.name)]
